"""The CPU and the host memory that one pod needs, which it requests."""

from math import ceil
from typing import NamedTuple

from kubetron.parallelism.grid import Grid, padded_vocab_size
from kubetron.planning.memory.estimate import peak_bytes
from kubetron.planning.parameters import rank_trained_parameters, total_parameters
from kubetron.planning.storage import GIB, checkpoint_bytes
from kubetron.planning.time.flops import model_flops
from kubetron.recipe.layers import linear_layers
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.problems import Problem
from kubetron.recipe.quantities import ONE, quantity_text, thousandths
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems
from kubetron.stages import StageName

MIB = 2**20
ROUNDED_TO = 16 * MIB

# On the CPU, workers are forked from a server that has done the imports, and share its pages.
CPU_POD_BYTES = 448 * MIB
CPU_WORKER_BYTES = 56 * MIB  # with the standby that waits to replace it
CPU_ALLOCATOR_FACTOR = 1.4  # malloc keeps some of what torch has freed
# On a GPU, each worker and each standby imports for itself. CUDA and NCCL add to that, partly in /dev/shm.
GPU_POD_BYTES = 256 * MIB
GPU_WORKER_BYTES = 5 * GIB // 2
LOADER_BYTES_A_TOKEN = 128  # four tensors of 8 bytes, of this batch and the next, before and after stacking

# A worker with so little to do is a trial, and many of those should fit a laptop.
FLOPS_A_STEP_FOR_A_CORE = 5e11
LEAST_MILLICORES = 20

# A preparing pod leaves the kubelet a core of a node with four. A run without GPUs is a trial.
PREPARE_WORKERS, TRIAL_PREPARE_WORKERS = 3, 1
PREPARE_WORKER_BYTES = GIB  # a tokenizer of 256,000 tokens, and a record at the limit of its length
STAGE_POD_BYTES = GIB  # the imports, from an image that has torch for GPUs
TRIAL_STAGE_MILLICORES = 100
MEMORY_HEADROOM = 1.5  # a limit kills, so one that Kubetron chooses leaves room for the estimate's error
COPY_BYTES = 512 * MIB  # the parts of checkpoint.copyTo that are on their way, out and back
EXPORT_COPIES = 3  # of the tensor at hand, in fp32: as it is stored, Adam's copy, and as it is written


class HostNeeds(NamedTuple):
    """What the trainer's container needs of its node, apart from devices."""

    millicores: int
    bytes: int

    def as_amounts(self) -> dict[str, int]:
        """In thousandths, by the resource's name."""
        return {"cpu": self.millicores, "memory": self.bytes * ONE}

    def as_quantities(self) -> dict[str, str]:
        return {name: quantity_text(amount) for name, amount in self.as_amounts().items()}


def host_needs(recipe: Recipe) -> HostNeeds:
    """The needs of the fullest pod, for a recipe that has passed the rules."""
    resources = recipe.resources
    most = (
        2 * ONE if resources.on_gpu else ONE
    )  # one core launches kernels, and one serves NCCL and the saves
    busy = ceil(ONE * model_flops(recipe) / resources.devices / FLOPS_A_STEP_FOR_A_CORE)
    size = sum(host_memory(recipe).values())
    unit = GIB if size > 4 * GIB else ROUNDED_TO
    return HostNeeds(
        millicores=resources.devices_per_node * min(most, max(LEAST_MILLICORES, busy)),
        bytes=ceil(size / unit) * unit,
    )


def prepare_workers(recipe: Recipe) -> int:
    """The processes that tokenize in one preparing pod."""
    return PREPARE_WORKERS if recipe.resources.on_gpu else TRIAL_PREPARE_WORKERS


def stage_needs(stage: StageName, recipe: Recipe) -> HostNeeds:
    """What each pod of a stage requests."""
    is_trial = not recipe.resources.on_gpu
    if stage is StageName.EXPORT:
        file = min(recipe.export.shard_size_mib * MIB, 4 * total_parameters(recipe))
        widest = max(shape.weights for block in linear_layers(recipe.model) for shape in block)
        tensor = 4 * max(widest, padded_vocab_size(recipe) * recipe.model.hidden_size)
        cores, size = 1, 2 * max(file, tensor) + EXPORT_COPIES * tensor
    elif stage is StageName.UPLOAD:
        cores, size = 1, 0
    else:
        cores = prepare_workers(recipe)
        size = 0 if is_trial else cores * PREPARE_WORKER_BYTES
    size += _copy_bytes(recipe)
    millicores = TRIAL_STAGE_MILLICORES if is_trial else cores * ONE
    size += CPU_POD_BYTES if is_trial else STAGE_POD_BYTES
    return HostNeeds(millicores, ceil(size / ROUNDED_TO) * ROUNDED_TO)


