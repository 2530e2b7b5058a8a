"""The choice of the runs that stop so that another fits. Pure.

Whether a run fits is the solver's to say, and asking is dear. So the search begins with every candidate gone,
and spares as many as it can, half a list at a time. It then tries the small sets that would be cheaper still.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb

MAX_COMBINATIONS = 1000  # of one size
MAX_TRIES = 50


@dataclass(frozen=True)
class PreemptionCandidate:
    """A run that may be stopped."""

    uid: str
    tier: tuple[int, ...]
    """No run of a higher tier stops if those of lower tiers are enough."""
    cost: float
    slots: int
    """The most pods of the other run for which its going can make room."""


def choose_victims(
    candidates: Sequence[PreemptionCandidate], missing: int, fits: Callable[[Collection[str]], bool]
) -> list[str]:
    """The cheapest set found of which none can be spared. Between equals, the earlier candidate is spared.

    The run must fit without all the candidates, and lacks at least `missing` slots.
    """
    tiers = sorted({each.tier for each in candidates}, reverse=True)

    def cost(victims: Collection[PreemptionCandidate]) -> list[float]:
        return [sum(each.cost for each in victims if each.tier == tier) for tier in tiers]

    def may_do(victims: Collection[PreemptionCandidate]) -> bool:
        return sum(each.slots for each in victims) >= missing

    def spare(
        victims: set[PreemptionCandidate], group: list[PreemptionCandidate]
    ) -> set[PreemptionCandidate]:
        rest = victims.difference(group)
        if may_do(rest) and fits([each.uid for each in rest]):
            return rest
        half = len(group) // 2
        return spare(spare(victims, group[:half]), group[half:]) if half else victims

    # To spare the large first leaves many small victims, and the reverse a few large ones.
    orders = [
        sorted(candidates, key=lambda each: (each.tier, sign * each.cost), reverse=True) for sign in (1, -1)
    ]
    best: Collection[PreemptionCandidate] = min((spare({*candidates}, order) for order in orders), key=cost)
    least = cost(best)
    cheaper = [
        victims for victims in _small_sets(candidates[::-1]) if may_do(victims) and cost(victims) < least
    ]
    for victims in sorted(cheaper, key=cost)[:MAX_TRIES]:
        if fits([each.uid for each in victims]):
            best = victims
            break
    return sorted(each.uid for each in best)


def _small_sets(candidates: Sequence[PreemptionCandidate]) -> Iterator[Sequence[PreemptionCandidate]]:
    for size in range(1, len(candidates)):
        if size > 1 and comb(len(candidates), size) > MAX_COMBINATIONS:
            return
        yield from combinations(candidates, size)
