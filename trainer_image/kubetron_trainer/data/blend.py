"""Mixes datasets by weight. An even pattern is repeated, so that the whole run needs no index."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.types import EpochDataset, Sample

SHORTEST_PERIOD = 1 << 18
PERIOD_PER_DATASET = 2048
PATTERN_VERSION = 2  # raise it when the same weights would give another pattern
GOLDEN_RATIO = 0.6180339887498949


class Blend:
    """Several datasets as one, which takes from each in proportion to its weight."""

    def __init__(self, datasets: Sequence[EpochDataset], weights: Sequence[float], cache: Path) -> None:
        self._datasets, self._cache = datasets, cache
        period = max(SHORTEST_PERIOD, PERIOD_PER_DATASET * len(datasets)) if len(datasets) > 1 else 1
        shares = np.array(weights) / max(weights)
        self._counts = (shares / shares.sum() * period).round().clip(min=1).astype(np.int64)
        self._pattern: NDArray[Any] | None = None

    @property
    def samples_per_epoch(self) -> int:
        """As many as its datasets hold. With weights, that repeats some and leaves others unread."""
        return sum(dataset.samples_per_epoch for dataset in self._datasets)

    def build_indices(self, samples: int) -> None:
        pattern = self._load_pattern()
        periods, rest = divmod(samples, len(pattern))
        read = periods * self._counts + np.bincount(pattern[:rest, 0], minlength=len(self._datasets))
        for dataset, count in zip(self._datasets, read.tolist(), strict=True):
            dataset.build_indices(count)

    def __getitem__(self, index: int) -> Sample:
        if self._pattern is None:
            self._pattern = self._load_pattern()
        periods, at = divmod(index, len(self._pattern))
        dataset, position = self._pattern[at].tolist()
        sample: Sample = self._datasets[dataset][periods * int(self._counts[dataset]) + position]
        return sample

    def _load_pattern(self) -> NDArray[Any]:
        return cached(self._cache, ("blend", PATTERN_VERSION, self._counts.tolist()), self._build_pattern)

    def _build_pattern(self) -> NDArray[Any]:
        """Each sample's dataset and position in it. Megatron's builder would try every dataset for each."""
        datasets = np.repeat(np.arange(len(self._counts), dtype=np.int32), self._counts)
        positions = np.concatenate([np.arange(count, dtype=np.int32) for count in self._counts])
        # With one phase for all, small datasets of like weight would all fall due in the same few batches.
        phases = (0.5 + GOLDEN_RATIO * np.arange(len(self._counts))) % 1
        due = (positions + phases[datasets]) / self._counts[datasets]
        order = due.argsort(kind="stable")
        return np.stack([datasets[order], positions[order]], axis=1)