def least_limits(recipe: Recipe) -> HostNeeds:
    """The lowest limits that do the trainer no harm. However little it requests, a worker uses a core."""
    needs = host_needs(recipe)
    return needs._replace(millicores=max(needs.millicores, recipe.resources.devices_per_node * ONE))


def host_memory(recipe: Recipe) -> dict[str, float]:
    """The bytes of the fullest pod, by their use."""
    workers, training, on_gpu = recipe.resources.devices_per_node, recipe.training, recipe.resources.on_gpu
    shared, each = (GPU_POD_BYTES, GPU_WORKER_BYTES) if on_gpu else (CPU_POD_BYTES, CPU_WORKER_BYTES)
    tokens = training.global_batch_size * training.sequence_length / Grid.of(recipe).data
    return {
        "processes": shared + workers * each,
        "model": 0 if on_gpu else workers * peak_bytes(recipe) * CPU_ALLOCATOR_FACTOR,
        "batches": workers * tokens * LOADER_BYTES_A_TOKEN,
        "save": _staged_bytes(recipe),
        "export": _export_bytes(recipe),
        **({"copy": _copy_bytes(recipe)} if recipe.checkpoint.copy_to else {}),
    }


def host_requests(recipe: Recipe) -> dict[str, str]:
    """What Kubetron requests for the trainer: its needs, less any resource that the podTemplate names.

    Kubernetes takes a lone limit as the request too, so no request is ever above its limit.
    """
    named = {
        name
        for owner in _resource_owners(recipe)
        for bound in ("requests", "limits")
        for name in map_at(owner, "resources", bound)
    }
    return {name: value for name, value in host_needs(recipe).as_quantities().items() if name not in named}


def limits_hold_the_workers(recipe: Recipe) -> Problems:
    """A warning for each of the podTemplate's limits that is below what the trainer needs."""
    for owner in _resource_owners(recipe):
        for name, why in shortfalls(recipe, map_at(owner, "resources", "limits")).items():
            field = f"podTemplate.spec{'.containers' if 'name' in owner else ''}.resources.limits.{name}"
            yield Problem(field, why, "raise the limit, or remove it", is_warning=True)


def shortfalls(recipe: Recipe, limits: dict[str, object]) -> dict[str, str]:
    """For each of the limits that is below the trainer's needs, what would come of it."""
    effects = {"cpu": "so its steps would be throttled", "memory": "so it may be killed"}
    return {
        name: f"a {name} limit of {limit} is below the {needed} that the trainer needs, {effects[name]}"
        for name, needed in least_limits(recipe).as_quantities().items()
        if isinstance(limit := limits.get(name), str | int | float)
        and thousandths(str(limit)) < thousandths(needed)
    }


def _resource_owners(recipe: Recipe) -> list[dict[str, object]]:
    """The podTemplate's pod, and its trainer's container, since either can have `resources`."""
    pod = map_at(recipe.pod_template, "spec")
    return [pod, *(each for each in items_at(pod, "containers") if each.get("name") == CONTAINER)]


def _staged_bytes(recipe: Recipe) -> float:
    """A pod's share of the copy that a save is written from. Replicas share the work, and stages differ."""
    stages = [rank_trained_parameters(recipe, rank) for rank in range(recipe.parallelism.pipeline)]
    fullest = max(stages) * len(stages) / max(1, sum(stages))
    return checkpoint_bytes(recipe) * min(1, fullest / recipe.resources.nodes)


def _copy_bytes(recipe: Recipe) -> int:
    return min(COPY_BYTES, 2 * checkpoint_bytes(recipe)) if recipe.checkpoint.copy_to else 0


def _export_bytes(recipe: Recipe) -> float:
    """Each worker holds one file and its serialized copy, and one of them the embedding in fp32."""
    if recipe.export.format == "none":
        return 0
    files = recipe.resources.devices_per_node * recipe.export.shard_size_mib * MIB
    embedding = padded_vocab_size(recipe) * recipe.model.hidden_size
    return 2 * min(files, 4 * total_parameters(recipe)) + 4 * embedding
