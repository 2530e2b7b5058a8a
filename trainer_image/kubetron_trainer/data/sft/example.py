"""An SFT example, the tokens that a model learns it from, and which examples share a sequence.

A prompt with its answers, and the tokens that a model learns it from.

Which examples share a sequence.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Span = tuple[int, int]


class Example(NamedTuple):
    """Its spans count the characters of `text`."""

    text: str
    answers: list[Span]
    """What is learned. The last one ends the text."""
    passage: Span = (0, 0)
    """What is cut first, if the example is too long."""
    evidence: int = 0
    """The place in the passage to keep."""


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    is_learned: NDArray[np.bool_]
    lost_prompt: bool
    lost_answer: bool


def tokens_of(
    example: Example, ids: list[int], spans: list[Span], ends: tuple[list[int], list[int]], room: int
) -> Tokens:
    """`ids` and `spans` are those of the text, and `ends` go before and after them. At most `room` remain."""
    opening, closing = ends
    beyond = len(example.text)
    outside = [(-1, -1)] * len(opening), [(beyond - 1, beyond)] * len(closing)  # the closing is learned
    starts, stops = np.array([*outside[0], *spans, *outside[1]]).T

    def within(span: Span) -> NDArray[np.bool_]:
        overlaps: NDArray[np.bool_] = (stops > span[0]) & (starts < span[1])
        return overlaps

    is_learned = np.any([within(span) for span in example.answers], axis=0)
    kept = np.arange(len(starts))
    if len(kept) > room:
        passage = np.flatnonzero(within(example.passage))
        evidence = int(np.searchsorted(starts[passage], example.evidence))
        kept = np.delete(kept, _spare_of(passage, evidence, len(kept) - room))
    if len(kept) > room:
        kept = _newest(kept, int(within(example.answers[-1]).sum()), room)
        for earlier in map(within, example.answers[:-1]):
            if earlier.argmax() <= kept[1]:  # nothing is left of what it answers
                is_learned &= ~earlier
    whole = np.array([*opening, *ids, *closing], dtype=np.int32)
    lost_answer = bool(kept[-1] < len(whole) - 1)
    return Tokens(whole[kept], is_learned[kept], len(kept) < len(whole) and not lost_answer, lost_answer)


def _spare_of(passage: NDArray[np.intp], evidence: int, excess: int) -> NDArray[np.intp]:
    """The two ends of the passage, around a window that has the evidence as near its middle as can be."""
    width = max(0, len(passage) - excess)
    first = min(max(0, evidence - width // 2), len(passage) - width)
    return np.concatenate([passage[:first], passage[first + width :]])


def _newest(kept: NDArray[np.intp], answer: int, room: int) -> NDArray[np.intp]:
    """The first token, which attention leans on, and then the end of the prompt and the last answer."""
    prompt = len(kept) - answer
    # An answer that cannot be whole shares the room with its prompt.
    prompt_room = room - answer if answer <= room - 2 else max(1, min(prompt, room // 2))
    return np.concatenate([kept[:1], kept[max(1, prompt - prompt_room + 1) :]])[:room]


def pack(lengths: NDArray[np.int64], room: int, seed: int) -> NDArray[np.int64]:
    """The number of each example's sequence. The longest goes first, into the fullest that can take it."""
    # Examples of one length are taken at random, so that neighbors in the file do not stay together.
    shuffled = np.random.RandomState(seed).permutation(len(lengths))  # no release of numpy changes it
    order = shuffled[np.argsort(-lengths[shuffled], kind="stable")]
    sequences = np.empty(len(lengths), np.int64)
    by_gap: dict[int, list[int]] = {}
    gaps: list[int] = []  # the keys of by_gap, in order
    count = 0
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (place := bisect_left(gaps, length)) == len(gaps):
            gap, sequence, count = room, count, count + 1
        else:
            gap = gaps[place]
            sequence = by_gap[gap].pop()
            if not by_gap[gap]:
                del by_gap[gap], gaps[place]
        sequences[example] = sequence
        if (gap := gap - length) not in by_gap:
            insort(gaps, gap)
        by_gap.setdefault(gap, []).append(sequence)
    return sequences
