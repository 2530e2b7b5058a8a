"""What to do to single pods: pin or label them, or delete them so that they are replaced."""

from collections.abc import Iterator
from dataclasses import dataclass

from kubetron.controller.policy.observation import Observation
from kubetron.controller.policy.pod_replacement import LostPod
from kubetron.manifests.placers.pod_group import PodGroupPlacer, subgroup_names
from kubetron.manifests.render import pod_spec
from kubetron.objects.pod import Pod
from kubetron.objects.status import Reason
from kubetron.recipe.pod_contract import GRACE_SECONDS, INTERRUPTED_EXIT_CODE

SIDECAR_GRACE_SECONDS = 5


@dataclass(frozen=True)
class PinPod:
    """Removes a pod's scheduling gate, and restricts it to one node."""

    pod: Pod
    node: str


@dataclass(frozen=True)
class LabelPod:
    """Removes a pod's scheduling gate, and puts it in a subgroup of its PodGroup."""

    pod: Pod
    labels: dict[str, str]


@dataclass(frozen=True)
class DeletePod:
    """Deletes a pod. While its workload lives, that makes a replacement with the same index."""

    pod: Pod
    grace_seconds: int | None = None
    """In place of the pod's own. 0 is for a pod of which no kubelet will ever say that it has stopped."""


@dataclass(frozen=True)
class UntrackPod:
    """Removes the Job controller's finalizer, so that it replaces the pod with no back-off.

    This is only ever a speed-up.
    """

    pod: Pod


type PodAction = PinPod | LabelPod | DeletePod | UntrackPod


def find_pod_actions(seen: Observation, lost: list[LostPod], *, wants_pods: bool) -> list[PodAction]:
    """The pods to release, untrack or delete. A lost pod is only deleted, by force, to be replaced."""
    others: list[PodAction] = [DeletePod(pod) for pod in seen.pods if _is_stale_orphan(seen, pod)]
    others += _end_sidecars(seen, wants_pods=wants_pods)
    if wants_pods:
        others += [UntrackPod(pod) for pod in seen.gang if _is_interrupted(pod)]
        others += _pin_to_reserved_nodes(seen)
        others += [DeletePod(pod, GRACE_SECONDS) for pod in pods_short_of_grace(seen)]
        others += _label_with_subgroups(seen)
        others += map(DeletePod, seen.settled_pods if _must_queue_whole(seen) else [])
    lost_uids = {each.pod.uid for each in lost}
    return [
        *(DeletePod(each.pod, grace_seconds=0) for each in lost),
        *(action for action in others if action.pod.uid not in lost_uids),
    ]


def _end_sidecars(seen: Observation, *, wants_pods: bool) -> Iterator[DeletePod]:
    """Deletes the pods that only plain sidecars keep running, since they hold devices and are not replaced.

    A sidecar may ignore SIGTERM, and the kubelet does not shorten a grace period that has begun. So a pod
    that is stopping already is deleted by force, which is safe once its trainer has exited.
    """
    for pod in seen.live_pods:
        if not pod.has_only_sidecars:
            continue
        if pod.deleted_at is None:
            if wants_pods and pod.exit_code:
                yield DeletePod(pod, SIDECAR_GRACE_SECONDS)
        elif (seen.now - pod.deleted_at).total_seconds() >= 2 * SIDECAR_GRACE_SECONDS:
            yield DeletePod(pod, grace_seconds=0)


def pods_short_of_grace(seen: Observation) -> list[Pod]:
    """The pods of a preempted run whose own grace period might cut its save short.

    They are deleted before their workload, with a longer one.
    """
    launch, why = seen.launch_check.in_force, seen.schedule_result and seen.schedule_result.wait_reason
    has_steps = any(report.progress for report in seen.reports) or seen.resource.status.progress
    if not (launch and why and why.reason is Reason.PREEMPTED and has_steps):
        return []
    is_short = (pod_spec(launch).get("terminationGracePeriodSeconds") or 0) < GRACE_SECONDS
    return [pod for pod in seen.live_pods if is_short and pod.running_since and not pod.is_deleting]


def _is_stale_orphan(seen: Observation, pod: Pod) -> bool:
    """Nothing would replace an orphan, so its run saves and restarts. One with the result keeps its log."""
    return pod.is_orphan and not pod.is_deleting and not (pod.has_ended and seen.result)


def _is_interrupted(pod: Pod) -> bool:
    """Whether the pod was told to stop. A pod that crashes keeps its back-off."""
    return pod.is_tracked and (pod.is_deleting or (pod.has_ended and pod.exit_code == INTERRUPTED_EXIT_CODE))


def _must_queue_whole(seen: Observation) -> bool:
    """Whether a PodGroup's other pods would only idle. Volcano may take one pod, and leave the rest for ever.

    The workload and its PodGroup stay, so the run keeps its place in the scheduler's queue.
    """
    launch, since = seen.launch_check.in_force, seen.resource.status.tenure.incomplete_since
    if not (launch and since and seen.diagnostics.placer_message):
        return seen.is_preempted
    return seen.is_preempted or (seen.now - since).total_seconds() >= launch.recipe.recovery.gang_seconds


def _label_with_subgroups(seen: Observation) -> Iterator[PodAction]:
    launch, placer = seen.launch_check.in_force, seen.placer
    gated = [pod for pod in seen.gang if pod.subgroup_axes and not pod.is_deleting]
    if gated and launch and isinstance(placer, PodGroupPlacer):
        names = subgroup_names(launch.recipe, gated[0].subgroup_axes or ())
        yield from (
            LabelPod(pod, {placer.subgroup_label: names[pod.index]}) for pod in gated if pod.index in names
        )


def _pin_to_reserved_nodes(seen: Observation) -> Iterator[PodAction]:
    if seen.schedule_result is None or seen.schedule_result.wait_reason:
        return
    nodes = seen.schedule_result.nodes
    pods = [
        pod for pod in seen.gang if not (pod.has_ended or pod.is_deleting) and 0 <= pod.index < len(nodes)
    ]
    # A quota may let only some of the pods be made, and those must not take devices.
    is_all_or_replacement = len(pods) == len(nodes) or any(not pod.is_gated for pod in seen.gang)
    for pod in pods:
        if pod.is_gated and is_all_or_replacement:
            yield PinPod(pod, nodes[pod.index])
        elif (pod.node or pod.pinned_to) not in (None, nodes[pod.index]):
            yield DeletePod(pod)  # a pin cannot be changed
