"""Megatron's classes and functions that the trainer mends.

Megatron's multi-head latent attention, mended in two places for both sets of kernels.

torch's many-tensor kernels for the update, where the image has neither Transformer Engine nor Apex.

A router for sequences with padding, which must count in no balance, however the ranks share it.

Lets a feed-forward block that has biases be recomputed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.optimizer import MegatronOptimizer, clip_grads
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import local_multi_tensor_l2_norm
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


def fuse_update(parts: list[MegatronOptimizer]) -> None:
    # Megatron's stand-ins wait for the device once a tensor, and copy each gradient to scale it.
    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _norm, _scale
    for adam in (part.optimizer for part in parts if isinstance(part.optimizer, torch.optim.Adam)):
        for group in adam.param_groups:
            group["fused"] = True  # unfused, it needs room for a third moment


def _norm(_chunk: int, _flag: Tensor, lists: list[list[Tensor]], _per_tensor: bool) -> tuple[Tensor, None]:
    norms = torch._foreach_norm(lists[0], dtype=torch.float32)
    return torch.stack(norms).norm().reshape(1), None


def _scale(_chunk: int, _flag: Tensor, lists: list[list[Tensor]], factor: float) -> None:
    """Megatron passes the same list as the source and as the destination."""
    if lists[0]:
        torch._foreach_mul_(lists[0], factor)


class PaddedRouter(TopKRouter):  # type: ignore[misc]
    def attach_and_log_load_balancing_loss(self, *args: Any, valid_token_count: Tensor, **kwargs: Any) -> Any:
        """Megatron multiplies this count by the ranks, though with a mask it has summed it over them."""
        tokens = valid_token_count / self.tp_cp_group.size()
        return super().attach_and_log_load_balancing_loss(*args, valid_token_count=tokens, **kwargs)

    def _apply_expert_bias(self, routing_map: Tensor, padding_mask: Tensor) -> None:
        """Megatron lays the mask along the experts, and not the tokens."""
        super()._apply_expert_bias(routing_map, padding_mask[:, None])


def route_around_padding(layer: ModuleSpec) -> None:
    parts = layer.submodules.mlp.keywords["submodules"]
    if hasattr(parts, "router"):
        parts.router = PaddedRouter


def copy_recomputed_biases(layers: Iterable[TransformerLayer]) -> None:
    """The block returns its bias. As a checkpoint's output, that parameter would become the result of the
    block that uses it, and the backward pass would never end.
    """
    for layer in layers:
        if layer.recompute_mlp:
            layer.mlp.register_forward_hook(lambda _, __, output: (output[0], output[1].clone()))
