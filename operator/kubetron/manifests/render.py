"""Everything that a launch needs in the cluster."""

from collections.abc import Mapping, Sequence

from kubetron.manifests import kinds, names
from kubetron.manifests.backends.registry import WORKLOAD_TYPES, workload
from kubetron.manifests.placers import kueue
from kubetron.manifests.placers.base import Route, Scheduling
from kubetron.placement.cluster import Node
from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE, Launch, Owner
from kubetron.report import LEADER_PORT


def scheduling_for(
    launch: Launch, labels: Mapping[str, str], nodes: Sequence[Node] = (), left_out: Sequence[str] = ()
) -> Scheduling:
    """`labels` are the recipe's, and `nodes` those that its pods could take, where that is known."""
    route = Route.of(launch, labels)
    annotations = kueue.annotations(launch.recipe, launch.levels, nodes) if route.placer == "kueue" else {}
    return Scheduling(route, annotations, left_out)


def render(
    launch: Launch, scheduling: Scheduling | None = None, polled_from: str | None = names.OPERATOR
) -> list[Json]:
    """In the order in which to create them. `polled_from` is the operator's namespace; None for no policy."""
    claims = [] if launch.recipe.storage.claim_name else [claim(launch)]
    policies = [network_policy(launch.owner, polled_from)] if polled_from else []
    return [
        config_map(launch),
        *claims,
        service(launch),
        *policies,
        workload(launch, scheduling or scheduling_for(launch, {})),
    ]


def config_map(launch: Launch, stored_before: Launch | None = None) -> Json:
    name = names.config_map_name(launch.owner, launch.hash)
    metadata = names.owned_metadata(launch.owner, name, names.launch_labels(launch))
    return kinds.CONFIG_MAP.new(metadata, immutable=True, data={LAUNCH_FILE: launch.serialize(stored_before)})


def claim(launch: Launch) -> Json:
    """It has no owner, so checkpoints outlive the recipe, and a new recipe of that name finds them."""
    owner, storage = launch.owner, launch.recipe.storage
    labels = names.MANAGED_BY | {names.RECIPE_LABEL: names.base_name(owner)}
    spec: Json = {
        "accessModes": [storage.access_mode],
        "resources": {"requests": {"storage": storage.size}},
    }
    if storage.storage_class_name is not None:
        spec["storageClassName"] = storage.storage_class_name
    return kinds.CLAIM.new(
        {"name": names.claim_name(launch), "namespace": owner.namespace, "labels": labels}, spec=spec
    )


def service(launch: Launch) -> Json:
    """The name of pod 0, where the other launchers join."""
    labels = names.recipe_labels(launch.owner)
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": labels | {WORKLOAD_TYPES[launch.backend].index_label: "0"},
        "ports": [{"name": "launcher", "port": LEADER_PORT}],
    }
    return kinds.SERVICE.new(
        names.owned_metadata(launch.owner, names.service_name(launch.owner), labels), spec=spec
    )


def network_policy(owner: Owner, operator_namespace: str) -> Json:
    """Neither NCCL nor the launchers authenticate their peers. What the pods may dial is left open."""
    labels = names.recipe_labels(owner)
    run = {"matchLabels": labels}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": names.OPERATOR_LABELS},
    }
    ingress = [
        {"from": [{"podSelector": run}]},
        {"from": [operator], "ports": [{"protocol": "TCP", "port": LEADER_PORT}]},
    ]
    spec = {"podSelector": run, "policyTypes": ["Ingress"], "ingress": ingress}
    return kinds.NETWORK_POLICY.new(names.owned_metadata(owner, names.policy_name(owner), labels), spec=spec)
