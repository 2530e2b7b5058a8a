"""Megatron's local layers, with a norm, an attention and rotary positions that run at every layout."""

from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_decoder_layer_specs
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.multi_token_prediction import get_mtp_layer_spec_for_backend
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.layers import HookedSelfAttention, fix_latent_attention
from kubetron_trainer.kernels.attention import CausalAttention
from kubetron_trainer.kernels.documents import DocumentAttention


class TorchKernels:
    """The kernels that need nothing but torch, on a GPU or the CPU."""

    name = "torch"

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return {
            "transformer_impl": "local",
            "bias_activation_fusion": recipe.model.activation == "swiglu",  # the fused GELU approximates
        }

    def decoder(self, config: TransformerConfig, chunk: int | None) -> TransformerBlockSubmodules:
        block = get_gpt_decoder_block_spec(config, False, config.normalization, vp_stage=chunk)
        return TransformerBlockSubmodules(
            [_with_torch_modules(layer, config) for layer in block.layer_specs], norm
        )

    def document_attention(self) -> type[nn.Module]:
        return DocumentAttention

    def linears(self) -> tuple[type[nn.Module], type[nn.Module]]:
        return ColumnParallelLinear, RowParallelLinear

    def mtp_layer(self, config: TransformerConfig) -> ModuleSpec:
        last = get_gpt_decoder_layer_specs(config, False, config.normalization)[-1]
        spec = get_mtp_layer_spec_for_backend(_with_torch_modules(last, config), LocalSpecProvider())
        spec.submodules.enorm = spec.submodules.hnorm = spec.submodules.layer_norm = norm
        return spec


def norm(config: TransformerConfig, hidden_size: int, eps: float, **_: object) -> nn.Module:
    """Builds torch's norm, for a spec. Megatron's own wrapper of it refuses sequence parallelism."""
    kind = nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm
    module = kind(hidden_size, eps=eps)
    for parameter in module.parameters():
        # Each tensor rank then sees other tokens, and this mark has Megatron sum their gradients.
        parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return module


class RotaryAttention(HookedSelfAttention):
    """Self-attention that rotates the queries and keys in one pass. Megatron's local layers make seven."""

    def rotate(self, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        query, key = _Rotation.apply(query, key, angles)  # type: ignore[no-untyped-call]
        return query, key


def _with_torch_modules(layer: ModuleSpec, config: TransformerConfig) -> ModuleSpec:
    parts, attention = layer.submodules, layer.submodules.self_attention.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = norm
    attention.core_attention = CausalAttention
    if not config.multi_latent_attention:
        parts.self_attention.module = RotaryAttention
    if config.qk_layernorm and config.multi_latent_attention:
        attention.q_layernorm = attention.kv_layernorm = norm
    elif config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = norm
    parts.sharded_state_dict_keys_map = _fused_norm_keys(config, is_moe_layer=parts.mlp.func is MoELayer)
    return fix_latent_attention(layer)


def _fused_norm_keys(config: TransformerConfig, *, is_moe_layer: bool) -> dict[str, str]:
    """Transformer Engine saves these norms as part of the linear layer that follows, and so do we."""
    followers = {} if is_moe_layer else {"pre_mlp_layernorm": "mlp.linear_fc1"}
    if config.multi_latent_attention:
        followers["self_attention.q_layernorm"] = "self_attention.linear_q_up_proj"
        followers["self_attention.kv_layernorm"] = "self_attention.linear_kv_up_proj"
    else:
        followers["input_layernorm"] = "self_attention.linear_qkv"
    return {f"{name}.": f"{linear}.layer_norm_" for name, linear in followers.items()}


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        ctx.angles = angles = angles.chunk(2, dim=-1)[0]  # the two halves are the same
        return _rotate_both(query.detach(), key.detach(), angles.cos(), angles.sin())

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, None]:
        return *_rotate_both(query, key, ctx.angles.cos(), -ctx.angles.sin()), None


@torch.compile
def _rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotate(query, cos, sin), _rotate(key, cos, sin)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    halves = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([half.to(heads.dtype) for half in halves], dim=-1)
