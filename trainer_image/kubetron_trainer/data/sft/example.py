"""An SFT example: which of its tokens are learned, and which are cut when it is too long."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.counts import LeftOut

type Span = tuple[int, int]


class SftExample(NamedTuple):
    """A prompt with its answers, as text. Its spans count the characters of `text`."""

    text: str
    answers: list[Span]
    """What is learned. The last one ends the text."""
    passage: Span = (0, 0)
    """What is cut first, if the example is too long."""
    evidence: int = 0
    """The place in the passage to keep."""


class TokenizedExample(NamedTuple):
    """An `SftExample` as tokens, which its spans count."""

    ids: NDArray[np.int32]
    answers: list[Span]
    passage: Span = (0, 0)
    evidence: int = 0


def locate(example: SftExample, ids: list[int], spans: list[Span]) -> TokenizedExample:
    """The example as tokens, from the characters that each came from. A span has each that it touches."""
    starts, stops = np.array(spans).reshape(-1, 2).T

    def tokens_of(span: Span) -> Span:
        return int(stops.searchsorted(span[0], "right")), int(starts.searchsorted(span[1]))

    return TokenizedExample(
        np.array(ids, np.int32),
        list(map(tokens_of, example.answers)),
        tokens_of(example.passage),
        int(starts.searchsorted(example.evidence)),
    )


def fit(example: TokenizedExample, limit: int, left_out: Counter[LeftOut]) -> TokenizedExample | None:
    """The example in at most `limit` tokens, with no answer cut short. None if no answer is left."""
    ids, answers, passage, evidence = example
    # An answer needs the first token, which attention leans on, and at least the end of its prompt.
    while answers and answers[-1][1] > limit and answers[-1][1] - answers[-1][0] > limit - 2:
        answers = answers[:-1]
        left_out[LeftOut.LONG_ANSWER] += 1
    if not answers:
        return None
    if (length := answers[-1][1]) <= limit:
        return TokenizedExample(ids[:length], answers)
    left_out[LeftOut.PROMPT_PART] += 1
    kept = np.delete(np.arange(length), _passage_to_cut(passage, evidence, length - limit))
    kept = np.concatenate([kept[:1], kept[1 - limit :]])
    whole = [(start, end) for start, end in answers if start > kept[1]]  # the others have lost their question
    for start, end in answers[: -len(whole)]:
        left_out[LeftOut.LONG_ANSWER if end - start > limit - 2 else LeftOut.EARLY_ANSWER] += 1
    return TokenizedExample(
        ids[kept], [(start - length + limit, end - length + limit) for start, end in whole]
    )


def _passage_to_cut(passage: Span, evidence: int, excess: int) -> NDArray[np.intp]:
    """The two ends of the passage, around a window that has the evidence as near its middle as can be."""
    tokens = np.arange(*passage)
    width = max(0, len(tokens) - excess)
    first = min(max(0, evidence - passage[0] - width // 2), len(tokens) - width)
    return np.concatenate([tokens[:first], tokens[first + width :]])
