"""Fits a stage's Job to the cluster: its volumes' nodes, the taints, the namespace's limits and Kueue."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.observe.diagnostics import ClaimStatus
from kubetron.controller.queue.capacity import Capacity
from kubetron.manifests.limit_ranges import pod_limits
from kubetron.manifests.pod import require_one_of
from kubetron.manifests.render import pod_spec
from kubetron.manifests.stages import StageJob
from kubetron.objects.pod import PodUsage
from kubetron.placement.cluster import Amounts, Cluster, Node, pod_requests
from kubetron.placement.demand import Demand
from kubetron.placement.node_filter import NodeFilter
from kubetron.placement.slots import eligible
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL

ZONE_LABEL = "topology.kubernetes.io/zone"
MOST_HOSTS = 32
LIMIT_QUOTAS = {"limits.cpu", "limits.memory"}


async def hosts_for_first_pod(cache: Cache, launch: Launch, volumes: ClaimStatus) -> list[str]:
    """Where a pod may be the first to mount a claim, whose volume is then made in that zone or on that node.

    These are nodes that could train the run, in the zone with the most of them free. It may find none.
    """
    nodes, usage = list(cache.nodes.values()), list(cache.pod_usage.values())

    def search() -> list[str]:
        spec = _near(pod_spec(launch, nodes), volumes)
        demand, used = Demand.of(launch.recipe, spec, launch.levels), Capacity(nodes, usage).without(()).used
        usable = eligible(demand, nodes)
        free = [node for node in usable if _has_room(node, used.get(node.name, {}), demand.requests)]
        in_all, now = (Counter(node.labels.get(ZONE_LABEL) for node in each) for each in (usable, free))
        needed = launch.recipe.resources.nodes
        zone = max(in_all, key=lambda it: (min(in_all[it], needed), now[it], it or ""), default=None)
        return hostnames(
            node for node in (free if now[zone] else usable) if node.labels.get(ZONE_LABEL) == zone
        )

    return await asyncio.to_thread(search)


def hostnames(nodes: Iterable[Node]) -> list[str]:
    return sorted(node.labels.get(HOSTNAME_LABEL, node.name) for node in nodes)[:MOST_HOSTS]


async def with_tolerations(cache: Cache, job: StageJob, volumes: ClaimStatus) -> StageJob:
    """Lets the pods onto the training pods' nodes if no other has room, as where all nodes have GPUs."""
    if job.hosts:
        return job
    spec = _near(job.template()["spec"], volumes)
    has_room = await asyncio.to_thread(
        _fits, spec, list(cache.nodes.values()), list(cache.pod_usage.values())
    )
    return replace(job, tolerates_gpu_nodes=not has_room)


def limit_ranges(cache: Cache, namespace: str) -> list[Json] | None:
    """Those that bound pods. None if the namespace neither demands limits nor would set its own."""
    ranges = [spec for spec in cache.limit_ranges.in_namespace(namespace) if pod_limits(spec)]
    is_demanded = any(LIMIT_QUOTAS & quota.hard.keys() for quota in cache.quotas.in_namespace(namespace))
    return ranges if ranges or is_demanded else None


async def with_queue(api: Api, job: StageJob, queue: str | None) -> StageJob:
    """Puts the Job in the run's queue if Kueue would suspend it, and never admit it without one."""
    if queue is None or job.settings.queue:
        return job
    body = replace(job, name=f"rehearsal-{job.launch.hash}", pods=1).manifest()
    try:
        admitted = await api.create(body, dry_run=True)
    except ApiError:  # a policy may demand a queue of every Job
        return replace(job, queue=queue)
    return replace(job, queue=queue) if admitted["spec"].get("suspend") else job


def _near(spec: Json, volumes: ClaimStatus) -> Json:
    for terms in volumes.node_terms:
        require_one_of(spec, terms)
    return spec


def _fits(spec: Json, nodes: Sequence[Node], usage: Sequence[PodUsage]) -> bool:
    cluster: Cluster = Capacity(nodes, usage).once_runs_end()
    accepts, requests = NodeFilter(spec), pod_requests(spec)
    return any(
        not accepts.why_not(node) and _has_room(node, cluster.used.get(node.name, {}), requests)
        for node in nodes
    )


def _has_room(node: Node, used: Amounts, requests: Amounts) -> bool:
    """Of the resources that nodes list."""
    return all(
        used.get(name, 0) + amount <= node.allocatable[name]
        for name, amount in requests.items()
        if name in node.allocatable
    )
