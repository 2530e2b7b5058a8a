"""The second half of stall detection: whether the whole gang has stalled, and which rank holds it up.

Each rank's deadline is in agent/stall_watchdog.py, and the stacks come from agent/stack_dump.py.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.leader.rendezvous import JoinedAgent
from kubetron_trainer.launcher.protocol import EXIT_GRACE_SECONDS, Done, Liveness, RankStack

FRAMES_IN_MESSAGE = 4
RANKS_LISTED = 32


class StallDetector:
    """The leader's view of one generation's progress, from the `Liveness` of its agents."""

    def __init__(self, agents: Iterable[JoinedAgent]) -> None:
        self._on_time = set(agents)
        self._has_frozen_rank = False
        self._last_done_at = -math.inf

    @property
    def is_stalled(self) -> bool:
        """Whether a rank is frozen, or none is within its deadline: a late one may wait for one that is."""
        if self._has_frozen_rank:
            return True
        return not self._on_time and time.monotonic() - self._last_done_at > EXIT_GRACE_SECONDS

    def record_liveness(self, agent: JoinedAgent, liveness: Liveness) -> None:
        if liveness.state == "onTime":
            self._on_time.add(agent)
        else:
            self._on_time.discard(agent)
        self._has_frozen_rank |= liveness.state == "frozen"

    def record_done(self, agent: JoinedAgent) -> None:
        self._on_time.discard(agent)
        self._last_done_at = time.monotonic()


def diagnose_stall(stacks: list[RankStack]) -> Done | None:
    """The fault that names the stalled rank, with all stacks as its traceback. None if there are no stacks.

    The suspect is a rank that a signal has stopped, else one that is not waiting for the others, else the one
    whose stack the fewest share.
    """
    if not stacks:
        return None
    by_frames: defaultdict[tuple[str, ...], list[RankStack]] = defaultdict(list)
    for stack in sorted(stacks, key=lambda stack: stack.rank):
        by_frames[tuple(stack.frames)].append(stack)

    def suspects_first(stack: RankStack) -> tuple[bool, bool, int]:
        return not stack.is_frozen, stack.is_waiting, len(by_frames[tuple(stack.frames)])

    suspect = min(stacks, key=lambda stack: (suspects_first(stack), stack.rank))
    alike = [stack for stack in stacks if suspects_first(stack) == suspects_first(suspect)]
    # Ranks of several nodes that are stuck alike point to the volume, the network or the code.
    stands_out = {stack.node for stack in alike} == {suspect.node} and (
        len(alike) < len(stacks) or not suspect.is_waiting
    )
    groups = sorted(by_frames.values(), key=lambda group: min(map(suspects_first, group)))
    traceback = "\n".join(map(_format_group, groups))
    return Done(fault=_stall_fault(suspect, stands_out=stands_out), traceback=traceback)


def _stall_fault(suspect: RankStack, *, stands_out: bool) -> Fault:
    place = " < ".join(suspect.frames[:FRAMES_IN_MESSAGE]) or "a place that it did not tell"
    if stands_out:
        state = "is frozen" if suspect.is_frozen else "waits alone" if suspect.is_waiting else "is stuck"
        message = f"{suspect.lateness}; this rank {state} at {place}"
        return Fault(cause=Cause.STALLED, message=message, rank=suspect.rank, node=suspect.node)
    message = (
        f"{suspect.lateness}, and no rank stands out, so check the network and the volume; "
        f"rank {suspect.rank} is at {place}"
    )
    return Fault(cause=Cause.STALLED, message=message)


def _format_group(group: list[RankStack]) -> str:
    ranks = ", ".join(f"{stack.rank} on {stack.node}" for stack in group[:RANKS_LISTED])
    more = f" and {len(group) - RANKS_LISTED} more" if len(group) > RANKS_LISTED else ""
    return "".join([f"Rank {ranks}{more}, innermost first:\n", *(f"  {line}\n" for line in group[0].frames)])
