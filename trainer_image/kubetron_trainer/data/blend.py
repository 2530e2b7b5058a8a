"""Mixes streams by weight. An even pattern is repeated, so that the whole run needs no index."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.types import Dataset, Sample

SHORTEST_PERIOD = 1 << 18
PERIOD_PER_STREAM = 2048
PATTERN_VERSION = 2  # raise it when the same weights would give another pattern
GOLDEN_RATIO = 0.6180339887498949


class Stream(Dataset, Protocol):
    @property
    def samples_per_epoch(self) -> int: ...

    def build_indices(self, samples: int) -> None:
        """Caches all that reading so many samples needs."""


class Blend:
    def __init__(self, streams: Sequence[Stream], weights: Sequence[float], cache: Path) -> None:
        self._streams, self._cache = streams, cache
        period = max(SHORTEST_PERIOD, PERIOD_PER_STREAM * len(streams)) if len(streams) > 1 else 1
        shares = np.array(weights) / max(weights)
        self._counts = (shares / shares.sum() * period).round().clip(min=1).astype(np.int64)
        self._pattern: NDArray[Any] | None = None

    @property
    def samples_per_epoch(self) -> int:
        """As many as its streams hold. With weights, that repeats some and leaves others unread."""
        return sum(stream.samples_per_epoch for stream in self._streams)

    def build_indices(self, samples: int) -> None:
        pattern = self._load_pattern()
        periods, rest = divmod(samples, len(pattern))
        read = periods * self._counts + np.bincount(pattern[:rest, 0], minlength=len(self._streams))
        for stream, count in zip(self._streams, read.tolist(), strict=True):
            stream.build_indices(count)

    def __getitem__(self, index: int) -> Sample:
        if self._pattern is None:
            self._pattern = self._load_pattern()
        periods, at = divmod(index, len(self._pattern))
        stream, place = self._pattern[at].tolist()
        sample: Sample = self._streams[stream][periods * int(self._counts[stream]) + place]
        return sample

    def _load_pattern(self) -> NDArray[Any]:
        return cached(self._cache, ("blend", PATTERN_VERSION, self._counts.tolist()), self._build_pattern)

    def _build_pattern(self) -> NDArray[Any]:
        """A stream and a place in it for each sample. Megatron's builder tries every stream for each."""
        streams = np.repeat(np.arange(len(self._counts), dtype=np.int32), self._counts)
        places = np.concatenate([np.arange(count, dtype=np.int32) for count in self._counts])
        # With one phase for all, small streams of like weight would all fall due in the same few batches.
        phases = (0.5 + GOLDEN_RATIO * np.arange(len(self._counts))) % 1
        due = (places + phases[streams]) / self._counts[streams]
        order = due.argsort(kind="stable")
        return np.stack([streams[order], places[order]], axis=1)
