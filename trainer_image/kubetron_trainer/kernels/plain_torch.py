"""Megatron's local layers, with a norm and an attention that run at every parallel layout."""

from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from kubetron.recipe.spec import Recipe
from kubetron_trainer.kernels.attention import CausalAttention


class TorchKernels:
    name = "torch"

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return {"transformer_impl": "local"}

    def decoder(self, config: TransformerConfig, chunk: int | None) -> TransformerBlockSubmodules:
        block = get_gpt_decoder_block_spec(
            config, use_transformer_engine=False, normalization=config.normalization, vp_stage=chunk
        )
        block.layer_norm = norm
        for layer in block.layer_specs:
            layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
            layer.submodules.self_attention.submodules.core_attention = CausalAttention
        return block


def norm(config: TransformerConfig, hidden_size: int, eps: float, **_: object) -> nn.Module:
    """Megatron's own torch norm refuses sequence parallelism."""
    kind = nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm
    module = kind(hidden_size, eps=eps)
    for parameter in module.parameters():
        # Each tensor rank then sees other tokens, and this mark has Megatron sum their gradients.
        parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return module
