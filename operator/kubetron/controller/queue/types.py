"""What a run asks of the queue, what it is given, and what it is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from kubetron.objects.status import StatusReason
from kubetron.placement.cluster import Amounts
from kubetron.placement.demand import Demand
from kubetron.recipe.launch import Owner


@dataclass(frozen=True)
class QueueEntry:
    owner: Owner
    launch_hash: str
    demand: Demand = field(compare=False)
    pod_digest: str
    """Stands for the demand when tickets are compared."""
    priority: int
    since: datetime
    has_workload: bool = False
    shunned: frozenset[str] = frozenset()
    """Nodes to choose only when there is no other."""
    suspects: frozenset[str] = frozenset()
    """Those of them that a running pod should leave, too."""

    @property
    def turn(self) -> tuple[int, datetime, str, str]:
        return -self.priority, self.since, self.owner.namespace, self.owner.name


@dataclass(frozen=True)
class Reservation:
    """A promise of room. It holds from before the pods exist until the last has gone."""

    owner: Owner
    launch_hash: str
    nodes: tuple[str, ...]
    """By pod index."""
    requests: Amounts
    """Of each pod."""

    def covers(self, demand: Demand) -> bool:
        return all(
            amount * demand.pods <= self.requests.get(resource, 0) * len(self.nodes)
            for resource, amount in demand.requests.items()
        )


@dataclass(frozen=True)
class ScheduleResult:
    ticket: QueueEntry
    nodes: tuple[str, ...] = ()
    """Empty while the run waits."""
    obstacle: StatusReason | None = None
    """Why it waits, or why a pod that has lost its node has no other."""

    def rewords(self, earlier: "ScheduleResult | None") -> bool:
        """Only the message differs."""
        if not (earlier and earlier.obstacle and self.obstacle) or earlier == self:
            return False
        return (self.ticket, self.nodes, self.obstacle.reason) == (
            earlier.ticket,
            earlier.nodes,
            earlier.obstacle.reason,
        )


type Seats = Mapping[int, str]
"""The node of each pod index that is bound and is not leaving."""
