"""Mixes datasets by weight. An even pattern is repeated, so that the whole run needs no index."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.types import EpochDataset, Sample

SHORTEST_PERIOD = 1 << 18
PERIOD_PER_DATASET = 2048
PATTERN_VERSION = 2  # raise it when the same weights would give another pattern
GOLDEN_RATIO = 0.6180339887498949


class BlendPattern:
    """Which dataset each sample of a blend comes from. `counts` are each one's samples in a period."""

    def __init__(self, counts: Sequence[int], cache: Path) -> None:
        self.counts, self._cache = list(counts), cache
        self._rows: NDArray[Any] | None = None

    @classmethod
    def of(cls, weights: Sequence[float], cache: Path) -> Self:
        period = max(SHORTEST_PERIOD, PERIOD_PER_DATASET * len(weights)) if len(weights) > 1 else 1
        shares = np.array(weights) / max(weights)
        counts = (shares / shares.sum() * period).round().clip(min=shares > 0)
        return cls(counts.astype(np.int64).tolist(), cache)

    @classmethod
    def of_samples(cls, samples: Sequence[int], cache: Path) -> Self:
        """One that has read just so many of each dataset at their sum, if that fits in a period."""
        return cls(samples, cache) if sum(samples) <= SHORTEST_PERIOD else cls.of(samples, cache)

    def read_in(self, samples: int) -> list[int]:
        """How many of the first `samples` samples come from each dataset."""
        rows = self._load()
        periods, rest = divmod(samples, len(rows))
        begun = np.bincount(rows[:rest, 0], minlength=len(self.counts)).tolist()
        return [periods * count + more for count, more in zip(self.counts, begun, strict=True)]

    def __getitem__(self, index: int) -> tuple[int, int]:
        """A sample's dataset, and its index in that."""
        if self._rows is None:
            self._rows = self._load()
        periods, at = divmod(index, len(self._rows))
        dataset, position = self._rows[at].tolist()
        return dataset, periods * self.counts[dataset] + position

    def _load(self) -> NDArray[Any]:
        return cached(self._cache, ("blend", PATTERN_VERSION, self.counts), self._build)

    def _build(self) -> NDArray[Any]:
        """Each sample's dataset and position in it. Megatron's builder would try every dataset for each."""
        counts = np.array(self.counts)
        datasets = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        positions = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        # With one phase for all, small datasets of like weight would all fall due in the same few batches.
        phases = (0.5 + GOLDEN_RATIO * np.arange(len(counts))) % 1
        due = (positions + phases[datasets]) / counts[datasets]
        order = due.argsort(kind="stable")
        return np.stack([datasets[order], positions[order]], axis=1)


@dataclass(frozen=True)
class Blend:
    """Several datasets as one, which takes from each by a pattern."""

    datasets: Sequence[EpochDataset]
    pattern: BlendPattern

    @property
    def samples_per_epoch(self) -> int:
        """As many as its datasets hold. With weights, that repeats some and leaves others unread."""
        return sum(dataset.samples_per_epoch for dataset in self.datasets)

    def build_indices(self, samples: int) -> None:
        for dataset, count in zip(self.datasets, self.pattern.read_in(samples), strict=True):
            dataset.build_indices(count)

    def __getitem__(self, index: int) -> Sample:
        dataset, position = self.pattern[index]
        return self.datasets[dataset][position]
