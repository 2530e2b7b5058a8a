"""The parallel sizes must divide the devices, the model and the batch."""

from math import gcd, lcm

from kubetron.parallelism.grid import Grid
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, divisors, nearest, nearest_multiples, rule


@rule
def replicas_fill_the_devices(recipe: Recipe) -> Problems:
    grid, nodes, per_node = Grid.of(recipe), recipe.resources.nodes, recipe.resources.devices_per_node
    devices = f"{nodes} x {per_node} = {grid.world} devices"
    unit = lcm(grid.model_parallel_size, grid.expert_model_parallel_size)
    node_counts = nearest_multiples(unit // gcd(unit, per_node), nodes)
    if grid.world % grid.model_parallel_size:
        yield Problem(
            "resources.nodes",
            f"{devices} is not a multiple of tensor x pipeline x context"
            f" = {grid.tensor} x {grid.pipeline} x {grid.context} = {grid.model_parallel_size}",
            f"use {node_counts} nodes, or change spec.parallelism",
        )
    experts = recipe.model.moe.experts
    is_implied = grid.model_parallel_size % grid.expert_model_parallel_size == 0
    if grid.world % grid.expert_model_parallel_size and not is_implied:
        fitting = [n for n in divisors(experts) if grid.world % (n * grid.expert_tensor * grid.pipeline) == 0]
        other_size = f"set expert to {nearest(fitting, grid.expert)}, or " if fitting else ""
        yield Problem(
            "parallelism.expert" if grid.expert > 1 else "parallelism.expertTensor",
            f"{devices} is not a multiple of expertTensor x expert x pipeline"
            f" = {grid.expert_tensor} x {grid.expert} x {grid.pipeline} = {grid.expert_model_parallel_size}",
            f"{other_size}use {node_counts} nodes",
        )


@rule
def batch_divides_into_microbatches(recipe: Recipe) -> Problems:
    grid, batch, micro = Grid.of(recipe), recipe.training.global_batch_size, recipe.training.micro_batch_size
    if grid.world % grid.model_parallel_size:
        return
    one_pass = micro * grid.data
    is_interleaved = grid.virtual_pipeline > 1 and grid.pipeline > 1
    fix = f"use {nearest_multiples(one_pass * (grid.pipeline if is_interleaved else 1), batch)}"
    if batch % one_pass:
        yield Problem(
            "training.globalBatchSize",
            f"{batch} is not a multiple of microBatchSize x data-parallel size"
            f" = {micro} x {grid.data} = {one_pass}",
            fix,
        )
    elif is_interleaved and batch // one_pass % grid.pipeline:
        yield Problem(
            "training.globalBatchSize",
            f"it gives {batch} / ({micro} x {grid.data}) = {batch // one_pass} microbatches, and"
            f" interleaving needs a multiple of the {grid.pipeline} pipeline ranks",
            f"{fix}, or set parallelism.virtualPipeline to 1",
        )


@rule
def tensor_ranks_share_each_layer_evenly(recipe: Recipe) -> Problems:
    model, size = recipe.model, recipe.parallelism.tensor
    if uneven := _unevenly_shared(model, size):
        workable = (other for other in divisors(model.attention_heads) if not _unevenly_shared(model, other))
        fix = f"use {nearest(workable, size)}"
        for part in uneven:
            yield Problem("parallelism.tensor", f"{part} cannot be shared evenly by {size} ranks", fix)


def _unevenly_shared(model: Model, size: int) -> list[str]:
    parts = []
    projection = (model.attention_heads + 2 * model.kv_heads) * model.head_dim
    if model.attention_heads % size:
        parts.append(f"{model.attention_heads} attention heads")
    # With fewer key-value heads than ranks, several ranks serve each.
    if model.kv_heads % size and size % model.kv_heads and model.kv_heads != model.attention_heads:
        parts.append(f"{model.kv_heads} key-value heads")
    if projection % size and not (parts or model.mla.kv_rank):
        parts.append(f"the {projection} rows of the query, key and value projection")
    has_dense_layers = not model.moe.experts or model.moe.dense_layers > 0
    widths = {
        "an ffnHiddenSize": model.ffn_hidden_size if has_dense_layers else 0,
        "a moe.sharedFfnHiddenSize": model.moe.shared_ffn_hidden_size,
        "an mla.qRank": model.mla.q_rank,
        "an mla.kvRank + ropeHeadDim": model.mla.kv_rank and model.mla.kv_rank + model.mla.rope_head_dim,
        "the prediction layers' hiddenSize": model.hidden_size if model.mtp.layers else 0,
    }
    return parts + [f"{name} of {width}" for name, width in widths.items() if width % size]


@rule
def sequence_parallelism_has_tensor_ranks(recipe: Recipe) -> Problems:
    if recipe.parallelism.sequence and recipe.parallelism.tensor == 1:
        yield Problem(
            "parallelism.sequence",
            "it splits tokens over the tensor-parallel ranks, and there is 1",
            "set it to false, or raise parallelism.tensor",
        )


@rule
def latent_attention_suits_the_layout(recipe: Recipe) -> Problems:
    model, sizes, scaling = recipe.model, recipe.parallelism, recipe.model.rope.scaling
    if not model.mla.kv_rank:
        return
    if sizes.tensor > 1 and not sizes.sequence and not model.moe.experts:  # experts have a rule of their own
        message = (
            f"without it, latent attention's gradients are wrong on {sizes.tensor} tensor-parallel ranks"
        )
        yield Problem("parallelism.sequence", message, "set it to true")
    # Megatron prepares the positions of that context as it builds the layer, and splits them like a sequence.
    if scaling.type == "yarn" and sizes.context > 1 and scaling.original_context % (2 * sizes.context):
        fitting = [1, *(size // 2 for size in divisors(scaling.original_context) if size % 2 == 0)]
        yield Problem(
            "parallelism.context",
            f"YaRN's original context of {scaling.original_context} is not a multiple of"
            f" 2 x context = 2 x {sizes.context} = {2 * sizes.context}",
            f"use {nearest(sorted(set(fitting)), sizes.context)}",
        )


@rule
def sequence_divides_over_its_ranks(recipe: Recipe) -> Problems:
    sizes, length = recipe.parallelism, recipe.training.sequence_length
    needs = {}
    if sizes.context > 1:
        needs[f"2 x context = 2 x {sizes.context}"] = 2 * sizes.context
    if sizes.sequence:
        needs[f"context x tensor = {sizes.context} x {sizes.tensor}"] = sizes.context * sizes.tensor
    for arithmetic, unit in needs.items():
        if length % unit:
            yield Problem(
                "training.sequenceLength",
                f"{length} is not a multiple of {arithmetic} = {unit}",
                f"use {nearest_multiples(lcm(*needs.values()), length)}",
            )
