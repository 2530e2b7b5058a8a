"""BERT's layers, in both styles and under both sets of kernels."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from megatron.core.extensions import transformer_engine
from megatron.core.models.bert import bert_layer_specs
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn

from kubetron_trainer.kernels import local
from kubetron_trainer.kernels.attention import PaddedAttention


def encoder(config: TransformerConfig, chunk: int | None, *, post_norm: bool) -> TransformerBlockSubmodules:
    parts = (_torch_parts if _has_torch_kernels(config) else _transformer_engine_parts)(post_norm)
    layer = ModuleSpec(PostNormLayer if post_norm else TransformerLayer, submodules=parts)
    layers = [layer] * get_num_layers_to_build(config, chunk)
    return TransformerBlockSubmodules(layers, layer_norm=None if post_norm else layer_norm)


def layer_norm(config: TransformerConfig, **_: object) -> nn.Module:
    build: Callable[..., nn.Module] = local.norm if _has_torch_kernels(config) else transformer_engine.TENorm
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
