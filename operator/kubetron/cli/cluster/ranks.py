"""Which rank's log matters, and which pod has it."""

import json
from dataclasses import dataclass
from datetime import datetime

from kubetron.cli.cluster.facts import ending_fault
from kubetron.cli.cluster.server import Server
from kubetron.cli.errors import UsageError
from kubetron.manifests import kinds, names
from kubetron.manifests.backends import pytorchjob
from kubetron.manifests.backends.registry import WORKLOAD_TYPES
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource
from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE
from kubetron.recipe.pod_contract import CONTAINER


@dataclass(frozen=True)
class Choice:
    index: int
    """Of the pod. The ranks in one share its log."""
    why: str
    failed_at: datetime | None = None
    """The pod that had the index then matters, not its replacement."""


def choose(server: Server, run: RecipeResource, rank: int | None) -> Choice:
    if rank is not None:
        return Choice(_index_of(server, run, rank), f"rank {rank}")
    status = run.status
    fault = status.restarts.last if status.phase == "Recovering" else ending_fault(status)
    if fault and fault.rank is not None:
        why = f"rank {fault.rank}, which failed ({fault.cause})"
        return Choice(_index_of(server, run, fault.rank, may_be_gone=True), why, fault.time)
    if fault and fault.node:
        there = map(Pod.of, _pods(server, run, fieldSelector=f"spec.nodeName={fault.node}"))
        if crashed := [pod for pod in there if pod.crash]:
            return Choice(crashed[-1].index, f"the launcher that died ({fault.cause})", crashed[-1].created)
    return Choice(0, "rank 0, which logs the loss")


def pod_of(server: Server, run: RecipeResource, choice: Choice) -> Pod | None:
    """Of those that have a log."""
    if not (workload := run.status.workload):
        return None
    label = next(
        chosen.index_label for chosen in WORKLOAD_TYPES.values() if chosen.kind.name == workload.kind
    )
    pods = [Pod.of(body) for body in _pods(server, run, f"{label}={choice.index}") if _has_started(body)]
    witnesses = [pod for pod in pods if choice.failed_at and pod.created <= choice.failed_at]
    return next(reversed(witnesses or pods), None)


def container_of(run: RecipeResource) -> str:
    workload = run.status.workload
    return pytorchjob.CONTAINER if workload and workload.kind == kinds.PYTORCHJOB.name else CONTAINER


def _index_of(server: Server, run: RecipeResource, rank: int, *, may_be_gone: bool = False) -> int:
    if rank == 0:
        return 0
    if not (launch := run.status.launch):
        raise UsageError(f"{run.owner.name} has no ranks yet; see `kubetron status {run.owner.name}`")
    frozen = server.get(kinds.CONFIG_MAP, names.config_map_name(run.owner, launch.hash))
    # Not as a Launch, which would refuse the fields of a newer operator.
    resources = json.loads(frozen["data"][LAUNCH_FILE])["recipe"]["resources"]
    nodes, devices = int(resources["nodes"]), int(resources["devicesPerNode"])
    if rank >= nodes * devices and not may_be_gone:
        raise UsageError(
            f"--rank {rank}: {run.owner.name} has {nodes} x {devices} = {nodes * devices} ranks;"
            f" use 0 to {nodes * devices - 1}"
        )
    return min(rank // devices, nodes - 1)


def _pods(server: Server, run: RecipeResource, *labels: str, **selectors: str) -> list[Json]:
    """The oldest first."""
    selector = ",".join([f"{names.UID_LABEL}={run.owner.uid}", *labels])
    found = server.items(kinds.POD, labelSelector=selector, **selectors)
    return sorted(found, key=lambda body: (body["metadata"]["creationTimestamp"], not Pod.of(body).has_ended))


def _has_started(body: Json) -> bool:
    containers = body.get("status", {}).get("containerStatuses", [])
    return any(c.get("containerID") for c in containers if c["name"] in (CONTAINER, pytorchjob.CONTAINER))
