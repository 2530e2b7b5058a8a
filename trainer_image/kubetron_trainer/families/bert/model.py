"""BERT, in Hugging Face's style or in Megatron's, under both sets of kernels."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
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

from kubetron.parallelism.grid import padded_vocab_size
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.layers import HookedTransformerLayer, copy_recomputed_biases
from kubetron_trainer.compat.models import PatchedBertModel
from kubetron_trainer.data.loader import MicroBatch
from kubetron_trainer.kernels import local
from kubetron_trainer.kernels.attention import PaddedAttention
from kubetron_trainer.kernels.cross_entropy import UnpaddedLoss
from kubetron_trainer.kernels.interface import Kernels


class BertModelChunk(UnpaddedLoss, PatchedBertModel):
    """One chunk of a BERT's layers. `chunk` is its number on this rank, or None without interleaving."""

    def __init__(
        self, recipe: Recipe, config: TransformerConfig, kernels: Kernels, chunk: int | None
    ) -> None:
        model, is_hugging_face = recipe.model, recipe.model.bert.style == "huggingface"
        super().__init__(
            config,
            num_tokentypes=2 if is_hugging_face else 0,
            transformer_layer_spec=_encoder_spec(config, chunk, post_norm=is_hugging_face),
            vocab_size=padded_vocab_size(recipe),
            max_sequence_length=model.bert.max_positions,
            share_embeddings_and_output_weights=model.tied_embeddings,
            add_binary_head=is_hugging_face,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
            vp_stage=chunk,
            head_norm=_layer_norm,
        )
        self.unpadded_vocab_size = model.vocab_size
        copy_recomputed_biases(self.encoder.layers)
        if is_hugging_face and self.pre_process:
            embedding = self.embedding
            embedding.layernorm = _layer_norm(config)
            embedding.embedding_dropout.register_forward_pre_hook(lambda _, sums: embedding.layernorm(*sums))

    def forward(self, tokens: Tensor, is_text: Tensor, types: Tensor, labels: Tensor | None) -> Any:
        return super().forward(tokens, is_text, types if self.add_binary_head else None, labels)


def bert_forward_step(batch: Iterator[MicroBatch], chunk: torch.nn.Module) -> tuple[Any, Callable[..., Any]]:
    """Runs the next micro-batch, and gives Megatron's schedule the output and its loss function."""
    micro_batch = next(batch)
    output = chunk(*(micro_batch[name] for name in ("tokens", "is_text", "types", "labels")))
    return output, partial(_sum_loss, micro_batch)


def _sum_loss(micro_batch: MicroBatch, output: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor, Tensor]:
    """Divided by the step's masked tokens, it is their mean loss plus the mean loss of its sentence pairs."""
    (per_token, pair_logits), mask = output, micro_batch["loss_mask"]
    total, tokens = (per_token.float() * mask).sum(), mask.sum()
    if pair_logits is not None:
        per_pair = F.cross_entropy(pair_logits.float(), micro_batch["is_swapped"], reduction="none")
        total = total + (per_pair * micro_batch["pair_weight"]).sum()
    return total, tokens.int(), torch.stack([total.detach(), tokens])


def _encoder_spec(
    config: TransformerConfig, chunk: int | None, *, post_norm: bool
) -> TransformerBlockSubmodules:
    parts = (_torch_submodules if _has_torch_kernels(config) else _transformer_engine_submodules)(post_norm)
    layer = ModuleSpec(PostNormLayer if post_norm else TransformerLayer, submodules=parts)
    layers = [layer] * get_num_layers_to_build(config, chunk)
    return TransformerBlockSubmodules(layers, layer_norm=None if post_norm else _layer_norm)


def _layer_norm(config: TransformerConfig, **_: object) -> nn.Module:
    build: Callable[..., nn.Module] = local.norm if _has_torch_kernels(config) else transformer_engine.TENorm
    return build(config, config.hidden_size, config.layernorm_epsilon)


def _has_torch_kernels(config: TransformerConfig) -> bool:
    return bool(config.transformer_impl == "local")


def _torch_submodules(post_norm: bool) -> TransformerLayerSubmodules:
    parts = deepcopy(bert_layer_specs.bert_layer_local_spec.submodules)
    parts.self_attention.submodules.core_attention = PaddedAttention
    parts.input_layernorm = parts.pre_mlp_layernorm = IdentityOp if post_norm else _layer_norm
    return parts


def _transformer_engine_submodules(post_norm: bool) -> TransformerLayerSubmodules:
    parts = bert_layer_specs.get_bert_layer_with_transformer_engine_submodules()
    if post_norm:  # the usual first linear layers have a norm fused in
        column, row = transformer_engine.TEColumnParallelLinear, transformer_engine.TERowParallelLinear
        parts.self_attention.submodules.linear_qkv = column
        parts.mlp = partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
    return parts


class PostNormLayer(HookedTransformerLayer):
    """A transformer layer that normalizes after each residual sum, as the first BERT did."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.post_attention_layernorm = _layer_norm(self.config)
        self.post_mlp_layernorm = _layer_norm(self.config)

    def after_attention(self, states: Tensor) -> Any:
        return self.post_attention_layernorm(states)

    def after_mlp(self, states: Tensor) -> Any:
        states = self.post_mlp_layernorm(states)
        return make_viewless_tensor(states, states.requires_grad, keep_graph=True)  # a pipeline frees it
