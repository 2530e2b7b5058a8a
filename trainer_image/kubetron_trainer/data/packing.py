"""Which examples share a sequence."""

from bisect import bisect_left, insort

import numpy as np
from numpy.typing import NDArray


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
