"""A random order that is computed and not stored, so that further epochs cost no memory or disk."""

from dataclasses import dataclass

from kubetron_trainer import seeds

ROUNDS = 6


@dataclass(frozen=True)
class Shuffle:
    """A permutation of range(size): a Feistel network, applied until its result is in range."""

    size: int
    seed: int

    def __getitem__(self, place: int) -> int:
        bits = (self.size.bit_length() + 1) // 2
        while True:
            left, right = divmod(place, 1 << bits)
            for turn in range(ROUNDS):
                left, right = right, left ^ seeds.derive(self.seed, turn, right, bits=bits)
            place = left << bits | right
            if place < self.size:
                return place
