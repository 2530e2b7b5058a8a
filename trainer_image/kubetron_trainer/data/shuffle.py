"""The order of a dataset's samples and documents in each epoch.

Megatron shuffles all of a run's epochs together, so its order depends on the run's length, and its indices
grow with it. Here each epoch has an order of samples of its own, which is computed and not stored, so that
further epochs cost no memory or disk. An order of documents must be stored, so epochs take turns with a few.
"""

from dataclasses import dataclass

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


def epoch_and_sample(index: int, samples_per_epoch: int, seed: int) -> tuple[int, int]:
    """The epoch that an index of a dataset falls in, and which of that epoch's samples it means."""
    epoch, position = divmod(index, samples_per_epoch)
    return epoch, Shuffle(samples_per_epoch, seeds.derive(seed, "samples", epoch))[position]


def document_seed(seed: int, epoch: int) -> int:
    """The seed of an epoch's order of documents. It is for `RandomState`, which no numpy release changes."""
    return seeds.derive(seed, "documents", epoch % DOCUMENT_ORDERS, bits=32)


def epochs_to_index(samples: int, samples_per_epoch: int) -> range:
    """The epochs whose orders of documents serve the first `samples` samples."""
    return range(min(DOCUMENT_ORDERS, -(-samples // samples_per_epoch)))
