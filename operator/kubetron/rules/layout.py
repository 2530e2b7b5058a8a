"""The parallel sizes must divide the devices, the model and the batch."""

from math import gcd, lcm

from kubetron.parallelism.grid import Grid
from kubetron.recipe.model import Model
from kubetron.recipe.problems import Problem
from kubetron.recipe.spec import Recipe
from kubetron.rules.nearest import divisors, nearest, nearest_multiples
from kubetron.rules.rule import Problems, rule


@rule
def replicas_fill_the_devices(recipe: Recipe) -> Problems:
    grid, nodes, per_node = Grid.of(recipe), recipe.resources.nodes, recipe.resources.devices_per_node
    if grid.world % grid.replica:
        yield Problem(
            "resources.nodes",
            f"{nodes} x {per_node} = {grid.world} devices is not a multiple of tensor x pipeline x context"
            f" = {grid.tensor} x {grid.pipeline} x {grid.context} = {grid.replica}",
            f"use {nearest_multiples(grid.replica // gcd(grid.replica, per_node), nodes)} nodes,"
            " or change spec.parallelism",
        )


@rule
def batch_divides_into_microbatches(recipe: Recipe) -> Problems:
    grid, batch, micro = Grid.of(recipe), recipe.training.global_batch_size, recipe.training.micro_batch_size
    if grid.world % grid.replica:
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
    if model.kv_heads % size and size % model.kv_heads:
        parts.append(f"{model.kv_heads} key-value heads")
    if projection % size and not parts:
        parts.append(f"the {projection} rows of the query, key and value projection")
    if model.ffn_hidden_size % size:
        parts.append(f"an ffnHiddenSize of {model.ffn_hidden_size}")
    return parts


@rule
def sequence_parallelism_has_tensor_ranks(recipe: Recipe) -> Problems:
    if recipe.parallelism.sequence and recipe.parallelism.tensor == 1:
        yield Problem(
            "parallelism.sequence",
            "it splits tokens over the tensor-parallel ranks, and there is 1",
            "set it to false, or raise parallelism.tensor",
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
