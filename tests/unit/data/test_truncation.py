from hypothesis import given, settings
from hypothesis import strategies as st

from kubetron_trainer.data.readers import DataRecord
from kubetron_trainer.data.sft.example import SftExample, label_and_truncate
from kubetron_trainer.data.sft.squad import squad_examples
from kubetron_trainer.data.tokenizer import TextTokenizer

ENDS = [ord("^")], [ord("$")]


def cut(example, room, ends=ENDS):
    """The text that is left, what is learned of it, and its counts."""
    ((ids, spans),) = TextTokenizer().encode_with_spans([example.text])
    tokens = label_and_truncate(example, ids, spans, ends, room)
    text, learned = (bytes(some.tolist()).decode() for some in (tokens.ids, tokens.ids[tokens.is_learned]))
    return text, learned, tokens.prompt_truncated, tokens.answer_truncated


def question(context, answer):
    fields = {"context": context, "question": "Q?", "answers": [{"text": answer}]}
    return next(squad_examples(DataRecord("here", fields)))


def test_only_the_answer_and_the_end_are_learned():
    whole = "^Context: né Question: Q? Answer: né$"
    assert cut(question("né", "né"), len(whole.encode())) == (whole, " né$", False, False)


def test_a_passage_is_cut_around_its_answer():
    expected = "^Context: ddXYZee Question: Q? Answer: XYZ$"
    assert cut(question("aabbccddXYZeeffgg", "XYZ"), len(expected)) == (expected, " XYZ$", True, False)


def test_a_conversation_loses_its_oldest_turns_and_learns_no_answer_without_its_question():
    example = SftExample("^u1A1u2A2u3A3", [(3, 5), (7, 9), (11, 13)])
    assert cut(example, 7, ([], [])) == ("^A2u3A3", "A3", True, False)
    assert cut(example, 9, ([], [])) == ("^u2A2u3A3", "A2A3", True, False)


def test_an_answer_that_cannot_fit_loses_its_end_and_is_counted_apart():
    assert cut(SftExample("^promptABCDEFGHIJ", [(7, 17)]), 8, ([], [])) == ("^mptABCD", "ABCD", False, True)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 40), st.integers(1, 30), st.integers(0, 40), st.integers(5, 140))
def test_an_example_always_fits_and_keeps_an_answer_that_can(before, length, after, room):
    answer = "X" * length
    text, learned, _, answer_truncated = cut(question("a" * before + answer + "b" * after, answer), room)
    assert len(text) == min(room, before + 2 * length + after + 33)
    assert answer_truncated == (length + 2 > room - 2 and not learned.endswith("$"))
    assert learned == f" {answer}$" or (answer_truncated and learned.startswith(" X"))
