"""How long Megatron's two pipeline schedules take over stages of any lengths."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

GROUPS_SIMULATED = 3  # by the third, an interleaved schedule repeats itself
RESOLUTION = 32


class StageTime(NamedTuple):
    """The seconds that one stage takes for one micro-batch."""

    forward: float
    backward: float


def pipeline_seconds(stages: Sequence[StageTime], ranks: int, count: int) -> float:
    """The time from the first forward pass of `count` micro-batches to the last backward pass."""
    seconds = _without_stalls(stages, ranks, count)
    if len(stages) == ranks:
        return seconds
    # Rounded, the many layouts of a search have few shapes between them.
    unit = max(map(sum, stages)) / RESOLUTION
    rounded = {stage: StageTime(*(round(part / unit) for part in stage)) for stage in set(stages)}
    shape = tuple(map(rounded.__getitem__, stages))
    simulated = min(count, GROUPS_SIMULATED * ranks)
    end, period = _simulate(shape, ranks, simulated)
    return seconds * (end + period * (count - simulated) / ranks) / _without_stalls(shape, ranks, count)


def _without_stalls(stages: Sequence[StageTime], ranks: int, count: int) -> float:
    """The busiest rank never rests, once a micro-batch has passed one chunk of each other rank."""
    totals = [forward + backward for forward, backward in stages]
    loads = [sum(totals[rank::ranks]) for rank in range(ranks)]
    return count * max(loads) + (sum(loads) - max(loads)) / (len(stages) // ranks)


@lru_cache(maxsize=4096)
def _simulate(stages: tuple[StageTime, ...], ranks: int, count: int) -> tuple[float, float]:
    """When the interleaved schedule ends, and how long each further group of micro-batches would take.

    Uneven chunks stall one another even where the ranks' sums are even. In each turn a rank makes one forward
    and one backward pass, and what they need was made by a neighbor in the turn before.
    """
    total, turns = len(stages), count * len(stages) // ranks
    first_stages = [turn // ranks * ranks % total for turn in range(turns)]
    clocks, activations, gradients = [0.0] * ranks, [0.0] * ranks, [0.0] * ranks
    lag, marks = total + ranks - 2, [0.0]
    for turn in range(turns + lag):
        arrived = activations[-1:] + activations
        for rank in range(max(0, turn - turns + 1), min(ranks, turn + 1)):
            stage = first_stages[turn - rank] + rank
            start = arrived[rank] if stage and arrived[rank] > clocks[rank] else clocks[rank]
            clocks[rank] = activations[rank] = start + stages[stage].forward
        arrived = gradients[1:] + gradients[:1]
        for rank in range(max(0, lag - turn), min(ranks, turns + lag - turn)):
            stage = total - ranks - first_stages[turn - lag + rank] + rank
            start = arrived[rank] if stage < total - 1 and arrived[rank] > clocks[rank] else clocks[rank]
            clocks[rank] = gradients[rank] = start + stages[stage].backward
        if turn < turns and (turn + 1) % total == 0:
            marks.append(max(clocks))
    return max(clocks), marks[-1] - marks[-2]
