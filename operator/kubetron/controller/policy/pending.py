"""Why the pods have not started, from what the cluster says. Pure."""

from kubetron.controller.policy.observation import Diagnostics
from kubetron.objects.pod import Pod
from kubetron.objects.status import Reason, StatusReason

IMAGE_REASONS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
MOUNT_REASONS = {"FailedMount", "FailedAttachVolume"}


def why_not_scheduled(gang: list[Pod], nodes: int, clues: Diagnostics) -> StatusReason | None:
    waiting = [pod for pod in gang if not pod.node]
    if len(gang) >= nodes and not waiting:
        return None
    tally = f"{len(gang) - len(waiting)} of {nodes} pods have a node"
    if len(gang) < nodes and clues.workload_event:
        return StatusReason(
            Reason.CREATE_FAILED, f"{len(gang)} of {nodes} pods exist: {clues.workload_event.message}"
        )
    if clues.unbound_claim and any(map(waits_for_a_claim, waiting)):
        return StatusReason(Reason.CLAIM_UNBOUND, clues.unbound_claim)
    for pod in waiting:
        if pod.trouble and pod.trouble.reason == "Unschedulable":
            return StatusReason(Reason.UNSCHEDULABLE, f"{tally}: {pod.trouble.message}")
    if clues.unbound_claim and waiting and not any(pod.trouble for pod in waiting):
        return StatusReason(Reason.WAITING_FOR_PODS, f"{tally}: {clues.unbound_claim}")
    return StatusReason(Reason.WAITING_FOR_PODS, tally)


def waits_for_a_claim(pod: Pod) -> bool:
    """The scheduler spells persistent volumes in three ways."""
    return pod.trouble is not None and "persistentvolume" in pod.trouble.message.lower().replace(" ", "")


def why_not_started(gang: list[Pod], clues: Diagnostics) -> StatusReason | None:
    idle = [pod for pod in gang if not pod.running_since]
    if not idle:
        return None
    for pod in idle:
        if pod.trouble and not pod.is_deleting:
            is_image = pod.trouble.reason in IMAGE_REASONS
            return StatusReason(
                Reason.IMAGE_PULL_FAILED if is_image else Reason.CONTAINER_FAILED,
                f"pod {pod.name} on {pod.node}: {pod.trouble.reason}: {pod.trouble.message}",
            )
    if event := clues.pod_event:
        reason = Reason.MOUNT_FAILED if event.reason in MOUNT_REASONS else Reason.CONTAINER_FAILED
        return StatusReason(reason, f"pod {idle[0].name} on {idle[0].node}: {event.reason}: {event.message}")
    return StatusReason(Reason.STARTING, f"{len(gang) - len(idle)} of {len(gang)} pods are running")
