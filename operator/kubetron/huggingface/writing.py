"""From a recipe's `model` to a config.json, in the keys that transformers 4 and 5 both read."""

from collections.abc import Iterator

from kubetron.huggingface.comparison import mismatches
from kubetron.huggingface.limits import LLAMA3_ROPE, YARN_ROPE
from kubetron.huggingface.reading import read_architecture
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model, Mtp, Rope
from kubetron.recipe.schema.spec import Recipe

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
        return config | _bert(model)
    config |= {
        "num_key_value_heads": model.kv_heads,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_epsilon,
        "attention_bias": False,
        "attention_dropout": model.attention_dropout,
        "max_position_embeddings": context,
        **_rope(model.rope, context),
    }
    return config | (
        _deepseek(model) if model.mla.kv_rank else {"head_dim": model.head_dim} | _experts(model)
    )


def _bert(model: Model) -> Json:
    return {
        "hidden_act": "gelu",
        "layer_norm_eps": model.norm_epsilon,
        "max_position_embeddings": model.bert.max_positions,
        "type_vocab_size": 2,
        "hidden_dropout_prob": model.hidden_dropout,
        "attention_probs_dropout_prob": model.attention_dropout,
    }


def _rope(rope: Rope, context: int) -> Json:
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


def _deepseek(model: Model) -> Json:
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
