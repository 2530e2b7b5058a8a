"""The objects that a launch needs in the cluster."""

from collections.abc import Sequence
from dataclasses import replace

from kubetron.manifests import kinds, names
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.claim_pod import UNUSED_LABEL, recipe_annotation
from kubetron.manifests.compute_domain import claim_channel, compute_domains, lacks_channel
from kubetron.manifests.limit_ranges import fit_limit_ranges
from kubetron.manifests.placers.base import Placer, PlacerContext
from kubetron.manifests.placers.registry import placer_for
from kubetron.manifests.pod import pod_template
from kubetron.manifests.stages import first_job, stages_of
from kubetron.placement.cluster import Node
from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE, Launch, Owner
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import strategic_merge
from kubetron.report import LEADER_PORT
from kubetron.stages import EXPORT_VARIABLE, StageName

ANY_ADDRESS = "*"  # in place of the operator's namespace, if its pods are on their nodes' network


def render(
    launch: Launch, context: PlacerContext | None = None, polled_from: str | None = names.OPERATOR
) -> list[Json]:
    """Every object of a launch, in the order in which to create them.

    `polled_from` is the operator's namespace, which the NetworkPolicy lets in; None for no policy.
    """
    context = context or PlacerContext()
    placer = placer_for(launch, context.recipe_labels, context.default_placer)
    claims = [] if launch.recipe.storage.claim_name else [new_claim(launch)]
    owner, ranks = launch.owner, names.recipe_labels(launch.owner)
    policies = [_network_policy(owner, polled_from, names.policy_name(owner), ranks)] if polled_from else []
    lasting = [config_map(launch), *claims, _service(launch), *policies]
    return [*lasting, *companions(launch, placer, context), workload(launch, placer, context)]


def render_with_stages(launch: Launch, context: PlacerContext) -> list[Json]:
    """The objects of a new run from its start to its end, each stage's first Job among them."""
    stages = stages_of(launch.recipe, context.stages)
    training = render(launch, replace(context, leaves_export=StageName.EXPORT in stages))
    if not stages:
        return training
    jobs = {stage: [first_job(launch, stage, context.stages)] for stage in stages}
    shared = for_stages(launch, names.OPERATOR)
    rest = [body for body in training if body not in shared]
    return [*shared, *jobs.get(StageName.PREPARE, []), *rest, *jobs.get(StageName.EXPORT, [])]


def for_stages(launch: Launch, polled_from: str | None, stored_before: Launch | None = None) -> list[Json]:
    """The objects that a stage's Job needs."""
    owner = launch.owner
    selector, name = {names.STAGE_OF_LABEL: owner.uid}, f"{names.base_name(owner)}-stages"
    claims = [] if launch.recipe.storage.claim_name else [new_claim(launch)]
    policies = [_network_policy(owner, polled_from, name, selector)] if polled_from else []
    return [config_map(launch, stored_before), *claims, *policies]


def companions(launch: Launch, placer: Placer, context: PlacerContext) -> list[Json]:
    """The objects of add-ons' kinds that the workload needs, which are made before it and go after it."""
    backend = BACKENDS[launch.backend]
    template = _placed_pod(launch, placer, context)
    domains = compute_domains(template["spec"], launch)
    return [*domains, *placer.companions(template, launch, context), *backend.companions(template, launch)]


def workload(launch: Launch, placer: Placer, context: PlacerContext) -> Json:
    """The object that keeps the pods alive: the backend's kind, with the placer's changes."""
    backend = BACKENDS[launch.backend]
    spec = backend.spec(_placed_pod(launch, placer, context), launch.recipe.resources.nodes)
    if placer.starts_suspended:
        spec = backend.suspend(spec)
    labels = names.launch_labels(launch) | placer.workload_labels(launch, context.recipe_labels)
    metadata = names.owned_metadata(launch.owner, names.base_name(launch.owner), labels)
    if annotations := placer.copied_annotations(context.recipe_annotations):
        metadata["annotations"] = metadata.get("annotations", {}) | annotations
    return backend.kind.new(metadata, spec=spec)


