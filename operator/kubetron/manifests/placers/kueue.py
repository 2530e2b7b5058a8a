"""The placer `kueue`: Kueue admits the suspended workload, and its topology-aware scheduling places it.

The model's groups become slices of the pod set, in the annotations of the pod template.
"""

import json
import re
from collections.abc import Sequence

from kubetron.manifests.kinds import Kind
from kubetron.manifests.placers.base import Placer, PlacerContext, WaitQuery, exclude_nodes, narrowest_known
from kubetron.parallelism.groups import kept_within, slice_levels, slice_sizes
from kubetron.placement.cluster import Node
from kubetron.placement.demand import Demand, TrafficGraph
from kubetron.placement.packing import BlockSizes, Packing
from kubetron.placement.score import narrowest_depth
from kubetron.placement.slots import Slots, eligible, gpu_kind, total
from kubetron.placement.topology import Tree
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import items_at, map_at, strategic_merge
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.runtime import HOSTNAME_LABEL, Level
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.placement import limits_that_kueue_tightens

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PREFIX = "kueue.x-k8s.io/podset-"
WORKLOAD_KINDS = (Kind("kueue.x-k8s.io/v1beta2", "Workload"), Kind("kueue.x-k8s.io/v1beta1", "Workload"))
WORTH_WAITING_FOR = 0.25  # of the heaviest dimension's bytes
# Why a Workload lost its quota, then why it has no new one.
WAIT_CONDITIONS = (("Evicted", "True"), ("QuotaReserved", "False"), ("Admitted", "False"))
UNCOVERED = re.compile(r"resource (cpu|memory) unavailable in ClusterQueue")
COVER_OR_WAIVE = (
    "waiting will not help: have cpu and memory added to the ClusterQueue's coveredResources, or set"
    " podTemplate: {spec: {containers: [{name: trainer, resources: {requests: {cpu: 0, memory: 0}}}]}}"
)


def explain_wait(workloads: list[Json]) -> str:
    """Why Kueue holds a run back, from the conditions and admission checks of its newest Workload."""
    if not workloads:
        return (
            f"Kueue has not taken the workload up; it needs the label {QUEUE_LABEL} on the recipe,"
            " and must be set to manage this namespace and the kind in status.workload"
        )
    newest = max(workloads, key=lambda workload: workload["metadata"]["creationTimestamp"])
    if not map_at(newest, "spec").get("queueName"):
        return f"Kueue admits the run only from a queue; give the recipe the label {QUEUE_LABEL}"
    messages = {
        (condition["type"], condition["status"]): condition.get("message", "")
        for condition in items_at(newest, "status", "conditions")
    }
    reasons = [messages[key] for key in WAIT_CONDITIONS if messages.get(key)]
    if uncovered := UNCOVERED.search(" ".join(reasons)):
        return f"Kueue: {uncovered[0]}; {COVER_OR_WAIVE}"
    # Checks are pending from the start, but nothing is done about them until the quota is reserved.
    shown = (
        ("Retry", "Rejected", "Pending") if ("QuotaReserved", "True") in messages else ("Retry", "Rejected")
    )
    checks = [
        f"admission check {check['name']} is {check['state']}: {check.get('message', '')}".removesuffix(": ")
        for check in items_at(newest, "status", "admissionChecks")
        if check["state"] in shown
    ]
    if checks and "Pending" in shown:
        reasons = ["its quota is reserved"]
    return f"Kueue: {'; '.join([*dict.fromkeys(reasons[:2]), *checks]) or 'the workload is in its queue'}"


