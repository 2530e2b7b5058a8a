"""Reads, writes and compares a model's config.json.

From a config.json, as transformers 4 or 5 writes it, to a recipe's `model`.

From a recipe's `model` to a config.json, in the keys that transformers 4 and 5 both read.

Whether two models compute the same from the same weights.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from kubetron.huggingface.architectures.limits import LLAMA3_ROPE, YARN_ROPE, rope_of, unsupported
from kubetron.recipe.base import Json, differences
from kubetron.recipe.problems import RecipeError, either
from kubetron.recipe.schema.model import Model, Mtp, Rope
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.validation import validate

# What transformers assumes of a key that is absent, for each `model_type` that can be read.
_DECODER = {"rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": False}
DEFAULTS: dict[str, Json] = {
    "llama": _DECODER,
    "mistral": _DECODER | {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": _DECODER | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1_000_000},
    "qwen3": _DECODER | {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": _DECODER | {"num_key_value_heads": 4, "norm_topk_prob": False},
    "deepseek_v2": _DECODER | {"routed_scaling_factor": 1.0},
    "deepseek_v3": _DECODER | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
    "bert": {"layer_norm_eps": 1e-12, "max_position_embeddings": 512, "tie_word_embeddings": True},
}

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "bert": "BertForMaskedLM",
}
LATENT_NORM_EPSILON = 1e-6  # in transformers, whatever the config says

ROUTING = (
    *("experts", "topK", "ffnHiddenSize", "sharedFfnHiddenSize", "denseLayers"),
    *("score", "preSoftmax", "groups", "groupTopK", "topKScale", "expertBias"),
)


class ConfigError(Exception):
    """Its message follows the file's name."""


@dataclass(frozen=True)
class Architecture:
    model: Model
    unsupported: list[str]
    """The settings by which transformers would compute something other than `model` does."""


def parse(text: bytes) -> Json:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"is not JSON ({error})") from None
    if not isinstance(config, dict):
        raise ConfigError("is not a JSON object")
    return config


def read_architecture(config: Json) -> Architecture:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in DEFAULTS:
        raise ConfigError(f"has model_type {kind!r}, and Kubetron reads {either(DEFAULTS)}")
    config = DEFAULTS[kind] | config
    try:
        fields = _sizes(config) | (_read_bert(config) if kind == "bert" else _decoder(config))
        return Architecture(validate(Model, fields), list(unsupported(config)))
    except KeyError as error:
        raise ConfigError(f"has no {error.args[0]}") from None
    except RecipeError as error:
        problem = error.problems[0]
        raise ConfigError(f"has a bad value for model.{problem.field} ({problem.message})") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ConfigError(f"has a value of the wrong type ({error})") from None


def _sizes(config: Json) -> Json:
    return {
        "layers": config["num_hidden_layers"],
        "hiddenSize": config["hidden_size"],
        "ffnHiddenSize": config["intermediate_size"],
        "attentionHeads": config["num_attention_heads"],
        "vocabSize": config["vocab_size"],
        "tiedEmbeddings": config["tie_word_embeddings"],
    }


def _read_bert(config: Json) -> Json:
    return {
        "family": "bert",
        "norm": "layernorm",
        "activation": "gelu",
        "normEpsilon": config["layer_norm_eps"],
        "hiddenDropout": config.get("hidden_dropout_prob", 0.1),
        "attentionDropout": config.get("attention_probs_dropout_prob", 0.1),
        "bert": {"style": "huggingface", "maxPositions": config["max_position_embeddings"]},
    }


def _decoder(config: Json) -> Json:
    kind, heads = config["model_type"], config["num_attention_heads"]
    fields = {
        "normEpsilon": config["rms_norm_eps"],
        "attentionDropout": config.get("attention_dropout") or 0.0,
        "rope": _read_rope(rope_of(config), is_latent=kind.startswith("deepseek")),
    }
    if kind.startswith("deepseek"):
        return fields | _read_deepseek(config)
    fields |= {
        "kvHeads": config.get("num_key_value_heads") or heads,
        **({"headDim": config["head_dim"]} if config.get("head_dim") else {}),
        "qkNorm": kind.startswith("qwen3"),
    }
    if kind in ("mixtral", "qwen3_moe"):
        fields["moe"] = {
            "experts": config.get("num_experts") or config["num_local_experts"],
            "topK": config["num_experts_per_tok"],
            "auxLossScale": config.get("router_aux_loss_coef", 0.001),
        }
    if kind == "qwen3_moe":
        fields["moe"] |= {
            "ffnHiddenSize": config["moe_intermediate_size"],
            "preSoftmax": not config["norm_topk_prob"],
            "denseLayers": len(config.get("mlp_only_layers") or []),
        }
    return fields


