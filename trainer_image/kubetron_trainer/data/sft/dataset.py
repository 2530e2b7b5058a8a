"""SFT samples, which each hold one example, or with packing as many as fit.

A sample has no padding. Besides the usual tensors, it has the `lengths` of the examples that it holds.
"""

import zlib
from base64 import b64decode, b64encode
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kubetron_trainer import seeds
from kubetron_trainer.data.cache import OPEN_FILES, cached
from kubetron_trainer.data.sft.files import ExampleFile
from kubetron_trainer.data.shuffle import epoch_and_sample, order_of_epoch
from kubetron_trainer.data.types import EpochDataset, Sample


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
    only: str | None = None
    """The examples to read, as `encode_numbers` gives them. Default: all."""

    @cached_property
    def samples_per_epoch(self) -> int:
        count = self._firsts[-1] if self.only is None else len(decode_numbers(self.only))
        return int(self._packs()[0, -1]) + 1 if self.packed_length and count else count

    def build_indices(self, samples: int) -> None:
        if self.packed_length:
            self._packs()

    def __getitem__(self, index: int) -> Sample:
        _, chosen = epoch_and_sample(index, self.samples_per_epoch, self.seed)
        if not self.packed_length:
            return _sample(
                [self._read(chosen if self.only is None else int(decode_numbers(self.only)[chosen]))]
            )
        sequences, examples = self._packs()
        first, stop = np.searchsorted(sequences, [chosen, chosen + 1])
        return _sample([self._read(example) for example in examples[first:stop].tolist()])

    def examples_read(self, epoch: int, samples: int) -> NDArray[np.int64]:
        """The examples in the first samples of an epoch, numbered through the ranges."""
        if not samples:
            return np.empty(0, np.int64)
        chosen = order_of_epoch(epoch, self.samples_per_epoch, self.seed)[:samples]
        sequences, examples = self._packs() if self.packed_length else (None, self._examples())
        found: NDArray[np.int64] = examples[chosen if sequences is None else np.isin(sequences, chosen)]
        return found

    def _examples(self) -> NDArray[np.int64]:
        return np.arange(self._firsts[-1]) if self.only is None else decode_numbers(self.only)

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
            chosen, seed = self._examples(), seeds.derive(self.seed, bits=32)
            sequences = pack(np.concatenate(lengths)[chosen], self.packed_length or 0, seed)
            order = sequences.argsort(kind="stable")
            return np.stack([sequences[order], chosen[order]])

        return cached(self.cache, self._identity, build)

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        ranges = [(file.summary.digest, examples) for file, examples in self.ranges]
        only = [] if self.only is None else [sha256(self.only.encode()).hexdigest()]
        return "packs", ranges, self.packed_length, self.seed, *only


@dataclass(frozen=True)
class SingleEpoch:
    """Held-out examples, of which none counts twice. The samples after the last have nothing to learn."""

    dataset: EpochDataset

    @property
    def samples_per_epoch(self) -> int:
        return self.dataset.samples_per_epoch

    def build_indices(self, samples: int) -> None:
        self.dataset.build_indices(samples)

    def __len__(self) -> int:
        return self.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[index] if index < len(self) else _sample([(np.zeros(2), np.zeros(2))])


def encode_numbers(numbers: NDArray[np.int64]) -> str:
    """A set of examples as text for a checkpoint's marker: a bit for each, compressed. Empty for none."""
    return b64encode(zlib.compress(np.packbits(np.bincount(numbers)).data)).decode() if len(numbers) else ""


@lru_cache(OPEN_FILES)
def decode_numbers(text: str) -> NDArray[np.int64]:
    bits = zlib.decompress(b64decode(text)) if text else b""
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))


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
