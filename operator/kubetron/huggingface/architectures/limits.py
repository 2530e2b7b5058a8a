"""The settings of a config.json that Kubetron's models cannot follow."""

import json
from collections.abc import Iterator
from typing import Any

from kubetron.recipe.base import Json

# Keys that may be absent, or else must have one of these values.
type Allowed = dict[str, tuple[Any, ...]]

_OFF = (False, None)
_DECODER: Allowed = {"hidden_act": ("silu", "swish"), "attention_bias": _OFF, "mlp_bias": _OFF}
_DEEPSEEK: Allowed = _DECODER | {"moe_layer_freq": (1,), "rope_interleave": (True,)}
ALLOWED: dict[str, Allowed] = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": (None,)},
    "mixtral": _DECODER | {"sliding_window": (None,)},
    "qwen3": _DECODER | {"use_sliding_window": _OFF},
    "qwen3_moe": _DECODER | {"use_sliding_window": _OFF, "decoder_sparse_step": (1,)},
    "deepseek_v2": _DEEPSEEK
    | {"topk_method": ("greedy",), "scoring_func": ("softmax",), "norm_topk_prob": _OFF},
    "deepseek_v3": _DEEPSEEK
    | {"topk_method": ("noaux_tc",), "scoring_func": ("sigmoid",), "norm_topk_prob": (True,)},
    "bert": {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "type_vocab_size": (2,),
        "is_decoder": _OFF,
        "add_cross_attention": _OFF,
    },
}
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN_ROPE = {"beta_fast": 32.0, "beta_slow": 1.0}


def rope_of(config: Json) -> Json:
    """As transformers 5 keeps it. Version 4 had `rope_theta` and `rope_scaling`, with its `type`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    return outer | {"rope_type": rope.get("type", "default")} | dict(rope)


def unsupported(config: Json) -> Iterator[str]:
    kind = config["model_type"]
    yield from _outside(config, ALLOWED[kind])
    if (quantization := config.get("quantization_config")) and not (
        quantization.get("quant_method") == "fp8" and quantization.get("weight_block_size")
    ):
        yield f"quantization_config: {quantization.get('quant_method')} (only block-scaled fp8 is read)"
    if kind != "bert":
        yield from _rope(rope_of(config), is_latent=kind.startswith("deepseek"))
    if kind == "qwen3_moe" and (dense := config.get("mlp_only_layers")) and max(dense) >= len(dense):
        yield f"mlp_only_layers: {dense} (dense layers must come first)"
    if kind == "deepseek_v3" and config["first_k_dense_replace"] < config["num_hidden_layers"]:
        yield from _routing(config["num_experts_per_tok"], config["n_group"] or 1, config["topk_group"] or 1)


def _outside(settings: Json, allowed: Allowed, prefix: str = "") -> Iterator[str]:
    for key, values in allowed.items():
        if key in settings and settings[key] not in values:
            yield f"{prefix}{key}: {json.dumps(settings[key])} (only {json.dumps(values[0])})"


def _rope(rope: Json, *, is_latent: bool) -> Iterator[str]:
    scaling, fixed = ("yarn", YARN_ROPE) if is_latent else ("llama3", LLAMA3_ROPE)
    allowed: Allowed = {"partial_rotary_factor": (1.0, None), "rope_theta": (int(rope["rope_theta"]),)}
    if rope["rope_type"] == scaling:
        allowed |= {key: (value,) for key, value in fixed.items()}
        allowed |= {"attention_factor": (None,), "truncate": (True,)}
        if is_latent and not 0 != (rope.get("mscale") or 0) == rope.get("mscale_all_dim"):
            yield "rope's mscale and mscale_all_dim (they must be equal, and above 0)"
    elif rope["rope_type"] != "default":
        yield f"rope scaling of type {rope['rope_type']} (only {scaling} in this family)"
    yield from _outside(rope, allowed, "rope's ")


def _routing(top_k: int, groups: int, group_top_k: int) -> Iterator[str]:
    if top_k == 1:
        yield "num_experts_per_tok: 1 (Megatron does not normalize a lone score)"
    if group_top_k < groups and top_k // group_top_k != 2:
        yield (
            f"topk_group: {group_top_k} with num_experts_per_tok: {top_k} "
            f"(transformers ranks a group by its 2 best experts, and Megatron by {top_k // group_top_k})"
        )
