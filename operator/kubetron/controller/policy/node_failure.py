"""Which pods are lost with their nodes, and which nodes a run should keep off. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from kubetron.controller.policy.observation import Observation
from kubetron.controller.policy.pending import waits_for_a_claim
from kubetron.objects.pod import Pod
from kubetron.objects.status import AvoidedNode
from kubetron.recipe.schema.runtime import Recovery
from kubetron.report import MAX_LISTED

AVOIDANCE = timedelta(minutes=10)  # of a node that may well be mended by then
SCHEDULER_PATIENCE = timedelta(seconds=20)


@dataclass(frozen=True)
class LostPod:
    pod: Pod
    message: str


def find_lost_pods(seen: Observation) -> list[LostPod]:
    launch = seen.admission.in_force
    patience = (launch.recipe.recovery if launch else Recovery()).node_loss_seconds
    # All of the run's pods on such a node: a new leader would never miss those that it has not met.
    silent = {pod.node for pod, seconds in silent_pods(seen) if seconds >= patience}
    losses = [
        LostPod(pod, f"node {pod.node} has been silent for {patience} s; pod {pod.name} is given up")
        for pod in seen.gang
        if pod.node in silent and pod.running_since
    ]
    losses += [
        LostPod(pod, f"pod {pod.name} on node {pod.node} does not stop, and is given up")
        for pod in seen.live_pods
        if pod.node and pod.due and (seen.now - pod.due).total_seconds() >= patience
    ]
    losses += _pods_on_dead_nodes(seen, patience)
    return list({loss.pod.uid: loss for loss in losses}.values())


def _pods_on_dead_nodes(seen: Observation, patience: int) -> list[LostPod]:
    report = seen.leader_report
    is_whole = report and report.joined == len(seen.gang) and not report.absent
    # If most nodes go dark while the launchers hear each other, it is the control plane that ails.
    if seen.is_cluster_dark and is_whole and seen.has_current_workload:
        return []
    return [
        LostPod(pod, f"node {pod.node} is gone, or not ready for {patience} s; pod {pod.name} is given up")
        for pod in seen.pods
        if (since := seen.unready_nodes.get(pod.node or "")) and (pod.is_deleting or not pod.has_ended)
        if (seen.now - since).total_seconds() >= patience
    ]


def silent_pods(seen: Observation) -> Iterator[tuple[Pod, float]]:
    """Those that other launchers no longer hear, and for how many seconds."""
    launch, leader, orphan = seen.admission.in_force, seen.leader_report, seen.follower_report
    # A leader that hears nobody, while others live and do not hear it, is the one that is cut off.
    report = orphan if orphan and (leader is None or leader.joined <= 1) else leader
    if report is None or launch is None or report.identity != launch.identity:
        return
    pods = {pod.index: pod for pod in seen.gang}
    for absence in report.absent:
        pod = pods.get(absence.index)
        # A pod that started during the silence is the replacement.
        if pod and pod.running_since and absence.seconds < (seen.now - pod.running_since).total_seconds():
            yield pod, absence.seconds


def avoided_nodes(seen: Observation, losses: list[LostPod]) -> list[AvoidedNode]:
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
        *(entry for entry in known if seen.now - entry.time < AVOIDANCE or seen.resource.status.has_ended),
        *(
            AvoidedNode(name=loss.pod.node or "", reason="NodeLost", message=loss.message, time=seen.now)
            for loss in losses
        ),
        *_refusals(seen),
    ]
    first: dict[str, AvoidedNode] = {}
    for entry in entries:
        first.setdefault(entry.name, entry)
    return list(first.values())[:MAX_LISTED]


def _refusals(seen: Observation) -> Iterator[AvoidedNode]:
    """Nodes that the scheduler or the kubelet turned down, for a reason that the solver cannot see."""
    is_crowded = any(pod.is_deleting for pod in seen.live_pods)  # by the run's own pods, on their way out
    for pod in seen.gang:
        if not (pod.pinned_to and pod.trouble) or pod.is_deleting:
            continue
        is_unschedulable = not pod.node and not is_crowded and not waits_for_a_claim(pod)
        is_overdue = is_unschedulable and seen.now - pod.created >= SCHEDULER_PATIENCE
        is_rejected = pod.has_ended and pod.exit_code is None and seen.now - pod.created < AVOIDANCE
        if is_overdue or is_rejected:
            message = f"node {pod.pinned_to} did not take pod {pod.name}: {pod.trouble.message[:200]}"
            yield AvoidedNode(name=pod.pinned_to, reason="NodeRefused", message=message, time=seen.now)
