"""The NCCL communicators of a rank, each of which keeps buffers on its GPU.

Megatron makes some twenty process groups, but torch gives a group a communicator only when it is first used,
and a group of one rank needs no buffers. Two groups of the same ranks share nothing.
"""

from kubetron.parallelism.grid import Grid
from kubetron.parallelism.pipeline import stages_of_rank
from kubetron.recipe.schema.spec import Recipe


def communicators(recipe: Recipe, pipeline_rank: int) -> dict[str, int]:
    """The ranks in each communicator that training uses on that pipeline rank, by what it serves."""
    grid = Grid.of(recipe)
    held = "".join(stages_of_rank(recipe, pipeline_rank))
    sizes = _of_dense_layers(recipe, grid) | _of_the_pipeline(recipe, grid, held)
    if recipe.model.moe.experts:
        sizes |= _of_experts(recipe, grid, held)
    if not recipe.has_torch_kernels:
        sizes |= _of_transformer_engine(recipe, grid)
    return {name: size for name, size in sizes.items() if size > 1}


def _of_dense_layers(recipe: Recipe, grid: Grid) -> dict[str, int]:
    return {
        "world": grid.world,
        "tensor": grid.tensor,
        "context": grid.context,
        "gradients": grid.data * grid.context,
        "gradient norm": grid.world if recipe.optimizer.distributed else grid.tensor * grid.pipeline,
        "masked tokens": grid.data if recipe.model.traits.is_masked_lm else 1,
    }


def _of_the_pipeline(recipe: Recipe, grid: Grid, held: str) -> dict[str, int]:
    sizes = {"pipeline": grid.pipeline}
    if grid.virtual_pipeline > 1:  # a send that is in no batch gets a communicator of its two ranks
        sizes |= {"next stage": 2, "previous stage": 2}
    is_shared = recipe.model.tied_embeddings or recipe.model.mtp.layers
    if is_shared and grid.pipeline > 1 and ("E" in held or "L" in held):
        sizes["embedding"] = 2
    return sizes


def _of_experts(recipe: Recipe, grid: Grid, held: str) -> dict[str, int]:
    moe, sizes = recipe.model.moe, {}
    # LoRA trains no expert, and experts that are split as dense layers are use those layers' groups.
    has_own_groups = not recipe.peft.is_on and (grid.expert > 1 or grid.expert_tensor != grid.tensor)
    if has_own_groups and not recipe.optimizer.distributed:
        sizes["experts' gradient norm"] = grid.expert_model_parallel_size
    if "t" not in held and "m" not in held:
        return sizes
    if not (moe.dispatcher == "alltoall" and moe.pad_to_capacity):  # which needs no counts of tokens
        sizes["expert and expert tensor"] = grid.expert * grid.expert_tensor
    if moe.dispatcher == "alltoall":
        sizes |= {"expert": grid.expert, "expert tensor": grid.expert_tensor}
    if has_own_groups:
        sizes["experts' gradients"] = grid.expert_data
    if moe.balancing != "none" and moe.aux_loss_scale:
        sizes["balancing loss"] = grid.tensor * grid.context
    if moe.expert_bias and not recipe.peft.is_on:
        sizes["stage"] = grid.world // grid.pipeline
    return sizes


def _of_transformer_engine(recipe: Recipe, grid: Grid) -> dict[str, int]:
    training = recipe.training
    sizes: dict[str, int] = {}
    if grid.context > 2:  # its ring of keys and values batches the sends of two ranks only
        sizes |= {"next context": 2, "previous context": 2}
    if training.precision == "fp8" and training.fp8.scaling == "delayed":
        sizes["stage"] = grid.world // grid.pipeline
    if recipe.communication.tensor_overlap:
        sizes |= {"Userbuffers' world": grid.world, "Userbuffers' tensor": grid.tensor}
    return sizes
