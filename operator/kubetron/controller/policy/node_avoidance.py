"""Which nodes a run should stay off for a while, because they have failed it."""

from collections.abc import Iterator
from datetime import timedelta

from kubetron.controller.policy.observation import Observation
from kubetron.controller.policy.pending import waits_for_a_claim
from kubetron.controller.policy.pod_replacement import LostPod
from kubetron.objects.status import AvoidedNode
from kubetron.report import MAX_LISTED

AVOID_FOR = timedelta(minutes=10)  # the node may well be repaired by then
UNSCHEDULABLE_TIMEOUT = timedelta(seconds=20)


def avoided_nodes(seen: Observation, lost: list[LostPod]) -> list[AvoidedNode]:
    """The status's new list of nodes to avoid."""
    known = seen.resource.status.avoided_nodes
    report = seen.leader_report
    suspects = report.suspect_nodes if report and report.identity.uid == seen.resource.owner.uid else []
    entries = [
        *(entry for entry in known if entry.is_suspect),
        *(
            AvoidedNode(
                name=name, reason="RepeatedFaults", message=f"node {name} keeps faulting", time=seen.now
            )
            for name in suspects
        ),
        *(entry for entry in known if seen.now - entry.time < AVOID_FOR or seen.resource.status.has_ended),
        *(
            AvoidedNode(name=each.pod.node or "", reason="NodeLost", message=each.message, time=seen.now)
            for each in lost
        ),
        *_refusing_nodes(seen),
    ]
    first: dict[str, AvoidedNode] = {}
    for entry in entries:
        first.setdefault(entry.name, entry)
    return list(first.values())[:MAX_LISTED]


def _refusing_nodes(seen: Observation) -> Iterator[AvoidedNode]:
    """Nodes that the scheduler or the kubelet turned down, for a reason that the solver cannot see."""
    is_crowded = any(pod.is_deleting for pod in seen.live_pods)  # by the run's own pods, on their way out
    for pod in seen.gang:
        if not (pod.pinned_to and pod.issue) or pod.is_deleting:
            continue
        is_unschedulable = not pod.node and not is_crowded and not waits_for_a_claim(pod)
        is_overdue = is_unschedulable and seen.now - pod.created >= UNSCHEDULABLE_TIMEOUT
        is_rejected = pod.has_ended and pod.exit_code is None and seen.now - pod.created < AVOID_FOR
        if is_overdue or is_rejected:
            message = f"node {pod.pinned_to} did not take pod {pod.name}: {pod.issue.message[:200]}"
            yield AvoidedNode(name=pod.pinned_to, reason="NodeRefused", message=message, time=seen.now)