def _read_rope(rope: Json, *, is_latent: bool) -> Json:
    scaling = {}
    if rope["rope_type"] == "llama3" and not is_latent:
        scaling = {"type": "llama3", "factor": rope["factor"]}
    elif rope["rope_type"] == "yarn" and is_latent:
        scaling = {
            "type": "yarn",
            "factor": rope["factor"],
            "originalContext": rope["original_max_position_embeddings"],
            "mscale": rope.get("mscale") or 0,
        }
    return {"base": int(rope["rope_theta"]), "scaling": scaling}


def _read_deepseek(config: Json) -> Json:
    fields: Json = {
        "headDim": config["qk_nope_head_dim"],
        "qkNorm": True,
        "mla": {
            "kvRank": config["kv_lora_rank"],
            "qRank": config["q_lora_rank"] or 0,
            "ropeHeadDim": config["qk_rope_head_dim"],
            "valueHeadDim": config["v_head_dim"],
        },
    }
    if config["first_k_dense_replace"] >= config["num_hidden_layers"]:
        return fields
    fields["moe"] = {
        "experts": config["n_routed_experts"],
        "topK": config["num_experts_per_tok"],
        "ffnHiddenSize": config["moe_intermediate_size"],
        "sharedFfnHiddenSize": config["moe_intermediate_size"] * (config["n_shared_experts"] or 0),
        "denseLayers": config["first_k_dense_replace"],
        "topKScale": config["routed_scaling_factor"],
        "routerInFp32": True,
        "balancing": "seqAuxLoss",
        "auxLossScale": config.get("aux_loss_alpha", 0.0001),
    }
    if config["model_type"] == "deepseek_v2":
        fields["moe"]["preSoftmax"] = True
        return fields
    groups = {"groups": config["n_group"] or 1, "groupTopK": config["topk_group"] or 1}
    fields["moe"] |= {"score": "sigmoid", "expertBias": True} | groups
    return fields | {
        "mtp": {"layers": config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 0))}
    }


def model_type(model: Model) -> str:
    """The nearest one. `obstacles` says whether it is near enough."""
    if model.family == "bert":
        return "bert"
    if model.mla.kv_rank:
        return "deepseek_v2" if model.moe.experts and model.moe.score == "softmax" else "deepseek_v3"
    if model.moe.experts:
        return "qwen3_moe" if model.qk_norm else "mixtral"
    return "qwen3" if model.qk_norm else "llama"


def exported(model: Model) -> Model:
    """Only DeepSeek-V3 has a place for the prediction layers, which the main output does not depend on."""
    has_place = model_type(model) == "deepseek_v3" and model.moe.experts
    return model if has_place else model.model_copy(update={"mtp": Mtp()})


def obstacles(recipe: Recipe) -> Iterator[str]:
    """What an export would get wrong, found by reading its config back."""
    model = exported(recipe.model)
    read_back = read_architecture(write_config(model, recipe.training.sequence_length))
    yield from read_back.unsupported
    for path, there, here in mismatches(read_back.model, model):
        yield f"model.{path}: {here} (it has {there})"
    for name in recipe.megatron.architecture():
        yield f"megatron.transformer.{name}"


def write_config(model: Model, context: int) -> Json:
    """`context` is the longest sequence that the model is known to have been trained on."""
    kind = model_type(model)
    config = {
        "architectures": [CLASSES[kind]],
        "model_type": kind,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.ffn_hidden_size,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.attention_heads,
        "initializer_range": min(model.init_std, 1.0),
        "tie_word_embeddings": model.tied_embeddings,
    }
    if kind == "bert":
        return config | _write_bert(model)
    config |= {
        "num_key_value_heads": model.kv_heads,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "attention_bias": False,
        "attention_dropout": model.attention_dropout,
        "max_position_embeddings": context,
        **_write_rope(model.rope, context),
    }
    return config | (
        _write_deepseek(model) if model.mla.kv_rank else {"head_dim": model.head_dim} | _experts(model)
    )


def _write_bert(model: Model) -> Json:
    return {
        "hidden_act": "gelu",
        "layer_norm_eps": model.norm_epsilon,
        "max_position_embeddings": model.bert.max_positions,
        "type_vocab_size": 2,
        "hidden_dropout_prob": model.hidden_dropout,
        "attention_probs_dropout_prob": model.attention_dropout,
    }


