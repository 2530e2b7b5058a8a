"""The architecture must make sense at any layout."""

from kubetron.recipe.base import Json
from kubetron.recipe.defaults import is_set
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.model import LLAMA3_CONTEXT, YARN_CONTEXT, Bert, Mla, Moe, Mtp, Retro, Rope
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, nearest_divisors, nearest_multiples, rule


@rule
def heads_fill_the_hidden_size(recipe: Recipe) -> Problems:
    hidden, heads = recipe.model.hidden_size, recipe.model.attention_heads
    is_rounded = hidden % heads and recipe.model.head_dim == max(1, hidden // heads)
    if is_rounded:
        yield Problem(
            "model.hiddenSize",
            f"{hidden} cannot be shared evenly by {heads} attention heads",
            f"use {nearest_multiples(heads, hidden)}, or set model.headDim",
        )


@rule
def rotary_positions_have_pairs(recipe: Recipe) -> Problems:
    model = recipe.model
    field, width = (
        ("mla.ropeHeadDim", model.mla.rope_head_dim) if model.mla.kv_rank else ("headDim", model.head_dim)
    )
    if model.family == "gpt" and width % 2:
        yield Problem(
            f"model.{field}",
            f"rotary positions turn pairs of values, and a head has {width}",
            f"use {nearest_multiples(2, width)}",
        )


@rule
def query_heads_form_equal_groups(recipe: Recipe) -> Problems:
    heads, kv_heads = recipe.model.attention_heads, recipe.model.kv_heads
    if heads % kv_heads:
        yield Problem(
            "model.kvHeads",
            f"{heads} attention heads cannot be shared evenly by {kv_heads} key-value heads",
            f"use {nearest_divisors(heads, kv_heads)}",
        )


@rule
def options_need_their_feature_enabled(recipe: Recipe) -> Problems:
    model = recipe.model
    parts = [
        ("moe", model.moe != Moe() and not model.moe.experts, "moe.experts"),
        ("mla", model.mla != Mla() and not model.mla.kv_rank, "mla.kvRank"),
        ("mtp", model.mtp != Mtp() and not model.mtp.layers, "mtp.layers"),
        ("bert", model.bert != Bert() and model.family != "bert", "family to bert"),
        ("retro", model.retro != Retro() and model.family != "retro", "family to retro"),
    ]
    for name, is_ignored, switch in parts:
        if is_ignored:
            yield Problem(
                f"model.{name}", "its options would have no effect", f"set model.{switch}, or remove them"
            )


@rule
def latent_attention_has_its_own_heads_and_scaling(recipe: Recipe) -> Problems:
    model = recipe.model
    if model.mla.kv_rank and model.kv_heads != model.attention_heads:
        yield Problem(
            "model.kvHeads",
            f"latent attention gives each of the {model.attention_heads} heads its own keys and values",
            "remove it",
        )
    refused, fitting = ("llama3", "yarn") if model.mla.kv_rank else ("yarn", "llama3")
    if model.rope.scaling.type == refused:
        kind = "latent" if model.mla.kv_rank else "ordinary"
        yield Problem(
            "model.rope.scaling.type", f"{kind} attention has no {refused} scaling", f"use {fitting} or none"
        )


@rule
def bert_is_a_plain_encoder(recipe: Recipe) -> Problems:
    model, length = recipe.model, recipe.training.sequence_length
    if model.family != "bert":
        return
    foreign = {
        "model.moe": model.moe.experts,
        "model.mla": model.mla.kv_rank,
        "model.mtp": model.mtp.layers,
        "model.rope": model.rope != Rope(),
        "model.qkNorm": model.qk_norm,
        "model.norm": model.norm != "layernorm",
        "model.activation": model.activation != "gelu",
        "parallelism.context": recipe.parallelism.context > 1,
    }
    for field, is_used in foreign.items():
        if is_used:
            yield Problem(field, "the bert family does not offer this", "remove it")
    if model.bert.style == "huggingface" and "layernorm" in (recipe.training.recompute.modules or ()):
        message = "layernorm cannot be recomputed: this style's norms come after their blocks"
        yield Problem("training.recompute.modules", message, "remove it")
    if length > model.bert.max_positions:
        yield Problem(
            "training.sequenceLength",
            f"{length} is more than the model's {model.bert.max_positions} learned positions",
            f"use at most {model.bert.max_positions}, or raise model.bert.maxPositions",
        )


def original_context_takes_effect(recipe: Recipe, spec: Json) -> Problems:
    """Says that `llama3` with an `mscale` is the form that 0.1.0 stored, whose original context is fixed.

    Unlike a `@rule`, this needs the spec as it was written.
    """
    field = "model.rope.scaling.originalContext"
    if recipe.model.rope.scaling.type != "llama3" or not is_set(spec, field):
        return
    if (
        written := spec["model"]["rope"]["scaling"]["originalContext"]
    ) != recipe.model.rope.scaling.original_context:
        yield Problem(
            field,
            f"llama3 with an mscale is how Kubetron 0.1.0 stored a run that it trained from {LLAMA3_CONTEXT}",
            f"set it to {LLAMA3_CONTEXT}, or remove mscale to train from {written}",
            is_warning=written == YARN_CONTEXT,  # as in every such folder's recipe.yaml
        )
