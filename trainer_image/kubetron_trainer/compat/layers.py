"""Megatron's layers, with their faults fixed, and with public hooks in place of their private methods."""

from collections.abc import Iterable
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor


class HookedSelfAttention(SelfAttention):  # type: ignore[misc]
    """Self-attention whose subclass applies plain rotary positions. Megatron still applies any other kind."""

    def rotate(self, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates whole heads, whose two halves form the pairs. `angles` is [sequence, 1, 1, head width]."""
        raise NotImplementedError

    def _adjust_key_value_for_inference(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # Megatron calls this in training too, just before it rotates by the angles that this hands back.
        query, key, value, angles, *rest = super()._adjust_key_value_for_inference(*args, **kwargs)
        is_plain = not self.config.rotary_interleaved and self._yarn_concentration_factor == 1
        if angles and is_plain and angles[0].shape == (len(query), 1, 1, query.size(-1)):
            query, key = self.rotate(query, key, angles[0])
            angles = None
        # As a view, the values would keep the queries and keys from before their rotation in memory.
        return query, key, value.contiguous(), angles, *rest


class LatentAttention(MLASelfAttention):  # type: ignore[misc]
    """Multi-head latent attention, with two faults fixed for both sets of kernels."""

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


def fix_latent_attention(layer: ModuleSpec) -> ModuleSpec:
    """Puts `LatentAttention` in the spec, if it has Megatron's."""
    attention = layer.submodules.self_attention
    if attention.module is MLASelfAttention:
        attention.module = LatentAttention
    return layer


class PaddedRouter(TopKRouter):  # type: ignore[misc]
    """A router for sequences with padding, which must count in no balance, however the ranks share it."""

    def attach_and_log_load_balancing_loss(self, *args: Any, valid_token_count: Tensor, **kwargs: Any) -> Any:
        """Megatron multiplies this count by the ranks, though with a mask it has summed it over them."""
        tokens = valid_token_count / self.tp_cp_group.size()
        return super().attach_and_log_load_balancing_loss(*args, valid_token_count=tokens, **kwargs)

    def _apply_expert_bias(self, routing_map: Tensor, padding_mask: Tensor) -> None:
        """Megatron lays the mask along the experts, and not the tokens."""
        super()._apply_expert_bias(routing_map, padding_mask[:, None])


def route_around_padding(layer: ModuleSpec) -> None:
    """Puts `PaddedRouter` in the spec, if it is an MoE layer's."""
    parts = layer.submodules.mlp.keywords["submodules"]
    if hasattr(parts, "router"):
        parts.router = PaddedRouter


class HookedTransformerLayer(TransformerLayer):  # type: ignore[misc]
    """A layer whose subclass changes the hidden states after each of the two residual sums."""

    def after_attention(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def after_mlp(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def _forward_attention(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        states, context = super()._forward_attention(*args, **kwargs)
        return self.after_attention(states), context

    def _forward_mlp(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.after_mlp(super()._forward_mlp(*args, **kwargs))


def forward_attention(
    layer: TransformerLayer, states: Tensor, *, rotary_pos_emb: Tensor, attention_mask: Tensor | None = None
) -> Tensor:
    """Runs the first half of a layer: its norm, its self-attention and the residual sum."""
    output: Tensor
    output, _ = layer._forward_attention(states, rotary_pos_emb=rotary_pos_emb, attention_mask=attention_mask)
    return output


def forward_mlp(layer: TransformerLayer, states: Tensor) -> Tensor:
    """Runs the second half of a layer: its norm, its MLP and the residual sum."""
    output: Tensor = layer._forward_mlp(states)
    return output


def copy_recomputed_biases(layers: Iterable[TransformerLayer]) -> None:
    """Lets an MLP that has biases be recomputed.

    The MLP returns its bias. As a checkpoint's output, that parameter would become the result of the block
    that uses it, and the backward pass would never end.
    """
    for layer in layers:
        if layer.recompute_mlp:
            layer.mlp.register_forward_hook(lambda _, __, output: (output[0], output[1].clone()))
