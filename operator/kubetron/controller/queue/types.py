"""What a run asks of the queue, what is reserved for it, and what it is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from typing import NamedTuple

from kubetron.objects.quota import QuotaCharge
from kubetron.objects.status import StatusReason
from kubetron.placement.cluster import Amounts
from kubetron.placement.demand import HOST_RESOURCES, Demand
from kubetron.recipe.launch import Owner

type BoundNodes = Mapping[int, str]
"""The node of each pod index that is bound and is not terminating."""


OVERDUE_SECONDS = 600  # past its expected end by more, a run's end is unknown
SAME_TIME_SECONDS = 60
SAME_TIME_SHARE = 0.05


def is_about(time: datetime | None, other: datetime | None, now: datetime) -> bool:
    """Whether two estimates are too close to be worth telling apart. The further off, the less close."""
    if time is None or other is None:
        return time == other
    tolerance = max(SAME_TIME_SECONDS, SAME_TIME_SHARE * (time - now).total_seconds())
    return abs((time - other).total_seconds()) <= tolerance


@dataclass(frozen=True)
class RunTiming:
    """How long a run needs its nodes, and what a stop would cost it."""

    seconds: float = inf
    """From a start to its end. Infinite where that is unknown."""
    ends_at: datetime | None = None
    """Set while it is on its nodes, if its end is known."""
    restart_seconds: float = 120
    """Of a save and a start."""
    is_training: bool = True
    """If not, it is yet to make a step on these nodes, and has nothing to save."""
    is_exporting: bool = False

    def end(self, now: float) -> float:
        """When it should end if it has nodes from now on, in seconds since the epoch."""
        if self.ends_at is None:
            return now + self.seconds
        end = self.ends_at.timestamp()
        return max(end, now) if now - end <= OVERDUE_SECONDS else inf


class AwaitedNodes(NamedTuple):
    """The nodes that an autoscaler has been asked to add for a run. The first in order gets a node first."""

    is_unconfirmed: bool
    since: datetime
    pods: int


@dataclass(frozen=True)
class QueueEntry:
    """A run's request for nodes. It stays in the queue while the run wants pods, also once it has them."""

    owner: Owner
    launch_hash: str
    demand: Demand = field(compare=False)
    pod_digest: str
    """Stands for the demand when entries are compared."""
    priority: int
    since: datetime
    """Within one priority, the earliest goes first."""
    has_workload: bool = False
    avoided: frozenset[str] = frozenset()
    """Nodes to choose only when there is no other."""
    suspects: frozenset[str] = frozenset()
    """Those of them that a running pod should leave, too."""
    charge: QuotaCharge | None = None
    """What it counts for, if its namespace has a ResourceQuota."""
    are_pods_refused: bool = False
    """Whether its workload has failed to make a pod, and none has a node."""
    awaited: AwaitedNodes | None = None
    may_preempt: bool = True
    """False if its priority class has `preemptionPolicy: Never`."""
    timing: RunTiming = field(default=RunTiming(), compare=False)
    """It changes at every step, which does not make a result stale."""

    def outranks(self, other: "QueueEntry") -> bool:
        """Whether it may preempt that run. An export cannot be saved, and soon ends."""
        return self.may_preempt and self.priority > other.priority and not other.timing.is_exporting

    @property
    def sort_key(self) -> tuple[int, datetime, str, str]:
        return -self.priority, self.since, self.owner.namespace, self.owner.name


@dataclass(frozen=True)
class Reservation:
    """Room on nodes that is kept for a run, from before its pods exist until the last has gone."""

    owner: Owner
    launch_hash: str
    nodes: tuple[str, ...]
    """By pod index."""
    requests: Amounts
    """Of each pod."""
    is_borrowed: bool = False
    """Whether a run ahead in line waits for these nodes, and takes them when it can start."""
    is_preempted: bool = False
    """Whether the run has to save and stop. Its room may already be reserved for another."""

    def covers(self, demand: Demand) -> bool:
        """Whether it is in total at least as large as the demand, but for CPU and memory.

        Those follow from the model and the batch, so almost any edit changes them a little.
        """
        return all(
            amount * demand.pods <= self.requests.get(resource, 0) * len(self.nodes)
            for resource, amount in demand.requests.items()
            if resource not in HOST_RESOURCES
        )


@dataclass(frozen=True)
class PlaceInLine:
    """A waiting run's number among those that wait for the same nodes, and its start if that is known."""

    position: int
    expected_start: datetime | None = None

    def steadied(self, earlier: datetime | None, now: datetime) -> "PlaceInLine":
        """With the earlier estimate if that still serves, so that no status is written for a small change."""
        return PlaceInLine(self.position, earlier) if is_about(self.expected_start, earlier, now) else self


@dataclass(frozen=True)
class ScheduleResult:
    """A scheduling cycle's answer to one entry."""

    entry: QueueEntry
    nodes: tuple[str, ...] = ()
    """Empty while the run waits."""
    wait_reason: StatusReason | None = None
    """Why it waits, or why a pod that has lost its node has no other."""
    place: PlaceInLine | None = None
    is_borrowing: bool = False

    def differs_only_in_message(self, earlier: "ScheduleResult | None") -> bool:
        """Whether the run still waits for the same reason, and only the numbers are new."""
        if not (earlier and earlier.wait_reason and self.wait_reason) or earlier == self:
            return False
        return (self.entry, self.nodes, self.wait_reason.reason) == (
            earlier.entry,
            earlier.nodes,
            earlier.wait_reason.reason,
        )
