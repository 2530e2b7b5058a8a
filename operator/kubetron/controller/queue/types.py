"""What a run asks of the queue, what is reserved for it, and what it is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from kubetron.objects.quota import QuotaCharge
from kubetron.objects.status import StatusReason
from kubetron.placement.cluster import Amounts
from kubetron.placement.demand import HOST_RESOURCES, Demand
from kubetron.recipe.launch import Owner

type BoundNodes = Mapping[int, str]
"""The node of each pod index that is bound and is not terminating."""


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
class ScheduleResult:
    """A scheduling cycle's answer to one entry."""

    entry: QueueEntry
    nodes: tuple[str, ...] = ()
    """Empty while the run waits."""
    wait_reason: StatusReason | None = None
    """Why it waits, or why a pod that has lost its node has no other."""

    def differs_only_in_message(self, earlier: "ScheduleResult | None") -> bool:
        if not (earlier and earlier.wait_reason and self.wait_reason) or earlier == self:
            return False
        return (self.entry, self.nodes, self.wait_reason.reason) == (
            earlier.entry,
            earlier.nodes,
            earlier.wait_reason.reason,
        )
