"""Has a kubelet try an edit's new images and Secrets, before a run that trains is stopped for that edit.

The operator may read no Secret, and asks no registry. Only a kubelet's complaint holds an edit for long.
"""

from collections.abc import Iterable
from datetime import timedelta

from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.kube.events import last_event
from kubetron.controller.observe.rehearsal import has_user_ranges, small_resources_in
from kubetron.controller.policy.pending import IMAGE_REASONS
from kubetron.manifests import kinds
from kubetron.manifests.edit_check import CHECK_LABEL, check_job, check_name, fetched_by_kubelet
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import Workload
from kubetron.objects.status import Reason, StatusReason
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.report import now

PATIENCE = timedelta(seconds=60)  # a pull that takes longer has found its image


async def kubelet_obstacle(
    api: Api, frozen: Launch, wanted: Launch, pods: Iterable[Pod]
) -> StatusReason | None:
    """Why `wanted` must wait, or None. `pods` are the run's, and the Job goes on the node of one."""
    nodes = [pod.node for pod in pods if pod.node and pod.running_since and not pod.is_deleting]
    if not nodes or fetched_by_kubelet(frozen) == fetched_by_kubelet(wanted):
        return None
    namespace, name = wanted.owner.namespace, check_name(wanted)
    checking = StatusReason(Reason.CHECKING, f"Job {name} is trying its images and Secrets")
    if (stored := await api.get(kinds.JOB, namespace, name)) is None:
        resources = await small_resources_in(api, namespace)
        try:
            await api.create(
                check_job(wanted, nodes[0], resources, has_user_ranges=await has_user_ranges(api))
            )
        except ApiError as error:
            if not error.is_refusal:
                raise
            return None
        return checking
    job = Workload.of(stored)
    if job.is_complete:
        return None
    found = [pod async for pod in api.list(kinds.POD, namespace, labelSelector=f"{CHECK_LABEL}={name}")]
    for pod in found:
        if complaint := await _complaint(api, pod):
            return complaint
    is_leaving = any("deletionTimestamp" in pod["metadata"] for pod in found)
    if is_leaving or job.is_deleting or (job.failure is not None and not found):  # it has told nothing
        await api.delete(kinds.JOB, namespace, name, job.uid)
        return checking
    # A Job also fails if an image has no `true`, and waits if a quota or a queue keeps its pod out.
    return checking if job.failure is None and now() - job.created < PATIENCE else None


async def _complaint(api: Api, pod: Json) -> StatusReason | None:
    waiting = [map_at(each, "state", "waiting") for each in items_at(pod, "status", "containerStatuses")]
    for state in waiting:
        if state.get("reason") in IMAGE_REASONS:
            return StatusReason(Reason.IMAGE_PULL_FAILED, f"{state['reason']}: {state.get('message', '')}")
        if state.get("reason") == "CreateContainerConfigError":
            return StatusReason(Reason.CONTAINER_FAILED, state.get("message", ""))
    metadata = pod["metadata"]
    selector = f"involvedObject.uid={metadata['uid']},reason=FailedMount"
    event = await last_event(api, metadata["namespace"], selector) if all(waiting) else None
    return StatusReason(Reason.MOUNT_FAILED, event.message) if event else None
