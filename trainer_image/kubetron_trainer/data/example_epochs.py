"""Streams of samples that each hold one example, or with packing as many as fit."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kubetron_trainer import seeds
from kubetron_trainer.data.example_files import ExampleFile
from kubetron_trainer.data.indices import cached
from kubetron_trainer.data.packing import pack
from kubetron_trainer.data.samples import Sample
from kubetron_trainer.data.shuffle import Shuffle


class Part(NamedTuple):
    file: ExampleFile
    examples: range


@dataclass(frozen=True)
class ExampleEpochs:
    """Each epoch has every example once. Its order is its own, and its packs are those of all epochs."""

    parts: list[Part]
    cache: Path
    seed: int
    room: int | None
    """The tokens in a packed sequence; None without packing."""

    @cached_property
    def samples_per_epoch(self) -> int:
        return int(self._packs()[0, -1]) + 1 if self.room else self._firsts[-1]

    def build_indices(self, samples: int) -> None:
        """Counting the samples has built them."""

    def __getitem__(self, index: int) -> Sample:
        epoch, place = divmod(index, self.samples_per_epoch)
        chosen = Shuffle(self.samples_per_epoch, seeds.derive(self.seed, "samples", epoch))[place]
        if not self.room:
            return _sample([self._read(chosen)])
        sequences, examples = self._packs()
        first, stop = np.searchsorted(sequences, [chosen, chosen + 1])
        return _sample([self._read(example) for example in examples[first:stop].tolist()])

    @cached_property
    def _firsts(self) -> list[int]:
        return list(accumulate((len(part.examples) for part in self.parts), initial=0))

    def _read(self, example: int) -> tuple[NDArray[Any], NDArray[Any]]:
        part = bisect_right(self._firsts, example) - 1
        file, examples = self.parts[part]
        return file.read(examples[example - self._firsts[part]])

    def _packs(self) -> NDArray[Any]:
        """The sequences' numbers in order, and beneath each an example that it holds."""

        def build() -> NDArray[Any]:
            lengths = [file.lengths()[examples.start : examples.stop] for file, examples in self.parts]
            sequences = pack(np.concatenate(lengths), self.room or 0, seeds.derive(self.seed, bits=32))
            order = sequences.argsort(kind="stable")
            return np.stack([sequences[order], order])

        parts = [(file.digest, examples) for file, examples in self.parts]
        return cached(self.cache, ("packs", parts, self.room, self.seed), build)


@dataclass(frozen=True)
class HeldOut:
    """One epoch, so that no example counts twice. The samples after it have nothing to learn."""

    epochs: ExampleEpochs

    def __len__(self) -> int:
        return self.epochs.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        return self.epochs[index] if index < len(self) else _sample([(np.zeros(2), np.zeros(2))])


def _sample(examples: list[tuple[NDArray[Any], NDArray[Any]]]) -> Sample:
    def joined(rows: list[NDArray[Any]], dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(rows).astype(dtype))

    return {
        "tokens": joined([ids[:-1] for ids, _ in examples], np.int64),
        "labels": joined([ids[1:] for ids, _ in examples], np.int64),
        "loss_mask": joined([is_learned[1:] for _, is_learned in examples], np.float32),
        "lengths": torch.tensor([len(ids) - 1 for ids, _ in examples]),
    }
