"""Small seeded runs for `parallelism.auto`, and the fastest layout of each by trying them all."""

from itertools import product

from kubetron.planning.gpu_labels import PRODUCT_LABEL
from kubetron.planning.hardware import MEMORY_LABEL
from kubetron.planning.memory.estimate import memory_by_rank
from kubetron.planning.memory.overhead import COMMUNICATOR_BYTES, CUDA_BYTES, FRAGMENTATION, room_in
from kubetron.planning.parameters import total_parameters
from kubetron.planning.search.evaluate import LayoutResolver, needed_bytes
from kubetron.planning.search.layout import Layout
from kubetron.planning.search.space import SearchSpace
from kubetron.planning.time import estimate_step
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.rules.base import divisors


def h100(mib):
    return [{PRODUCT_LABEL: "NVIDIA-H100-80GB-HBM3", MEMORY_LABEL: str(mib)}]


def small_case(random):
    """A spec, and the memory of a GPU on which its faster layouts often do not fit."""
    hidden, nodes, per_node = (
        random.choice([1024, 2048, 4096]),
        random.choice([1, 2, 3]),
        random.choice([2, 4]),
    )
    model = {"layers": random.randint(4, 11), "hiddenSize": hidden, "ffnHiddenSize": 4 * hidden}
    model |= {"attentionHeads": 8, "kvHeads": 4, "vocabSize": random.choice([8000, 64_000])}
    if random.random() < 0.3:
        model["moe"] = {"experts": 4, "ffnHiddenSize": hidden, "groupedGemm": True}
    batch = nodes * per_node * random.choice([1, 2, 4])
    spec = {
        "resources": {"nodes": nodes, "devicesPerNode": per_node},
        "model": model,
        "parallelism": {"auto": True},
        "training": {"steps": 10, "globalBatchSize": batch, "sequenceLength": random.choice([2048, 8192])},
        "communication": {"overlapGradReduce": random.random() < 0.5},
    }
    state = 18 * total_parameters(resolve(spec, find_basis(spec, {}), folder="small")) / (nodes * per_node)
    outside_torch = CUDA_BYTES + 5 * COMMUNICATOR_BYTES
    return spec, int((state * random.uniform(1.3, 5) * FRAGMENTATION + outside_torch) / 2**20)


def least_seconds(spec, mib):
    """Over every size that divides, with no bound and no shortcut. None if nothing fits."""
    basis = find_basis(spec, {})
    given, resolver = resolve(spec, basis, folder="small"), LayoutResolver(spec, basis)
    layouts = filter(resolver.passes, _every_layout(given))
    for recipe in sorted(map(resolver.recipe, layouts), key=lambda recipe: estimate_step(recipe).seconds):
        if all(needed_bytes(recipe, memory) <= room_in(mib * 2**20) for memory in memory_by_rank(recipe)):
            return estimate_step(recipe).seconds
    return None


def _every_layout(recipe):
    world, batch, model = recipe.resources.devices, recipe.training.global_batch_size, recipe.model
    space = SearchSpace(recipe, frozenset())
    levels = [level for remaining in space.recompute_levels for level in remaining]
    for tensor, context, pipeline in product(divisors(world), repeat=3):
        data, spare = divmod(world, tensor * context * pipeline)
        if spare or batch % data:
            continue
        for expert, expert_tensor, size, chunks in product(
            divisors(model.moe.experts or 1),
            divisors(tensor) if model.moe.experts else [tensor],
            divisors(batch // data),
            range(1, (model.layers + 2) // pipeline + 1) if pipeline > 1 else [1],
        ):
            outline = Layout(tensor, tensor > 1, pipeline, 1, "auto", context, expert, expert_tensor, size)
            variants = product(levels, [chunks], space.splits(outline, chunks))
            yield from {
                repr(each): each for each in (space.completed(outline, *v) for v in variants)
            }.values()