def pod_spec(launch: Launch, nodes: Sequence[Node] = ()) -> Json:
    """The spec of a pod before any placer has changed it, which is what must find room among `nodes`."""
    spec: Json = pod_template(launch, BACKENDS[launch.backend].index_label)["spec"]
    if lacks_channel(launch.recipe, spec, nodes):
        claim_channel(spec, launch)
    return spec


def lone_pod(launch: Launch, *, has_user_ranges: bool) -> Json:
    """One of the pods as an object of its own, for a dry run."""
    template = pod_template(launch, BACKENDS[launch.backend].index_label, has_user_ranges=has_user_ranges)
    place = {"name": f"rehearsal-{launch.hash}", "namespace": launch.owner.namespace}
    return kinds.POD.new(template["metadata"] | place, spec=template["spec"] | {"restartPolicy": "Never"})


def config_map(launch: Launch, stored_before: Launch | None = None) -> Json:
    """The frozen launch, which the pods mount."""
    name = names.config_map_name(launch.owner, launch.hash)
    metadata = names.owned_metadata(launch.owner, name, names.launch_labels(launch))
    return kinds.CONFIG_MAP.new(metadata, immutable=True, data={LAUNCH_FILE: launch.serialize(stored_before)})


def _placed_pod(launch: Launch, placer: Placer, context: PlacerContext) -> Json:
    index_label = BACKENDS[launch.backend].index_label
    template = pod_template(launch, index_label, has_user_ranges=context.has_user_ranges)
    template["spec"] = fit_limit_ranges(template["spec"], launch.recipe, context.limit_ranges)
    if context.leaves_export:
        trainer = {"name": CONTAINER, "env": [{"name": EXPORT_VARIABLE, "value": "1"}]}
        template = strategic_merge(template, {"spec": {"containers": [trainer]}})
    nodes = context.reserved_nodes or context.nodes
    if context.serves_compute_domains and lacks_channel(launch.recipe, template["spec"], nodes):
        claim_channel(template["spec"], launch)
    return placer.patch_pod(template, launch, context)


def new_claim(launch: Launch) -> Json:
    """The run's claim. It has no owner, so checkpoints outlive the recipe, for a new one of that name."""
    owner, storage = launch.owner, launch.recipe.storage
    labels = names.MANAGED_BY | {names.RECIPE_LABEL: names.base_name(owner), UNUSED_LABEL: "true"}
    spec: Json = {
        "accessModes": [storage.access_mode],
        "resources": {"requests": {"storage": storage.size}},
    }
    if storage.storage_class_name is not None:
        spec["storageClassName"] = storage.storage_class_name
    metadata = {"name": names.claim_name(launch), "namespace": owner.namespace, "labels": labels}
    return kinds.PVC.new(metadata | {"annotations": recipe_annotation(launch.recipe)}, spec=spec)


def _service(launch: Launch) -> Json:
    """The DNS name of pod 0, where the other launchers join."""
    labels = names.recipe_labels(launch.owner)
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": labels | {BACKENDS[launch.backend].index_label: "0"},
        "ports": [{"name": "launcher", "port": LEADER_PORT}],
    }
    return kinds.SERVICE.new(
        names.owned_metadata(launch.owner, names.service_name(launch.owner), labels), spec=spec
    )


def _network_policy(owner: Owner, operator_namespace: str, name: str, selector: dict[str, str]) -> Json:
    """Lets only one another and the operator reach the selected pods, and leaves open what they may dial.

    Neither NCCL nor the launchers authenticate their peers.
    """
    labels = names.recipe_labels(owner)
    run = {"matchLabels": selector}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": names.OPERATOR_LABELS},
    }
    polling: Json = {} if operator_namespace == ANY_ADDRESS else {"from": [operator]}
    ingress = [
        {"from": [{"podSelector": run}]},
        polling | {"ports": [{"protocol": "TCP", "port": LEADER_PORT}]},
    ]
    spec = {"podSelector": run, "policyTypes": ["Ingress"], "ingress": ingress}
    return kinds.NETWORK_POLICY.new(names.owned_metadata(owner, name, labels), spec=spec)
