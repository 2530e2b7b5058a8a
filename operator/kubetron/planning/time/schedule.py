"""How long Megatron's two pipeline schedules take over stages of any lengths."""

from collections.abc import Sequence
from typing import NamedTuple


class Stage(NamedTuple):
    """Seconds for one micro-batch."""

    forward: float
    backward: float


def pipeline_seconds(stages: Sequence[Stage], ranks: int, count: int) -> float:
    """From the first forward pass of `count` micro-batches to the last backward pass."""
    totals = [forward + backward for forward, backward in stages]
    chunks = len(stages) // ranks
    loads = [sum(totals[rank::ranks]) for rank in range(ranks)]
    return max(count * load + (sum(loads) - load) / chunks for load in loads)
