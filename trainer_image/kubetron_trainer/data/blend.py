"""Mixes streams by weight. Megatron's even pattern is repeated, so that the whole run needs no index."""

from collections.abc import Sequence

import numpy as np
from megatron.core.datasets.helpers import build_blending_indices

from kubetron_trainer.data.samples import Sample, Samples

PERIOD = 1 << 18


class Blend:
    def __init__(self, streams: Sequence[Samples], weights: Sequence[float]) -> None:
        self._streams = streams
        self._stream_at = np.zeros(PERIOD, dtype=np.int16)
        self._place_at = np.zeros(PERIOD, dtype=np.int64)
        shares = np.array(weights, dtype=np.float64) / sum(weights)
        build_blending_indices(self._stream_at, self._place_at, shares, len(streams), PERIOD, False)
        self._per_period = np.bincount(self._stream_at, minlength=len(streams))

    def __getitem__(self, index: int) -> Sample:
        periods, at = divmod(index, PERIOD)
        stream = int(self._stream_at[at])
        return self._streams[stream][periods * int(self._per_period[stream]) + int(self._place_at[at])]
