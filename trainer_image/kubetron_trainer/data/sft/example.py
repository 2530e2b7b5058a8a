"""An SFT example: which of its tokens are learned, and which are cut when it is too long."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    """An example's tokens, and whether truncation took part of its prompt or of its last answer."""

    ids: NDArray[np.int32]
    is_learned: NDArray[np.bool_]
    prompt_truncated: bool
    answer_truncated: bool


def label_and_truncate(
    example: SftExample,
    ids: list[int],
    spans: list[Span],
    delimiters: tuple[list[int], list[int]],
    limit: int,
) -> TokenizedExample:
    """Marks the tokens of the answers as learned, and cuts the example to at most `limit` tokens.

    `ids` and `spans` are those of the text, and `delimiters` go before and after them.
    """
    opening, closing = delimiters
    beyond = len(example.text)
    outside = [(-1, -1)] * len(opening), [(beyond - 1, beyond)] * len(closing)  # the closing is learned
    starts, stops = np.array([*outside[0], *spans, *outside[1]]).T

    def within(span: Span) -> NDArray[np.bool_]:
        overlaps: NDArray[np.bool_] = (stops > span[0]) & (starts < span[1])
        return overlaps

    is_learned = np.any([within(span) for span in example.answers], axis=0)
    kept = np.arange(len(starts))
    if len(kept) > limit:
        passage = np.flatnonzero(within(example.passage))
        evidence = int(np.searchsorted(starts[passage], example.evidence))
        kept = np.delete(kept, _passage_to_cut(passage, evidence, len(kept) - limit))
    if len(kept) > limit:
        kept = _keep_last_turns(kept, int(within(example.answers[-1]).sum()), limit)
        for earlier in map(within, example.answers[:-1]):
            if earlier.argmax() <= kept[1]:  # nothing is left of what it answers
                is_learned &= ~earlier
    whole = np.array([*opening, *ids, *closing], dtype=np.int32)
    answer_truncated = bool(kept[-1] < len(whole) - 1)
    return TokenizedExample(
        whole[kept], is_learned[kept], len(kept) < len(whole) and not answer_truncated, answer_truncated
    )


def _passage_to_cut(passage: NDArray[np.intp], evidence: int, excess: int) -> NDArray[np.intp]:
    """The two ends of the passage, around a window that has the evidence as near its middle as can be."""
    width = max(0, len(passage) - excess)
    first = min(max(0, evidence - width // 2), len(passage) - width)
    return np.concatenate([passage[:first], passage[first + width :]])


def _keep_last_turns(kept: NDArray[np.intp], answer: int, limit: int) -> NDArray[np.intp]:
    """The first token, which attention leans on, and then the end of the prompt and the last answer."""
    prompt = len(kept) - answer
    # An answer that cannot be whole shares the room with its prompt.
    prompt_limit = limit - answer if answer <= limit - 2 else max(1, min(prompt, limit // 2))
    return np.concatenate([kept[:1], kept[max(1, prompt - prompt_limit + 1) :]])[:limit]
