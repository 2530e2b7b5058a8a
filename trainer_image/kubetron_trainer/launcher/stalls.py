"""Names the rank that holds up the others, from where each was found."""

from collections import defaultdict

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.protocol import Done, Sighting

FRAMES_IN_MESSAGE = 4
RANKS_LISTED = 32


def explain(sightings: list[Sighting]) -> Done | None:
    if not sightings:
        return None
    by_stack: defaultdict[tuple[str, ...], list[Sighting]] = defaultdict(list)
    for sighting in sorted(sightings, key=lambda sighting: sighting.rank):
        by_stack[tuple(sighting.frames)].append(sighting)

    def innocence(sighting: Sighting) -> tuple[bool, bool, int]:
        return not sighting.is_frozen, sighting.is_waiting, len(by_stack[tuple(sighting.frames)])

    ranked = sorted(sightings, key=lambda sighting: (innocence(sighting), sighting.rank))
    suspect = ranked[0]
    alike = [sighting for sighting in ranked if innocence(sighting) == innocence(suspect)]
    # Ranks of several nodes that are stuck alike point to the volume, the network or the code.
    is_singled_out = {sighting.node for sighting in alike} == {suspect.node} and (
        len(alike) < len(sightings) or not suspect.is_waiting
    )
    place = " < ".join(suspect.frames[:FRAMES_IN_MESSAGE]) or "a place that it did not tell"
    if is_singled_out:
        state = "is frozen" if suspect.is_frozen else "waits alone" if suspect.is_waiting else "is stuck"
        message = f"{suspect.lateness}; this rank {state} at {place}"
        fault = Fault(cause=Cause.STALLED, message=message, rank=suspect.rank, node=suspect.node)
    else:
        message = (
            f"{suspect.lateness}, and no rank stands out, so check the network and the volume; "
            f"rank {suspect.rank} is at {place}"
        )
        fault = Fault(cause=Cause.STALLED, message=message)
    groups = sorted(by_stack.values(), key=lambda group: min(map(innocence, group)))
    return Done(fault=fault, traceback="\n".join(map(_describe, groups)))


def _describe(group: list[Sighting]) -> str:
    ranks = ", ".join(f"{sighting.rank} on {sighting.node}" for sighting in group[:RANKS_LISTED])
    more = f" and {len(group) - RANKS_LISTED} more" if len(group) > RANKS_LISTED else ""
    return "".join([f"Rank {ranks}{more}, innermost first:\n", *(f"  {line}\n" for line in group[0].frames)])
