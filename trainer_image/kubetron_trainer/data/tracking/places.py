"""Reads a source from its own place, after an edit of the blend or of how it is cut into samples.

Under the same cut, a place is a number of samples. Under another, as after a new `sequenceLength`, the rest
of the epoch is those new samples that have text which no earlier sample had, the least read first. So a
sample is never joined from scraps.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer import seeds
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.shuffle import order_of_epoch
from kubetron_trainer.data.types import EpochDataset, Sample
from kubetron_trainer.storage.data_state import SampleCut, SourcePlace


class SamplePieces(NamedTuple):
    """The stretches of a source that an epoch's samples are made of, in tokens or chunks from its start."""

    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    samples: NDArray[np.int64]
    """The number of the sample that has each, before the epoch is shuffled."""

    @classmethod
    def of_documents(cls, lengths: NDArray[Any], order: NDArray[Any], size: int, samples: int) -> Self:
        """Of documents that are laid end to end in that order, and cut into samples of one size."""
        lengths = lengths.astype(np.int64)
        origins, laid = lengths.cumsum() - lengths, lengths[order].cumsum() - lengths[order]
        edges = np.union1d(laid[laid < samples * size], np.arange(samples + 1) * size)
        at = np.searchsorted(laid, edges[:-1], "right") - 1
        starts = origins[order[at]] + edges[:-1] - laid[at]
        return cls(starts, starts + np.diff(edges), edges[:-1] // size)


class CutDataset(EpochDataset, Protocol):
    """A dataset that cuts running text into samples, and shuffles them by `epoch_and_sample`."""

    @property
    def seed(self) -> int: ...

    def pieces(self, epoch: int) -> SamplePieces: ...

    def with_length(self, length: int) -> Self:
        """The same text at another sequence length."""


@dataclass(frozen=True)
class UnreadSamples:
    """The samples of an epoch that have text which earlier cuts of it have not read."""

    cuts: list[tuple[CutDataset, SampleCut]]
    """The earlier ones, and then the present one."""
    place: SourcePlace
    digest: str
    """Of the source."""
    cache: Path

    @cached_property
    def samples_per_epoch(self) -> int:
        return len(self._positions(len(self.cuts) - 1))

    def build_indices(self, samples: int) -> None:
        self._positions(len(self.cuts) - 1)

    def __getitem__(self, index: int) -> Sample:
        dataset, position = self.cuts[-1][0], int(self._positions(len(self.cuts) - 1)[index])
        return dataset[self.place.epoch * dataset.samples_per_epoch + position]

    def _positions(self, turn: int) -> NDArray[Any]:
        """The positions in the epoch's order that a cut reads, one after the other."""
        dataset, cut = self.cuts[turn]
        if not turn:
            return np.arange(dataset.samples_per_epoch)

        def find() -> NDArray[Any]:
            shares = _shares_read(dataset.pieces(self.place.epoch), [*map(self._read, range(turn))])
            shares = shares[order_of_epoch(self.place.epoch, dataset.samples_per_epoch, dataset.seed)]
            positions = np.flatnonzero(shares < 1)
            np.random.RandomState(seeds.derive(cut.seed, "unread", turn, bits=32)).shuffle(positions)
            return positions[shares[positions].argsort(kind="stable")]

        identity = "unread", self.digest, dataset.seed, self.place.epoch, self.place.earlier[:turn], cut
        return cached(self.cache, identity, find)

    def _read(self, turn: int) -> NDArray[np.int64]:
        """The starts and the ends of what was read under an earlier cut."""
        dataset, count = self.cuts[turn][0], self.place.earlier[turn][1]
        order = order_of_epoch(self.place.epoch, dataset.samples_per_epoch, dataset.seed)
        is_read = np.zeros(len(order), np.bool_)
        is_read[order[self._positions(turn)[:count]]] = True
        starts, ends, samples = dataset.pieces(self.place.epoch)
        return np.stack([starts[is_read[samples]], ends[is_read[samples]]])


@dataclass(frozen=True)
class ResumedDataset:
    """A source's samples from its place on: the rest of that epoch, and then whole ones."""

    dataset: EpochDataset
    place: SourcePlace
    unread: EpochDataset | None
    """What is left of the epoch, if part of it was read under another arrangement."""

    @property
    def samples_per_epoch(self) -> int:
        return self.dataset.samples_per_epoch

    @property
    def rest(self) -> int:
        """The samples in the first epoch, with those before the place."""
        return (self.unread or self.dataset).samples_per_epoch

    def build_indices(self, samples: int) -> None:
        self.dataset.build_indices(self._in_whole_epochs(self.place.samples + samples))

    def __getitem__(self, index: int) -> Sample:
        index += self.place.samples
        if self.unread and index < self.rest:
            return self.unread[index]
        return self.dataset[self._in_whole_epochs(index)]

    def _in_whole_epochs(self, index: int) -> int:
        return (self.place.epoch + 1) * self.samples_per_epoch - self.rest + index


@dataclass(frozen=True)
class LaterSamples:
    """A dataset that a run reads from its sample `first` on."""

    dataset: EpochDataset
    first: int

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[index - self.first]


def _shares_read(pieces: SamplePieces, read: list[NDArray[np.int64]]) -> NDArray[Any]:
    """For each sample, the share of its text that lies in the stretches that were read. They may overlap."""
    stretches = np.concatenate([np.zeros((2, 1), np.int64), *read], axis=1)
    starts, ends = stretches[:, stretches[0].argsort()]
    ends = np.maximum.accumulate(ends)
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    totals = (ends - starts).cumsum()

    def read_before(points: NDArray[np.int64]) -> NDArray[np.int64]:
        at = np.searchsorted(starts, points, "right") - 1
        found: NDArray[np.int64] = totals[at] - (ends[at] - points).clip(min=0)
        return found

    overlap = np.bincount(pieces.samples, read_before(pieces.ends) - read_before(pieces.starts))
    shares: NDArray[Any] = overlap / np.bincount(pieces.samples, pieces.ends - pieces.starts).clip(min=1)
    return shares
