"""Finds the first fault of a generation, and the rank behind a stall.

Which of a generation's faults is the cause, which are its echoes, and whether a node is to blame.

Names the rank that holds up the others, from where each was found.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.protocol import Done, RankStack

# When a rank vanishes its peers raise connection errors or wait, often before anyone has noticed.
MAY_BE_ECHOES = (Cause.WORKER_KILLED, Cause.STALLED, Cause.WORKER_ERROR)
_LEAST_TELLING_LAST = (Cause.NODE_LOST, Cause.POD_LOST, *MAY_BE_ECHOES)
_DEVICE_TROUBLE = re.compile(r"\b(ECC|Xid|NVLink|CUDA error(?!: device-side assert)|unhandled cuda error)")

FRAMES_IN_MESSAGE = 4
RANKS_LISTED = 32


def root_cause(answers: Iterable[Done], *, someone_is_leaving: bool) -> Done | None:
    """`answers` are in the order in which they arrived."""
    first = min((answer for answer in answers if answer.fault), key=_vagueness, default=None)
    if first and first.fault and someone_is_leaving and first.fault.cause in (Cause.POD_LOST, *MAY_BE_ECHOES):
        return first.model_copy(update={"fault": as_interruption(first.fault)})
    return first


def as_interruption(fault: Fault) -> Fault:
    return fault.model_copy(update={"cause": Cause.INTERRUPTED})


def blamed_node(fault: Fault) -> str | None:
    """An error of the recipe or the code would be raised on any node, so only the device's errors count."""
    if fault.cause is Cause.WORKER_ERROR:
        return fault.node if _DEVICE_TROUBLE.search(fault.message) else None
    blames = fault.cause in (Cause.WORKER_KILLED, Cause.STALLED, Cause.NODE_LOST, Cause.NO_DEVICE)
    return fault.node if blames else None


def _vagueness(answer: Done) -> int:
    assert answer.fault is not None
    cause = answer.fault.cause
    return _LEAST_TELLING_LAST.index(cause) if cause in _LEAST_TELLING_LAST else -1


def explain(sightings: list[RankStack]) -> Done | None:
    if not sightings:
        return None
    by_stack: defaultdict[tuple[str, ...], list[RankStack]] = defaultdict(list)
    for sighting in sorted(sightings, key=lambda sighting: sighting.rank):
        by_stack[tuple(sighting.frames)].append(sighting)

    def innocence(sighting: RankStack) -> tuple[bool, bool, int]:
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


def _describe(group: list[RankStack]) -> str:
    ranks = ", ".join(f"{sighting.rank} on {sighting.node}" for sighting in group[:RANKS_LISTED])
    more = f" and {len(group) - RANKS_LISTED} more" if len(group) > RANKS_LISTED else ""
    return "".join([f"Rank {ranks}{more}, innermost first:\n", *(f"  {line}\n" for line in group[0].frames)])
