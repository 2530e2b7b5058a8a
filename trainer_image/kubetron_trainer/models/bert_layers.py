"""BERT's layers, in both styles and under both sets of kernels."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch.nn.functional as F
from megatron.core.extensions import transformer_engine
from megatron.core.models.bert import bert_layer_specs
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn

from kubetron_trainer.kernels import plain_torch


def encoder(config: TransformerConfig, chunk: int | None, *, post_norm: bool) -> TransformerBlockSubmodules:
    parts = (_torch_parts if _has_torch_kernels(config) else _transformer_engine_parts)(post_norm)
    layer = ModuleSpec(PostNormLayer if post_norm else TransformerLayer, submodules=parts)
    layers = [layer] * get_num_layers_to_build(config, chunk)
    return TransformerBlockSubmodules(layers, layer_norm=None if post_norm else layer_norm)


def layer_norm(config: TransformerConfig, **_: object) -> nn.Module:
    build: Callable[..., nn.Module] = (
        plain_torch.norm if _has_torch_kernels(config) else transformer_engine.TENorm
    )
    return build(config, config.hidden_size, config.layernorm_epsilon)


def _has_torch_kernels(config: TransformerConfig) -> bool:
    return bool(config.transformer_impl == "local")


def _torch_parts(post_norm: bool) -> TransformerLayerSubmodules:
    parts = deepcopy(bert_layer_specs.bert_layer_local_spec.submodules)
    parts.self_attention.submodules.core_attention = PaddedAttention
    parts.input_layernorm = parts.pre_mlp_layernorm = IdentityOp if post_norm else layer_norm
    return parts


def _transformer_engine_parts(post_norm: bool) -> TransformerLayerSubmodules:
    parts = bert_layer_specs.get_bert_layer_with_transformer_engine_submodules()
    if post_norm:  # the usual first linear layers have a norm fused in
        column, row = transformer_engine.TEColumnParallelLinear, transformer_engine.TERowParallelLinear
        parts.self_attention.submodules.linear_qkv = column
        parts.mlp = partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
    return parts


class PostNormLayer(TransformerLayer):  # type: ignore[misc]
    """Normalizes after each residual sum, as the first BERT did."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.post_attention_layernorm = layer_norm(self.config)
        self.post_mlp_layernorm = layer_norm(self.config)

    def _forward_attention(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        states, context = super()._forward_attention(*args, **kwargs)
        return self.post_attention_layernorm(states), context

    def _forward_mlp(self, *args: Any, **kwargs: Any) -> Any:
        states = self.post_mlp_layernorm(super()._forward_mlp(*args, **kwargs))
        return make_viewless_tensor(states, states.requires_grad, keep_graph=True)  # a pipeline frees it


class PaddedAttention(nn.Module):
    """Every token sees every other, but no padding. Shapes are [sequence, batch, heads, head width]."""

    def __init__(self, config: TransformerConfig, softmax_scale: float | None = None, **_: object) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.dropout = config.attention_dropout
        self.sequence_parallel = config.sequence_parallel

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_padding: Tensor, **_: object) -> Tensor:
        if (sharing := query.size(2) // key.size(2)) > 1:
            key, value = key.repeat_interleave(sharing, dim=2), value.repeat_interleave(sharing, dim=2)
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        # Tensor ranks hold different heads, so need different masks. With SP Megatron has forked already.
        with get_cuda_rng_tracker().fork() if dropout and not self.sequence_parallel else nullcontext():
            output = F.scaled_dot_product_attention(query, key, value, ~is_padding, dropout, scale=self.scale)
        return output.permute(2, 0, 1, 3).flatten(2)
