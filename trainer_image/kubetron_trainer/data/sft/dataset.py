"""SFT samples, which each hold one example, or with packing as many as fit.

A sample has no padding. Besides the usual tensors, it has the `lengths` of the examples that it holds.
"""

from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kubetron_trainer import seeds
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.sft.files import ExampleFile
from kubetron_trainer.data.shuffle import epoch_and_sample
from kubetron_trainer.data.types import Sample


class ExampleRange(NamedTuple):
    """The examples of a file that belong to one split."""

    file: ExampleFile
    examples: range


@dataclass(frozen=True)
class SftDataset:
    """Examples in epochs that each have every one once. Epochs differ in their order, not in their packs."""

    ranges: list[ExampleRange]
    cache: Path
    seed: int
    packed_length: int | None
    """The tokens in a packed sequence; None without packing."""

    @cached_property
    def samples_per_epoch(self) -> int:
        return int(self._packs()[0, -1]) + 1 if self.packed_length else self._firsts[-1]

    def build_indices(self, samples: int) -> None:
        if self.packed_length:
            self._packs()

    def __getitem__(self, index: int) -> Sample:
        _, chosen = epoch_and_sample(index, self.samples_per_epoch, self.seed)
        if not self.packed_length:
            return _sample([self._read(chosen)])
        sequences, examples = self._packs()
        first, stop = np.searchsorted(sequences, [chosen, chosen + 1])
        return _sample([self._read(example) for example in examples[first:stop].tolist()])

    @cached_property
    def _firsts(self) -> list[int]:
        return list(accumulate((len(each.examples) for each in self.ranges), initial=0))

    def _read(self, example: int) -> tuple[NDArray[Any], NDArray[Any]]:
        at = bisect_right(self._firsts, example) - 1
        file, examples = self.ranges[at]
        return file.read(examples[example - self._firsts[at]])

    def _packs(self) -> NDArray[Any]:
        """The sequences' numbers in order, and beneath each an example that it holds."""

        def build() -> NDArray[Any]:
            lengths = [file.lengths()[examples.start : examples.stop] for file, examples in self.ranges]
            sequences = pack(
                np.concatenate(lengths), self.packed_length or 0, seeds.derive(self.seed, bits=32)
            )
            order = sequences.argsort(kind="stable")
            return np.stack([sequences[order], order])

        identity = [(file.summary.digest, examples) for file, examples in self.ranges]
        return cached(self.cache, ("packs", identity, self.packed_length, self.seed), build)


@dataclass(frozen=True)
class SingleEpoch:
    """Held-out examples, of which none counts twice. The samples after the last have nothing to learn."""

    dataset: SftDataset

    @property
    def samples_per_epoch(self) -> int:
        return self.dataset.samples_per_epoch

    def build_indices(self, samples: int) -> None:
        self.dataset.build_indices(samples)

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[index] if index < len(self) else _sample([(np.zeros(2), np.zeros(2))])


def pack(lengths: NDArray[np.int64], packed_length: int, seed: int) -> NDArray[np.int64]:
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
            gap, sequence, count = packed_length, count, count + 1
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


def _sample(examples: list[tuple[NDArray[Any], NDArray[Any]]]) -> Sample:
    def joined(rows: list[NDArray[Any]], dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(rows).astype(dtype))

    return {
        "tokens": joined([ids[:-1] for ids, _ in examples], np.int64),
        "labels": joined([ids[1:] for ids, _ in examples], np.int64),
        "loss_mask": joined([is_learned[1:] for _, is_learned in examples], np.float32),
        "lengths": torch.tensor([len(ids) - 1 for ids, _ in examples]),
    }
