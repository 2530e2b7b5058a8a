"""RETRO's chunks and layers must fit together, and it runs with tensor and data parallelism alone."""

from math import lcm

from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, divisors, nearest, nearest_multiples, rule

# Megatron's block of layers acts on these, and RETRO runs its layers itself.
PASSED_TO_THE_BLOCK = ("cpu_offloading", "distribute_saved_activations")


@rule
def sequence_is_whole_chunks(recipe: Recipe) -> Problems:
    length, chunk = recipe.training.sequence_length, recipe.model.retro.chunk_size
    if recipe.model.family == "retro" and length % chunk:
        unit = lcm(chunk, recipe.parallelism.tensor if recipe.parallelism.sequence else 1)
        yield Problem(
            "training.sequenceLength",
            f"{length} is not a multiple of model.retro.chunkSize, {chunk}",
            f"use {nearest_multiples(unit, length)}",
        )


@rule
def cross_attention_is_in_layers_that_exist(recipe: Recipe) -> Problems:
    model, retro = recipe.model, recipe.model.retro
    if model.family != "retro":
        return
    for side, indices, layers in (
        ("encoder", retro.encoder_cross_attention, retro.encoder_layers),
        ("decoder", retro.decoder_cross_attention, model.layers),
    ):
        field = f"model.retro.{side}CrossAttention"
        if (last := max(indices, default=0)) >= layers:
            message = f"the {side} has no layer {last}: its {layers} are counted from 0"
            yield Problem(field, message, f"use at most {layers - 1}")
        elif indices != sorted(set(indices)):
            yield Problem(field, "it must name each layer once, in order", f"use {sorted(set(indices))}")


@rule
def retro_rotates_pairs(recipe: Recipe) -> Problems:
    model, most = recipe.model, recipe.model.retro.rotary_dim
    field, width = ("retro.rotaryDim", most) if most <= model.head_dim else ("headDim", model.head_dim)
    if model.family == "retro" and width % 2:
        message = f"rotary positions turn pairs of values, and would be given {width}"
        yield Problem(f"model.{field}", message, f"use {nearest_multiples(2, width)}")


@rule
def neighbors_divide_over_their_ranks(recipe: Recipe) -> Problems:
    sizes, length = recipe.parallelism, recipe.model.retro.neighbor_length
    if recipe.model.family == "retro" and sizes.sequence and length % sizes.tensor:
        yield Problem(
            "parallelism.sequence",
            f"a neighbor's {length} tokens cannot be shared evenly by {sizes.tensor} tensor-parallel ranks",
            f"set it to false, or parallelism.tensor to {nearest(divisors(length), sizes.tensor)}",
        )


@rule
def retro_supports_the_options(recipe: Recipe) -> Problems:
    model, sizes, training = recipe.model, recipe.parallelism, recipe.training
    if model.family != "retro":
        return
    other_ranks = "use 1, and parallelism.tensor or more replicas"
    is_grouped = training.recompute.method == "uniform" and (training.recompute.layers or 1) > 1
    lacking = [
        ("parallelism.pipeline", sizes.pipeline > 1, "pipeline parallelism", other_ranks),
        ("parallelism.context", sizes.context > 1, "context parallelism", other_ranks),
        ("parallelism.fsdp", sizes.fsdp, "FSDP", "turn it off; optimizer.distributed shares Adam's state"),
        ("communication.tensorOverlap", recipe.communication.tensor_overlap, "tensor overlap", "turn it off"),
        ("model.moe", model.moe.experts, "experts", "remove it"),
        ("model.mla", model.mla.kv_rank, "latent attention", "remove it"),
        ("model.mtp", model.mtp.layers, "multi-token prediction", "remove it"),
        ("model.qkNorm", model.qk_norm, "norms of queries and keys", "remove it"),
        ("model.rope.scaling", model.rope.scaling.type == "llama3", "scaled positions", "remove it"),
        ("training.precision", training.precision == "fp8", "FP8", "use bf16"),
        ("training.recompute.layers", is_grouped, "recomputation in groups", "use 1"),
        (
            "initFrom.huggingface",
            recipe.init_from.huggingface,
            "weights in Hugging Face's format",
            "use initFrom.checkpoint, with strict: false for a run of the gpt family",
        ),
        ("export.format", recipe.export.format != "none", "model in transformers to export to", "use none"),
        *(
            (f"megatron.transformer.{name}", recipe.megatron.transformer.get(name), name, "remove it")
            for name in PASSED_TO_THE_BLOCK
        ),
    ]
    for field, is_asked, subject, fix in lacking:
        if is_asked:
            yield Problem(field, f"the retro family has no {subject}", fix)
