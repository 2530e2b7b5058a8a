"""Why a run's pods are pending, from what the cluster says."""

from kubetron.controller.policy.observation import Diagnostics
from kubetron.objects.pod import Pod
from kubetron.objects.status import Reason, StatusReason

IMAGE_REASONS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
MOUNT_REASONS = {"FailedMount", "FailedAttachVolume"}


def why_not_scheduled(gang: list[Pod], nodes: int, diagnostics: Diagnostics) -> StatusReason | None:
    """Why some pod has no node, or None if all have one."""
    waiting = [pod for pod in gang if not pod.node]
    if len(gang) >= nodes and not waiting:
        return None
    count = f"{len(gang) - len(waiting)} of {nodes} pods have a node"
    if len(gang) < nodes and diagnostics.workload_event:
        return StatusReason(
            Reason.CREATE_FAILED, f"{len(gang)} of {nodes} pods exist: {diagnostics.workload_event.message}"
        )
    if diagnostics.unbound_claim and any(map(waits_for_a_claim, waiting)):
        return StatusReason(Reason.CLAIM_UNBOUND, diagnostics.unbound_claim)
    if diagnostics.placer_message and waiting:
        return StatusReason(Reason.QUEUED, diagnostics.placer_message)
    for pod in waiting:
        if pod.issue and pod.issue.reason == "Unschedulable":
            return StatusReason(Reason.UNSCHEDULABLE, f"{count}: {pod.issue.message}")
    if diagnostics.unbound_claim and waiting and not any(pod.issue for pod in waiting):
        return StatusReason(Reason.WAITING_FOR_PODS, f"{count}: {diagnostics.unbound_claim}")
    return StatusReason(Reason.WAITING_FOR_PODS, count)


def why_not_started(gang: list[Pod], diagnostics: Diagnostics) -> StatusReason | None:
    """Why some pod's launcher is not running, or None if all are."""
    idle = [pod for pod in gang if not pod.running_since]
    if not idle:
        return None
    for pod in idle:
        if pod.issue and not pod.is_deleting:
            is_image = pod.issue.reason in IMAGE_REASONS
            return StatusReason(
                Reason.IMAGE_PULL_FAILED if is_image else Reason.CONTAINER_FAILED,
                f"pod {pod.name} on {pod.node}: {pod.issue.reason}: {pod.issue.message}",
            )
    if event := diagnostics.pod_event:
        reason = Reason.MOUNT_FAILED if event.reason in MOUNT_REASONS else Reason.CONTAINER_FAILED
        return StatusReason(reason, f"pod {idle[0].name} on {idle[0].node}: {event.reason}: {event.message}")
    return StatusReason(Reason.STARTING, f"{len(gang) - len(idle)} of {len(gang)} pods are running")


def waits_for_a_claim(pod: Pod) -> bool:
    """Whether the scheduler blames a persistent volume, which it spells in three ways."""
    return pod.issue is not None and "persistentvolume" in pod.issue.message.lower().replace(" ", "")
