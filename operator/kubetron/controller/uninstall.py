"""The chart's uninstall hook: runs train on without their Jobs, which would block a namespace's deletion.

Kubernetes deletes a namespace's pods before its Jobs, and a Job with backoffLimitPerIndex keeps each deleted
pod until it has made a replacement, which that namespace forbids. An operator would see to that.
"""

import asyncio
import logging
from http import HTTPStatus

from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.logs import configure_logging
from kubetron.controller.settings import parse_settings
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import JobBackend
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.placers.registry import placer_by_queue_label
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import Workload
from kubetron.recipe.base import Json

CONNECTIONS = 16

logger = logging.getLogger(__name__)


async def detach_runs(api: Api) -> None:
    """Deletes each workload that is or makes a Job, also in a namespace that is no longer watched."""
    for backend in BACKENDS.values():
        if isinstance(backend, JobBackend) and await api.serves(backend.kind):
            for body in [body async for body in api.list(backend.kind, labelSelector=names.UID_LABEL)]:
                await _detach(api, backend, body)


async def _detach(api: Api, backend: JobBackend, body: Json) -> None:
    """Deletes one workload. A whole gang's pods first get a second owner, which keeps them alive."""
    workload, metadata = Workload.of(body), body["metadata"]
    owners = [owner for owner in metadata.get("ownerReferences", []) if owner["uid"] == workload.recipe_uid]
    if workload.stage:  # it has no backoffLimitPerIndex, and its pods are not the run's
        return
    if not owners or workload.is_complete or workload.is_suspended or workload.is_deleting:
        return
    namespace, selector = metadata["namespace"], f"{names.UID_LABEL}={workload.recipe_uid}"
    pods = [Pod.of(pod) async for pod in api.list(kinds.POD, namespace, labelSelector=selector)]
    is_queued = placer_by_queue_label(metadata["labels"]) is not None
    # Half a gang would only idle, and a queue such as Kueue gives away the quota of a workload that is gone.
    trains_on = _is_whole(pods, backend.pod_count(body["spec"])) and not is_queued
    if trains_on:
        patch = {"metadata": {"ownerReferences": [owners[0] | {"controller": False}]}}
        await asyncio.gather(*(_patch(api, namespace, pod, patch) for pod in pods))
    await api.delete(backend.kind, namespace, metadata["name"], workload.uid)
    logger.info("%s/%s %s", namespace, owners[0]["name"], "trains on" if trains_on else "saves and stops")


def _is_whole(pods: list[Pod], count: int) -> bool:
    """By index, since a lost pod's replacement may not have been made yet."""
    healthy = (pod for pod in pods if not pod.is_deleting and (not pod.has_ended or pod.exit_code == 0))
    return {pod.index for pod in healthy if pod.node} == set(range(count))


async def _patch(api: Api, namespace: str, pod: Pod, patch: Json) -> None:
    try:
        await api.patch(kinds.POD, namespace, pod.name, patch)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


async def main() -> None:
    settings = parse_settings()
    configure_logging(settings.log_format, settings.log_level)
    async with Api(CONNECTIONS) as api:
        # `helm template | kubectl apply` runs every hook at once.
        operator = await api.get(kinds.DEPLOYMENT, settings.namespace, names.OPERATOR)
        if operator and "deletionTimestamp" not in operator["metadata"]:
            logger.info("The operator is installed, so there is nothing to do")
            return
        await detach_runs(api)


if __name__ == "__main__":
    asyncio.run(main())
