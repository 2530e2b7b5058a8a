"""The order of a dataset's samples and documents in each epoch.

Megatron shuffles all of a run's epochs together, so its order depends on the run's length, and its indices
grow with it. Here each epoch has an order of samples of its own, which is computed and not stored, so that
further epochs cost no memory or disk. An order of documents must be stored, so epochs take turns with a few.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer import seeds

DOCUMENT_ORDERS = 8
FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class Shuffle:
    """A permutation of range(size): a Feistel network, applied until its result is in range."""

    size: int
    seed: int

    def __getitem__(self, position: int) -> int:
        bits = (self.size.bit_length() + 1) // 2
        while True:
            left, right = divmod(position, 1 << bits)
            for turn in range(FEISTEL_ROUNDS):
                left, right = right, left ^ seeds.derive(self.seed, turn, right, bits=bits)
            position = left << bits | right
            if position < self.size:
                return position

    def whole(self) -> NDArray[np.int64]:
        """Every position's result at once."""
        bits = (self.size.bit_length() + 1) // 2
        tables = [
            np.array([seeds.derive(self.seed, turn, right, bits=bits) for right in range(1 << bits)])
            for turn in range(FEISTEL_ROUNDS)
        ]
        results, open_ = np.arange(self.size), np.arange(self.size)
        while len(open_):
            left, right = np.divmod(results[open_], 1 << bits)
            for table in tables:
                left, right = right, left ^ table[right]
            results[open_] = left << bits | right
            open_ = open_[results[open_] >= self.size]
        return results


def epoch_and_sample(index: int, samples_per_epoch: int, seed: int) -> tuple[int, int]:
    """The epoch that an index of a dataset falls in, and which of that epoch's samples it means."""
    epoch, position = divmod(index, samples_per_epoch)
    return epoch, _shuffle_of(epoch, samples_per_epoch, seed)[position]


def order_of_epoch(epoch: int, samples_per_epoch: int, seed: int) -> NDArray[np.int64]:
    """The sample that `epoch_and_sample` gives at each position of an epoch."""
    return _shuffle_of(epoch, samples_per_epoch, seed).whole()


def document_seed(seed: int, epoch: int) -> int:
    """The seed of an epoch's order of documents. It is for `RandomState`, which no numpy release changes."""
    return seeds.derive(seed, "documents", epoch % DOCUMENT_ORDERS, bits=32)


def epochs_to_index(samples: int, samples_per_epoch: int) -> range:
    """The epochs whose orders of documents serve the first `samples` samples."""
    return range(min(DOCUMENT_ORDERS, -(-samples // samples_per_epoch)))


def _shuffle_of(epoch: int, samples_per_epoch: int, seed: int) -> Shuffle:
    return Shuffle(samples_per_epoch, seeds.derive(seed, "samples", epoch))
