"""What should be done to single pods. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass

from kubetron.controller.policy.node_failure import LostPod
from kubetron.controller.policy.observation import Observation
from kubetron.objects.pod import Pod
from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE


@dataclass(frozen=True)
class PinPod:
    pod: Pod
    node: str


@dataclass(frozen=True)
class DeletePod:
    pod: Pod
    by_force: bool = False
    """No kubelet will ever say that it has stopped."""


@dataclass(frozen=True)
class UntrackPod:
    """The Job controller skips its back-off for a pod that it does not track. Only ever a speed-up."""

    pod: Pod


type PodAction = PinPod | DeletePod | UntrackPod


def find_pod_actions(seen: Observation, losses: list[LostPod], *, wants_pods: bool) -> list[PodAction]:
    lost = {loss.pod.uid for loss in losses}
    orders: list[PodAction] = [DeletePod(loss.pod, by_force=True) for loss in losses]
    orders += [DeletePod(pod) for pod in seen.pods if _is_left_over(seen, pod) and pod.uid not in lost]
    if wants_pods:
        orders += [UntrackPod(pod) for pod in seen.gang if _is_interrupted(pod) and pod.uid not in lost]
        orders += [order for order in _seating(seen) if order.pod.uid not in lost]
    return orders


def _is_left_over(seen: Observation, pod: Pod) -> bool:
    """Nothing would replace it, so its run saves and starts again. One with the result keeps its log."""
    return pod.is_orphan and not pod.is_deleting and not (pod.has_ended and seen.result)


def _is_interrupted(pod: Pod) -> bool:
    """A pod that crashes keeps its back-off."""
    return pod.is_tracked and (pod.is_deleting or (pod.has_ended and pod.exit_code == INTERRUPTED_EXIT_CODE))


def _seating(seen: Observation) -> Iterator[PodAction]:
    verdict = seen.verdict
    if verdict is None or verdict.obstacle:
        return
    nodes = verdict.nodes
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
