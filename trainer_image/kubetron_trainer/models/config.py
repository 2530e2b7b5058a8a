"""Turns a recipe, with the values that its `megatron` passes through, into Megatron's TransformerConfig."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from kubetron.parallelism import pipeline
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import Communication, Recompute, Training
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.kernels.interface import Kernels

DTYPES = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
BALANCING_TYPES = {"auxLoss": "aux_loss", "seqAuxLoss": "seq_aux_loss", "none": "none"}


def transformer_config(recipe: Recipe, kernels: Kernels) -> TransformerConfig:
    """Megatron's TransformerConfig for a recipe and a set of kernels."""
    tuning = kernels.settings(recipe) | decode_passthrough(recipe.megatron.transformer)
    with wrap_config_errors("model, parallelism or training"):
        return _config_class(recipe.model)(**recipe_settings(recipe) | tuning)


def recipe_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that the recipe's own fields decide, whatever the kernels."""
    return {
        **_architecture(recipe.model),
        **_precision(recipe.training),
        **_parallelism(recipe),
        **_communication(recipe.communication),
        **_recompute(recipe.training.recompute),
        "calculate_per_token_loss": True,
        "perform_initialization": False,  # Megatron's draws depend on the layout: see initialize.py
    }


def decode_passthrough(values: Json) -> dict[str, Any]:
    """Returns a section of `megatron` in Megatron's types. The rules have checked each name and its kind."""
    return {name: _decode(name, value) for name, value in values.items()}


@contextmanager
def wrap_config_errors(subject: str) -> Iterator[None]:
    """Turns Megatron's refusal of a configuration into a `BadConfiguration` that names the subject."""
    try:
        yield
    except (AssertionError, ValueError) as error:
        raise TrainingError(Cause.BAD_CONFIGURATION, f"Megatron refuses this {subject}: {error}") from error


def _config_class(model: Model) -> type[TransformerConfig]:
    return MLATransformerConfig if model.mla.kv_rank else TransformerConfig  # type: ignore[no-any-return]


def _architecture(model: Model) -> dict[str, Any]:
    return {
        "num_layers": model.layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.ffn_hidden_size,
        "num_attention_heads": model.attention_heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "normalization": {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}[model.norm],
        "layernorm_epsilon": model.norm_epsilon,
        "gated_linear_unit": model.activation == "swiglu",
        "activation_func": {"swiglu": F.silu, "gelu": F.gelu}[model.activation],
        "add_bias_linear": model.has_biases,
        "hidden_dropout": model.hidden_dropout,
        "attention_dropout": model.attention_dropout,
        "init_method_std": model.init_std,
        "qk_layernorm": model.qk_norm,
        "mtp_num_layers": model.mtp.layers or None,
        "mtp_loss_scaling_factor": model.mtp.loss_scale,
        **(_moe(model) if model.moe.experts else {}),
        **(_latent_attention(model) if model.mla.kv_rank else {}),
    }


def _moe(model: Model) -> dict[str, Any]:
    moe = model.moe
    is_moe_layer = [int(layer >= moe.dense_layers) for layer in range(model.layers)]
    return {
        "num_moe_experts": moe.experts,
        "moe_layer_freq": is_moe_layer if moe.dense_layers else 1,
        "moe_ffn_hidden_size": moe.ffn_hidden_size,
        "moe_shared_expert_intermediate_size": moe.shared_ffn_hidden_size or None,
        "moe_router_topk": moe.top_k,
        "moe_router_score_function": moe.score,
        "moe_router_pre_softmax": moe.pre_softmax,
        "moe_router_num_groups": moe.groups if moe.groups > 1 else None,
        "moe_router_group_topk": moe.group_top_k if moe.groups > 1 else None,
        "moe_router_topk_scaling_factor": None if moe.top_k_scale == 1 else moe.top_k_scale,
        "moe_router_dtype": "fp32" if moe.router_in_fp32 else None,
        "moe_router_enable_expert_bias": moe.expert_bias,
        "moe_router_bias_update_rate": moe.bias_update_rate,
        "moe_router_load_balancing_type": BALANCING_TYPES[moe.balancing],
        "moe_aux_loss_coeff": moe.aux_loss_scale,
        "moe_z_loss_coeff": moe.z_loss_scale or None,
        "moe_expert_capacity_factor": moe.capacity_factor or None,
        "moe_pad_expert_input_to_capacity": moe.pad_to_capacity,
        "moe_token_dispatcher_type": moe.dispatcher,
        "moe_grouped_gemm": moe.grouped_gemm,
        "moe_permute_fusion": moe.permute_fusion,
        "moe_shared_expert_overlap": moe.shared_expert_overlap,
    }


def _latent_attention(model: Model) -> dict[str, Any]:
    mla, scaling = model.mla, model.rope.scaling
    is_yarn = scaling.type == "yarn"
    return {
        "q_lora_rank": mla.q_rank or None,
        "kv_lora_rank": mla.kv_rank,
        "qk_head_dim": model.head_dim,
        "qk_pos_emb_head_dim": mla.rope_head_dim,
        "v_head_dim": mla.value_head_dim,
        "rope_type": "yarn" if is_yarn else "rope",
        "rotary_base": model.rope.base,
        "rotary_scaling_factor": scaling.factor if is_yarn else 1,
        "original_max_position_embeddings": scaling.original_context,
        # Equal, as in DeepSeek's models: the whole of a head is sharpened, and not its rotary part alone.
        "mscale": scaling.mscale,
        "mscale_all_dim": scaling.mscale,
    }


def _precision(training: Training) -> dict[str, Any]:
    dtype = DTYPES[training.precision]
    fp8 = {"fp8": training.fp8.format, "fp8_recipe": training.fp8.scaling}
    return {
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        **(fp8 if training.precision == "fp8" else {}),
    }


def _communication(communication: Communication) -> dict[str, Any]:
    return {
        "tp_comm_overlap": communication.tensor_overlap,
        "overlap_moe_expert_parallel_comm": bool(communication.expert_overlap),
        "defer_embedding_wgrad_compute": communication.defer_embedding_grad,
        "wgrad_deferral_limit": communication.defer_limit,
    }


def _parallelism(recipe: Recipe) -> dict[str, Any]:
    sizes = recipe.parallelism
    interleaved = sizes.virtual_pipeline > 1
    return {
        "tensor_model_parallel_size": sizes.tensor,
        "sequence_parallel": sizes.sequence,
        "context_parallel_size": sizes.context,
        "expert_model_parallel_size": sizes.expert,
        "expert_tensor_parallel_size": sizes.expert_tensor,
        "pipeline_model_parallel_size": sizes.pipeline,
        "virtual_pipeline_model_parallel_size": sizes.virtual_pipeline if interleaved else None,
        "pipeline_model_parallel_layout": "|".join(pipeline.stages(recipe)) if sizes.pipeline > 1 else None,
        "deallocate_pipeline_outputs": True,
        # Between two interleaved ranks, batched sends swap activations with gradients, and nothing fails.
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": interleaved,
    }


def _recompute(recompute: Recompute) -> dict[str, Any]:
    match recompute.granularity:
        case "none":
            return {}
        case "selective":
            return {"recompute_granularity": "selective", "recompute_modules": recompute.modules}
        case "full":
            return {
                "recompute_granularity": "full",
                "recompute_method": recompute.method,
                "recompute_num_layers": recompute.layers,
            }


def _decode(name: str, value: Any) -> Any:
    if name.endswith("_dtype"):
        return getattr(torch, value)
    if name == "attention_backend":
        return AttnBackend[value]
    return tuple(value) if name == "window_size" else value
