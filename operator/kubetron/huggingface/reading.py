"""From a config.json, as transformers 4 or 5 writes it, to a recipe's `model`."""

import json
from dataclasses import dataclass

from kubetron.huggingface.limits import rope_of, unsupported
from kubetron.recipe.base import Json
from kubetron.recipe.problems import RecipeError, either
from kubetron.recipe.schema.model import Model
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
        fields = _sizes(config) | (_bert(config) if kind == "bert" else _decoder(config))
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


def _bert(config: Json) -> Json:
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
        "rope": _rope(rope_of(config), is_latent=kind.startswith("deepseek")),
    }
    if kind.startswith("deepseek"):
        return fields | _deepseek(config)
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


def _rope(rope: Json, *, is_latent: bool) -> Json:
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


def _deepseek(config: Json) -> Json:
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
