"""Which pods must be replaced because their nodes have failed.

A pod is replaced in four steps. `find_pods_to_replace` gives it up, and the reconciler deletes it by force.
The workload's controller makes another with its index. Under Kubetron's placer, the queue's
`place_replacement_pods` then chooses its node, and `find_pod_actions` pins it there.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kubetron.controller.policy.observation import Observation
from kubetron.objects.pod import Pod
from kubetron.recipe.schema.runtime import Recovery


@dataclass(frozen=True)
class LostPod:
    """A pod that is given up, and why."""

    pod: Pod
    message: str


def find_pods_to_replace(seen: Observation) -> list[LostPod]:
    """The pods that are silent, do not stop, or are on an unready node, after `recovery.nodeLossSeconds`."""
    launch = seen.launch_check.in_force
    limit = (launch.recipe.recovery if launch else Recovery()).node_loss_seconds
    # All of the run's pods on such a node: a new leader would never miss those that it has not met.
    silent = {pod.node for pod, seconds in silent_pods(seen) if seconds >= limit}
    lost = [
        LostPod(pod, f"node {pod.node} has been silent for {limit} s; pod {pod.name} is given up")
        for pod in seen.gang
        if pod.node in silent and pod.running_since
    ]
    lost += [
        LostPod(pod, f"pod {pod.name} on node {pod.node} does not stop, and is given up")
        for pod in seen.live_pods
        if pod.node and pod.grace_ends_at and (seen.now - pod.grace_ends_at).total_seconds() >= limit
    ]
    lost += _pods_on_dead_nodes(seen, limit)
    return list({each.pod.uid: each for each in lost}.values())


def silent_pods(seen: Observation) -> Iterator[tuple[Pod, float]]:
    """The pods that other launchers do not hear, each with the seconds of its silence."""
    launch, leader, follower = seen.launch_check.in_force, seen.leader_report, seen.follower_report
    # A leader that hears nobody, while others live and do not hear it, is the one that is cut off.
    report = follower if follower and (leader is None or leader.joined <= 1) else leader
    if report is None or launch is None or report.identity != launch.identity:
        return
    pods = {pod.index: pod for pod in seen.gang}
    for absence in report.absent:
        pod = pods.get(absence.index)
        # A pod that started during the silence is the replacement.
        if pod and pod.running_since and absence.seconds < (seen.now - pod.running_since).total_seconds():
            yield pod, absence.seconds


def _pods_on_dead_nodes(seen: Observation, limit: int) -> list[LostPod]:
    report = seen.leader_report
    all_joined = report and report.joined == len(seen.gang) and not report.absent
    # If most nodes are unready while the launchers hear each other, the control plane is at fault.
    if seen.are_most_nodes_unready and all_joined and seen.has_current_workload:
        return []
    return [
        LostPod(pod, f"node {pod.node} is gone, or not ready for {limit} s; pod {pod.name} is given up")
        for pod in seen.pods
        if (since := seen.unready_nodes.get(pod.node or "")) and (pod.is_deleting or not pod.has_ended)
        if (seen.now - since).total_seconds() >= limit
    ]