class KueuePlacer(Placer):
    """Kueue, with its quotas, preemption and topology-aware scheduling."""

    name = "kueue"
    starts_suspended = True  # or with no Kueue to suspend it, it would run outside every quota
    queue_label = QUEUE_LABEL
    copied_labels = (QUEUE_LABEL, "kueue.x-k8s.io/priority-class", "kueue.x-k8s.io/max-exec-time-seconds")
    copied_annotation_prefixes = ("provreq.kueue.x-k8s.io/",)  # the parameters of a ProvisioningRequest
    wait_query = WaitQuery(
        kinds=WORKLOAD_KINDS,
        uid_label="kueue.x-k8s.io/job-uid",
        explain=explain_wait,
        not_installed=(
            f"Kueue is not installed; install it, or remove the label {QUEUE_LABEL} and scheduling.placer"
        ),
    )

    def patch_pod(self, template: Json, launch: Launch, context: PlacerContext) -> Json:
        patched = exclude_nodes(template, context)
        # Kueue refuses a mix, and whoever wrote such annotations into podTemplate meant them.
        if any(key.startswith(PREFIX) for key in template["metadata"]["annotations"]):
            return patched
        recipe, levels, nodes = launch.recipe, launch.levels, context.nodes
        if nodes:
            nodes = eligible(Demand.of(recipe, template["spec"], levels), nodes)
        annotations = topology_annotations(recipe, levels, nodes)
        return strategic_merge(patched, {"metadata": {"annotations": annotations}})

    def needs_gang_timeout(self, *, holds_nodes: bool) -> bool:
        return False  # Kueue has a timeout of its own

    def auto_warnings(self, launch: Launch) -> list[str]:
        return [str(problem) for problem in limits_that_kueue_tightens(launch.recipe, launch.levels)]


def topology_annotations(recipe: Recipe, levels: Sequence[Level], nodes: Sequence[Node]) -> dict[str, str]:
    """The topology to ask Kueue for. `nodes` are the eligible ones, or none where the cluster is unknown."""
    labels = ["", *(level.node_label for level in levels), HOSTNAME_LABEL]
    sizes = _derived_sizes(recipe, levels, nodes) or slice_sizes(recipe, levels, kept_within(recipe, levels))
    slices, found = slice_levels(sizes), {}
    if slices and slices[0][1] == recipe.resources.nodes:
        found["required-topology"] = labels[slices.pop(0)[0]]
    elif depths := [depth for depth, _ in slices[:1]] + narrowest_known(levels, nodes):
        found["preferred-topology"] = labels[min(depths)]  # Kueue refuses slices above the pod set's level
    if len(slices) == 1:
        ((depth, size),) = slices
        found |= {"slice-required-topology": labels[depth], "slice-size": str(size)}
    elif slices:
        constraints = [{"topology": labels[depth], "size": size} for depth, size in slices]
        found["slice-required-topology-constraints"] = json.dumps(constraints)
    return {PREFIX + key: value for key, value in found.items()}


def _derived_sizes(recipe: Recipe, levels: Sequence[Level], nodes: Sequence[Node]) -> BlockSizes | None:
    """The slices of keepWithin, and of the heaviest groups in the narrowest level that has room for them."""
    pods = recipe.resources.nodes
    trees = [Tree(levels, slots) for slots in _pools(recipe, nodes) if total(slots) >= pods]
    if not trees or not narrowest_known(levels, nodes):
        return None
    graph, hard = TrafficGraph.of(recipe), kept_within(recipe, levels)
    for axis in graph.axes:
        if graph.totals[axis] < WORTH_WAITING_FOR * graph.totals[graph.axes[0]]:
            break
        if slice_sizes(recipe, levels, [(axis, 1)])[1] == pods:
            continue
        for depth in range(narrowest_depth(levels, nodes), 0, -1):
            sizes = slice_sizes(recipe, levels, [*hard, (axis, depth)])
            is_known = any(levels[depth - 1].node_label in node.labels for node in nodes)
            if is_known and any(Packing(tree, sizes).room(tree.root) >= pods for tree in trees):
                return sizes
    return None


def _pools(recipe: Recipe, nodes: Sequence[Node]) -> list[Slots]:
    """The slots of an empty cluster, for each kind of GPU."""
    resources, pools = recipe.resources, dict[str, Slots]()
    for node in nodes:
        devices = node.allocatable.get(resources.resource_name or "", 0) // ONE
        pools.setdefault(gpu_kind(recipe, node), []).append(
            (node, max(1, devices // resources.devices_per_node))
        )
    return list(pools.values())
