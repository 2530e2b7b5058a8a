"""Megatron's multi-head latent attention, mended in two places for both sets of kernels."""

from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor


class LatentAttention(MLASelfAttention):  # type: ignore[misc]
    def _resolve_qk_norm_config(self, submodules: MLASelfAttentionSubmodules) -> dict[str, Any]:
        """Builds what the spec says. Megatron would add a norm to queries that are not compressed."""
        return dict(vars(submodules))

    def _qkv_down_projection(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Splits the result by token, as Transformer Engine's is.

        All heads share the rotary part of the key, so its gradient is a sum over the tensor ranks. Megatron
        forgets that sum when the result is split by column.
        """
        queries, latent = super()._qkv_down_projection(hidden_states)
        if latent.size(-1) < self.config.kv_lora_rank + self.config.qk_pos_emb_head_dim:
            latent = tensor_parallel.gather_from_tensor_model_parallel_region(latent, self.tp_group)
            latent = tensor_parallel.scatter_to_sequence_parallel_region(latent, self.tp_group)
        return queries, latent


def mend_latent_attention(layer: ModuleSpec) -> ModuleSpec:
    attention = layer.submodules.self_attention
    if attention.module is MLASelfAttention:
        attention.module = LatentAttention
    return layer