def _write_rope(rope: Rope, context: int) -> Json:
    """Spelled as Meta's and DeepSeek's own configs have it."""
    scaling, config = rope.scaling, {"rope_theta": float(rope.base)}
    if scaling.type == "none":
        return config
    details: Json = {"rope_type": "llama3", **LLAMA3_ROPE}
    if scaling.type == "yarn":
        details = {
            "type": "yarn",
            "original_max_position_embeddings": scaling.original_context,
            "mscale": scaling.mscale,
            "mscale_all_dim": scaling.mscale,
            **YARN_ROPE,
        }
    first = details["original_max_position_embeddings"]
    # Llama 3.2's factor is 32 and its context 16 times the first, so a longer one that is known stands.
    if scaling.type == "yarn" or context <= first:
        context = max(context, int(first * scaling.factor))
    return config | {"rope_scaling": details | {"factor": scaling.factor}, "max_position_embeddings": context}


def _experts(model: Model) -> Json:
    moe = model.moe
    if not moe.experts:
        return {}
    width = moe.ffn_hidden_size or model.ffn_hidden_size
    config = {"num_experts_per_tok": moe.top_k, "router_aux_loss_coef": moe.aux_loss_scale}
    if not model.qk_norm:
        return config | {"num_local_experts": moe.experts, "intermediate_size": width, "sliding_window": None}
    return config | {
        "num_experts": moe.experts,
        "moe_intermediate_size": width,
        "norm_topk_prob": not moe.pre_softmax,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(range(moe.dense_layers)),
    }


def _write_deepseek(model: Model) -> Json:
    moe, mla, is_v3 = model.moe, model.mla, model_type(model) == "deepseek_v3"
    width = moe.ffn_hidden_size or model.ffn_hidden_size
    return {
        "q_lora_rank": mla.q_rank or None,
        "kv_lora_rank": mla.kv_rank,
        "qk_nope_head_dim": model.head_dim,
        "qk_rope_head_dim": mla.rope_head_dim,
        "v_head_dim": mla.value_head_dim or model.head_dim,
        "first_k_dense_replace": moe.dense_layers if moe.experts else model.layers,
        "moe_layer_freq": 1,
        "n_routed_experts": moe.experts or moe.top_k,
        "num_experts_per_tok": moe.top_k,
        "moe_intermediate_size": width,
        "n_shared_experts": moe.shared_ffn_hidden_size // width,
        "n_group": moe.groups,
        "topk_group": moe.group_top_k,
        "routed_scaling_factor": moe.top_k_scale,
        "scoring_func": "sigmoid" if is_v3 else "softmax",
        "topk_method": "noaux_tc" if is_v3 else "greedy",
        "norm_topk_prob": is_v3,
        **({"num_nextn_predict_layers": model.mtp.layers} if is_v3 else {}),
    }


def mismatches(theirs: Model, ours: Model) -> Iterator[tuple[str, str, str]]:
    """The path and both values of each. We may leave out prediction layers that they have."""
    for path, there, here in differences(_function(theirs), _function(ours)):
        is_implied = "unset" in (there, here)  # by the switch that turns that part off, which is named
        if not is_implied and not (path == "mtp.layers" and here < there):
            yield path, _shown(there), _shown(here)


def _function(model: Model) -> Json:
    """Without what only concerns training or speed, or has no effect in this model."""
    fields = model.model_dump(
        mode="json", by_alias=True, exclude={"hidden_dropout", "attention_dropout", "init_std"}
    )
    scaling, mla = model.rope.scaling, model.mla
    kept = {"none": ["type"], "llama3": ["type", "factor"]}.get(scaling.type, fields["rope"]["scaling"])
    fields["rope"]["scaling"] = {name: fields["rope"]["scaling"][name] for name in kept}
    fields["mla"]["valueHeadDim"] = mla.value_head_dim or model.head_dim
    if not mla.kv_rank:
        fields["mla"] = {"kvRank": 0}
    if model.moe.experts and not model.moe.dense_layers:
        del fields["ffnHiddenSize"]
    return fields | {"moe": _routing(model, fields["moe"]), "mtp": {"layers": model.mtp.layers}}


def _routing(model: Model, fields: Json) -> Json:
    moe = model.moe
    if not moe.experts:
        return {"experts": 0}
    routing = {name: fields[name] for name in ROUTING}
    routing["ffnHiddenSize"] = moe.ffn_hidden_size or model.ffn_hidden_size
    if moe.score == "sigmoid":
        del routing["preSoftmax"]
    if moe.group_top_k >= moe.groups:  # every group is picked
        routing |= {"groups": 1, "groupTopK": 1}
    return routing


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
