"""What a recipe's options need: Transformer Engine, one length for every micro-batch, or other options.

The rules ask about Transformer Engine when the kernels are known beforehand, and the trainer asks when they
depend on the image. Each option comes as its field and its value in words.
"""

from collections.abc import Iterator

from kubetron.recipe import megatron
from kubetron.recipe.merge import merge
from kubetron.recipe.schema.spec import Recipe

_RECOMPUTED_ONLY_BY_TE = ("layernorm", "moe_act", "mla_up_proj")


def essential_options(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Options that need Transformer Engine, and that change the results or were asked for by name."""
    if recipe.training.precision == "fp8":
        yield "training.precision", "fp8"
    if recipe.optimizer.precision_aware:
        yield "optimizer.precisionAware", "a precision-aware optimizer"
    for section, name, value in recipe.megatron.entries():
        if value is not False and "transformerEngine" in megatron.policy_for(section).open.get(name, ()):
            yield f"megatron.{section}.{name}", name


def droppable_options(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Options that need Transformer Engine, and that change only speed or memory."""
    moe, communication = recipe.model.moe, recipe.communication
    options = [
        ("model.moe.groupedGemm", "grouped GEMM", moe.grouped_gemm),
        ("model.moe.permuteFusion", "a fused permutation", moe.permute_fusion),
        ("model.moe.dispatcher", "the flex dispatcher", moe.dispatcher == "flex"),
        ("communication.tensorOverlap", "tensor overlap", communication.tensor_overlap),
        ("communication.deferEmbeddingGrad", "deferred gradients", communication.defer_embedding_grad),
    ]
    yield from ((field, words) for field, words, is_on in options if is_on)
    for module in recipe.training.recompute.modules or ():
        if module in _RECOMPUTED_ONLY_BY_TE:
            yield "training.recompute.modules", f"recomputation of {module}"


def without_droppable_options(recipe: Recipe) -> Recipe:
    """The recipe as the torch kernels run it."""
    moe, modules = recipe.model.moe, recipe.training.recompute.modules
    dispatcher = "alltoall" if moe.dispatcher == "flex" else moe.dispatcher
    kept = [module for module in modules or () if module not in _RECOMPUTED_ONLY_BY_TE]
    plain = {
        "model": {"moe": {"groupedGemm": False, "permuteFusion": False, "dispatcher": dispatcher}},
        "communication": {"tensorOverlap": False, "deferEmbeddingGrad": False},
        "training": {"recompute": {"modules": kept} if kept else {"granularity": "none"}} if modules else {},
    }
    return Recipe.model_validate(merge(recipe.to_json(), plain))


def expert_overlap_obstacles(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """What keeps `communication.expertOverlap` from running, each with the change that would allow it."""
    sizes, training, moe = recipe.parallelism, recipe.training, recipe.model.moe
    obstacles = [
        (sizes.expert == 1, "no token leaves its rank", "raise parallelism.expert"),
        (
            sizes.pipeline > 1 and sizes.virtual_pipeline == 1,
            "a pipeline must be interleaved for it",
            "raise parallelism.virtualPipeline",
        ),
        (moe.dispatcher == "allgather", "the allgather dispatcher has none", "use alltoall or flex"),
        (moe.shared_expert_overlap, "shared experts overlap that traffic", "turn off sharedExpertOverlap"),
        (
            training.recompute.repeats_experts,
            "it cannot recompute whole layers or moe",
            "recompute other modules",
        ),
        (training.precision == "fp32", "it needs 16-bit weights", "use bf16"),
        (recipe.model.mtp.layers > 1, "it takes one MTP layer at most", "lower model.mtp.layers"),
        (sizes.fsdp, "it has not been checked with FSDP", "turn off parallelism.fsdp"),
        (recipe.peft.is_on, "it has not been checked with LoRA", "train every weight"),
        (recipe.data.is_sft, "its routers would count the examples' padding", "use pretraining data"),
        (
            recipe.data.document_mask and recipe.model.mtp.layers > 0,
            "its MTP layer would cross documents",
            "turn off data.documentMask",
        ),
        (
            recipe.communication.defer_embedding_grad,
            "it has not been checked with deferred gradients",
            "turn off deferEmbeddingGrad",
        ),
        (
            recipe.megatron.transformer.get("first_last_layers_bf16"),
            "under FP8 it frees inputs that a bf16 layer still needs",
            "remove first_last_layers_bf16",
        ),
    ]
    yield from ((obstacle, fix) for applies, obstacle, fix in obstacles if applies)


def option_for_one_length(recipe: Recipe) -> str | None:
    """The field of an option whose buffers or collectives need every micro-batch to have the same shape."""
    moe, sizes, communication = recipe.model.moe, recipe.parallelism, recipe.communication
    are_experts_split = moe.experts > 0 and sizes.expert * sizes.expert_tensor > 1
    options = {
        "communication.tensorOverlap": communication.tensor_overlap,
        "communication.deferEmbeddingGrad": communication.defer_embedding_grad,
        "model.moe.dispatcher": are_experts_split and moe.dispatcher != "alltoall",
        # An expert is then split over several replicas, and gloo gathers only equal shares.
        "parallelism.expertTensor": are_experts_split
        and sizes.tensor * sizes.context % sizes.expert_tensor > 0,
    }
    return next((field for field, is_on in options.items() if is_on), None)
