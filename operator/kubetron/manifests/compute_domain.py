"""NVIDIA's ComputeDomain, which gives a run's pods the IMEX channel that NVLink between nodes needs.

On a GB200 or GB300, NCCL fails at its first communicator of several nodes if there is no channel.
"""

from collections.abc import Sequence

from kubetron.manifests import kinds, names
from kubetron.placement.cluster import Node
from kubetron.placement.node_filter import NodeFilter
from kubetron.planning.gpu_labels import product_of
from kubetron.planning.hardware import GPUS, MODELS, node_selector
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import channel_claims, items_at
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe

CLAIM = "imex-channel"
RACK_MODELS = frozenset(model for model, gpu in GPUS.items() if gpu.rates.rack_gpus)
GPUS_A_NODE = 4


def lacks_channel(recipe: Recipe, pod: Json, nodes: Sequence[Node] = ()) -> bool:
    """Whether the pods need a channel on any of those nodes that they may get, and the recipe gives none."""
    resources = recipe.resources
    if resources.nodes == 1 or not resources.on_gpu or channel_claims(pod) or _does_without(pod):
        return False
    if (
        model := resources.device
        if resources.device in GPUS
        else MODELS.get(product_of(node_selector(recipe)))
    ):
        return model in RACK_MODELS
    in_racks = [node for node in nodes if MODELS.get(node.gpu_kind) in RACK_MODELS]
    return bool(in_racks) and any(map(NodeFilter(pod).selects, in_racks))


def claim_channel(pod: Json, launch: Launch) -> None:
    """Changes a pod spec so that its trainer has the channel of the run's ComputeDomain."""
    claim = {"name": CLAIM, "resourceClaimTemplateName": _template_name(launch)}
    pod["resourceClaims"] = [*items_at(pod, "resourceClaims"), claim]
    for trainer in _trainers(pod):
        claims = [*items_at(trainer, "resources", "claims"), {"name": CLAIM}]
        trainer["resources"] = trainer.get("resources", {}) | {"claims": claims}


def compute_domains(pod: Json, launch: Launch) -> list[Json]:
    """The ComputeDomain that `claim_channel` has made the pod ask for, if it has."""
    name = _template_name(launch)
    if all(claim.get("resourceClaimTemplateName") != name for claim in items_at(pod, "resourceClaims")):
        return []
    # With no number of nodes, a pod starts once its own node is ready, and a replacement can join.
    spec = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": name}}}
    return [kinds.COMPUTE_DOMAIN.new(names.companion_metadata(launch), spec=spec)]


def channel_warnings(recipe: Recipe, *, is_served: bool) -> list[str]:
    """What the user should know of a run that lacks a channel, in a cluster with or without that API."""
    if not is_served:
        message = (
            "on several GB200 or GB300 nodes NCCL fails at its first collective without an IMEX channel,"
            f" and the cluster has no ComputeDomain of {kinds.COMPUTE_DOMAIN.api_version} to give one"
        )
        fix = (
            "install NVIDIA's DRA driver; or set NVIDIA_IMEX_CHANNELS in env if the nodes run IMEX"
            " themselves, or NCCL_MNNVL_ENABLE=0 to go without NVLink between nodes"
        )
        return [str(Problem("resources.device", message, fix, is_warning=True))]
    if recipe.resources.devices_per_node < GPUS_A_NODE:
        message = "a GB200 or GB300 node has one IMEX channel, so each pod needs a node of its own"
        fix = f"set it to {GPUS_A_NODE}, with fewer nodes, or the other GPUs may stand idle"
        return [str(Problem("resources.devicesPerNode", message, fix, is_warning=True))]
    return []


def _does_without(pod: Json) -> bool:
    """Whether the trainer's environment turns NVLink between nodes off, or has a channel of the host's."""
    values = {
        each.get("name"): each.get("value") for trainer in _trainers(pod) for each in items_at(trainer, "env")
    }
    return values.get("NCCL_MNNVL_ENABLE") == "0" or "NVIDIA_IMEX_CHANNELS" in values


def _trainers(pod: Json) -> list[Json]:
    return [container for container in items_at(pod, "containers") if container.get("name") == CONTAINER]


def _template_name(launch: Launch) -> str:
    return f"{names.base_name(launch.owner)}-kubetron-imex"
