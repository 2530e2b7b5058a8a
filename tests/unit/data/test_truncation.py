from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kubetron_trainer.data.readers import DataRecord
from kubetron_trainer.data.sft.example import TokenizedExample, fit
from kubetron_trainer.data.sft.squad import SquadEncoder
from kubetron_trainer.data.tokenizer import TextTokenizer


def cut(example, room):
    """The text that is left, what is learned of it, and what is counted as left out."""
    left_out = Counter()
    ids, answers, *_ = fit(example, room, left_out) or (np.empty(0), [])
    return (
        bytes(ids.tolist()).decode(),
        "".join(bytes(ids[a:b].tolist()).decode() for a, b in answers),
        left_out,
    )


def question(context, answer):
    fields = {"context": context, "question": "Q?", "answers": [{"text": answer}]}
    encoder = SquadEncoder(TextTokenizer(opening=(ord("^"),), closing=ord("$")))
    return next(encoder([DataRecord("here", fields)], Counter()))


def conversation(text, *answers):
    return TokenizedExample(np.array(list(text.encode()), np.int32), list(answers))


def test_only_the_answer_and_the_end_are_learned():
    whole = "^Context: né Question: Q? Answer: né$"
    assert cut(question("né", "né"), len(whole.encode())) == (whole, " né$", {})


def test_a_passage_is_cut_around_its_answer():
    expected = "^Context: ddXYZee Question: Q? Answer: XYZ$"
    assert cut(question("aabbccddXYZeeffgg", "XYZ"), len(expected)) == (expected, " XYZ$", {"promptPart": 1})


def test_a_conversation_loses_its_oldest_turns_and_learns_no_answer_without_its_question():
    example = conversation("^u1A1u2A2u3A3", (3, 5), (7, 9), (11, 13))
    assert cut(example, 7) == ("^A2u3A3", "A3", {"promptPart": 1, "earlyAnswer": 2})
    assert cut(example, 9) == ("^u2A2u3A3", "A2A3", {"promptPart": 1, "earlyAnswer": 1})


def test_an_answer_that_cannot_fit_is_left_out_and_those_before_it_are_kept():
    assert cut(conversation("^promptABCDEFGHIJ", (7, 17)), 8) == ("", "", {"longAnswer": 1})
    assert cut(conversation("^u1A1u2ABCDEFGHIJ", (3, 5), (7, 17)), 8) == ("^u1A1", "A1", {"longAnswer": 1})


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 40), st.integers(1, 30), st.integers(0, 40), st.integers(5, 140))
def test_an_example_fits_with_its_whole_answer_or_is_left_out(before, length, after, room):
    answer = "X" * length
    text, learned, left_out = cut(question("a" * before + answer + "b" * after, answer), room)
    if length + 2 > room - 2:
        assert (text, left_out) == ("", {"longAnswer": 1})
    else:
        assert (len(text), learned) == (min(room, before + 2 * length + after + 33), f" {answer}$")
