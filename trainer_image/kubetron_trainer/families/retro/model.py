"""RETRO: a decoder that reads encoded neighbors of the chunks that it has seen.

The cross-attentions lie beside the blocks of layers and not in them, so the decoder's checkpoint keys are
a GPT's, and either can start from the other. Their heads are [sequence, batch, heads, head width], as
Megatron has them.

Chunks are cut between the linear layers, where each tensor rank has all tokens, so sequence parallelism
needs nothing more. The encoder's batch runs over (neighbor, chunk, sequence): a reshape then lays the
neighbors of one chunk side by side.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.layers import copy_recomputed_biases, forward_attention, forward_mlp
from kubetron_trainer.data.loader import MicroBatch
from kubetron_trainer.families.gpt.model import GptModelChunk, sum_loss
from kubetron_trainer.kernels.attention import PaddedAttention
from kubetron_trainer.kernels.interface import Kernels


class SharedInputs(NamedTuple):
    """The rotary angles and the neighbors' padding, which all layers of one forward pass share."""

    angles: Tensor
    """Rotary, for the positions of a sequence or a neighbor, whichever has more."""
    is_text: Tensor
    """[neighbors, chunks x batch, 2 x chunk size]"""

    @property
    def chunk_size(self) -> int:
        return self.is_text.size(-1) // 2


type Norm = Callable[[], nn.Module]


class CrossAttention(MegatronModule):  # type: ignore[misc]
    """A cross-attention with its norm and its residual. A subclass says which tokens attend to which."""

    def __init__(self, config: TransformerConfig, kernels: Kernels, norm: Norm) -> None:
        super().__init__(config)
        hidden, width = config.hidden_size, config.num_attention_heads * config.kv_channels
        column, row = kernels.linears()
        common = {"config": config, "skip_bias_add": False, "is_expert": False}
        inward = common | {"init_method": config.init_method, "gather_output": False, "bias": True}
        outward = common | {"init_method": config.output_layer_init_method, "input_is_parallel": True}
        self.norm = norm()
        self.linear_q = column(hidden, width, **inward)
        self.linear_kv = column(hidden, 2 * width, **inward)
        self.core_attention = PaddedAttention(config)
        # No bias, so that a token with nothing to read passes unchanged.
        self.linear_proj = row(width, hidden, bias=False, **outward)

    def forward(self, states: Tensor, context: Tensor, shared: SharedInputs) -> Tensor:
        config = self.config
        query = self.linear_q(self.norm(states))[0].unflatten(-1, (-1, config.kv_channels))
        key, value = self.linear_kv(context)[0].unflatten(-1, (-1, 2 * config.kv_channels)).chunk(2, dim=-1)
        read, _ = self.linear_proj(self._attend(query, key, value, shared).contiguous())
        add = get_bias_dropout_add(self.training, config.bias_dropout_fusion)
        summed: Tensor = add((read, None), states, config.hidden_dropout)
        return summed

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, shared: SharedInputs) -> Tensor:
        raise NotImplementedError

    def _rotated(self, heads: Tensor, shared: SharedInputs, first: int = 0) -> Tensor:
        angles = shared.angles[first : first + len(heads)]
        rotated: Tensor = apply_rotary_pos_emb(heads, angles, self.config)
        return rotated


class EncoderCrossAttention(CrossAttention):
    """The encoder's cross-attention: each token of a neighbor attends to the chunk that retrieved it."""

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, shared: SharedInputs) -> Tensor:
        key, value = (_by_chunk(heads, shared.chunk_size) for heads in (key, value))
        queries = _side_by_side(self._rotated(query, shared), shared)
        read: Tensor = self.core_attention(queries, self._rotated(key, shared), value, None)
        return read.reshape(*query.shape[:2], -1)


class ChunkedCrossAttention(CrossAttention):
    """The decoder's cross-attention, in which tokens attend to encoded neighbors.

    A chunk's neighbors serve its last token, and all but the last of the next chunk.
    """

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, shared: SharedInputs) -> Tensor:
        (length, batch), size = query.shape[:2], shared.chunk_size
        shift = size - 1
        shifted = _by_chunk(F.pad(query[shift:], (0, 0, 0, 0, 0, 0, 0, shift)), size)
        is_text = shared.is_text.permute(1, 2, 0).flatten(1)
        read = self.core_attention(
            self._rotated(shifted, shared, first=shift),  # a neighbor lines up with the chunk it is like
            _side_by_side(self._rotated(key, shared), shared),
            _side_by_side(value, shared),
            _padding_mask(is_text),
        )
        read = read.masked_fill(~is_text.any(dim=1, keepdim=True), 0)
        in_order = read.unflatten(1, (-1, batch)).transpose(0, 1).flatten(0, 1)
        return F.pad(in_order[: length - shift], (0, 0, 0, 0, shift, 0))


class CrossAttentionByLayer(MegatronModule):  # type: ignore[misc]
    """The cross-attentions of a block, by the index of their layer.

    Under one of torch's containers, Megatron would save each rank's shards as if they were whole.
    """

    def __init__(self, config: TransformerConfig, layers: Iterable[int], build: Callable[[], Any]) -> None:
        super().__init__(config)
        for index in layers:
            self.add_module(str(index), build())

    def of(self, layer: TransformerLayer) -> CrossAttention | None:
        return getattr(self, str(layer.layer_number - 1), None)


class RetroModelChunk(GptModelChunk):
    """The whole RETRO model: a GPT, the encoder of neighbors, and the cross-attentions of both."""

    def __init__(
        self, recipe: Recipe, config: TransformerConfig, kernels: Kernels, chunk: int | None
    ) -> None:
        super().__init__(recipe, config, kernels, chunk)
        model, retro = recipe.model, recipe.model.retro
        rotary_dim = min(model.head_dim, retro.rotary_dim)
        self.rotary_pos_emb = RotaryEmbedding(rotary_dim, rotary_percent=1.0, rotary_base=model.rope.base)
        self.encoder = _encoder(config, kernels, retro.encoder_layers)
        norm = partial(self.encoder.submodules.layer_norm, config, model.hidden_size, model.norm_epsilon)
        self.chunk_norm = norm() if retro.encoder_cross_attention else None
        self.encoder_cross_attention = CrossAttentionByLayer(
            config, retro.encoder_cross_attention, partial(EncoderCrossAttention, config, kernels, norm)
        )
        self.decoder_cross_attention = CrossAttentionByLayer(
            config, retro.decoder_cross_attention, partial(ChunkedCrossAttention, config, kernels, norm)
        )
        copy_recomputed_biases([*self.encoder.layers, *self.decoder.layers])

    def forward(self, tokens: Tensor, neighbors: Tensor, is_text: Tensor, labels: Tensor | None) -> Tensor:
        """Gives each token's loss, or with no labels this rank's logits as [batch, sequence, vocabulary].

        `neighbors` and `is_text` are [batch, chunks, neighbors, tokens], each chunk with its own.
        """
        neighbors, is_text = (each.transpose(0, 2).flatten(1, 2) for each in (neighbors, is_text))
        shared = SharedInputs(self.rotary_pos_emb(max(tokens.size(1), is_text.size(-1))), is_text)
        attend = {"rotary_pos_emb": shared.angles[: tokens.size(1)]}
        states, encoded = self.embedding(tokens, None), None
        for layer in self.decoder.layers:
            cross_attention = self.decoder_cross_attention.of(layer)
            if cross_attention and encoded is None:
                encoded = self._encode(neighbors, states, shared)
            states = self._run(layer, attend, cross_attention, shared, states, encoded)
        states = self.decoder.final_layernorm(states)
        return self._logits(states).transpose(0, 1) if labels is None else self._loss(states, labels)

    def _encode(self, neighbors: Tensor, decoded: Tensor, shared: SharedInputs) -> Tensor:
        is_text = shared.is_text.flatten(0, 1)
        attend = {
            "rotary_pos_emb": shared.angles[: is_text.size(1)],
            "attention_mask": _padding_mask(is_text),
        }
        states = self.embedding(neighbors.flatten(0, 1) * is_text, None)  # padding may hold any id
        chunks = self.chunk_norm(decoded) if self.chunk_norm else None
        for layer in self.encoder.layers:
            cross_attention = self.encoder_cross_attention.of(layer)
            states = self._run(layer, attend, cross_attention, shared, states, chunks)
        encoded: Tensor = self.encoder.final_layernorm(states)
        return encoded

    def _run(
        self,
        layer: TransformerLayer,
        attend: dict[str, Tensor],
        cross_attention: CrossAttention | None,
        shared: SharedInputs,
        states: Tensor,
        context: Tensor | None,
    ) -> Tensor:
        """One layer, as Megatron's block would run it if it could stop for the encoder."""

        def run(states: Tensor, context: Tensor | None) -> Any:
            states = forward_attention(layer, states, **attend)
            return forward_mlp(layer, cross_attention(states, context, shared) if cross_attention else states)

        config = self.config
        is_recomputed = (
            self.training
            and config.recompute_granularity == "full"
            and (config.recompute_method == "uniform" or layer.layer_number <= config.recompute_num_layers)
        )
        call = partial(tensor_parallel.checkpoint, run, False) if is_recomputed else run
        # With SP each tensor rank holds other tokens, and so needs other dropout masks.
        with tensor_parallel.get_cuda_rng_tracker().fork() if config.sequence_parallel else nullcontext():
            output: Tensor = call(states, context if cross_attention else None)
        return output


def retro_forward_step(batch: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Callable[..., Any]]:
    """Runs the next micro-batch, and gives Megatron's schedule the output and its loss function."""
    micro_batch = next(batch)
    output = chunk(*(micro_batch[name] for name in ("tokens", "neighbors", "neighbor_mask", "labels")))
    return output, partial(sum_loss, micro_batch)


def _encoder(config: TransformerConfig, kernels: Kernels, layers: int) -> TransformerBlock:
    """The decoder's layers with torch's attention under both sets of kernels, for any pattern of padding."""
    config = copy(config)
    config.num_layers = layers
    block = kernels.decoder(config, None)
    for layer in block.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = PaddedAttention
    return TransformerBlock(config, block)


def _padding_mask(is_text: Tensor) -> Tensor:
    """The attention mask for rows of keys.

    A softmax over no key is NaN, so a row with no text hides none: ignore its output.
    """
    return (~is_text & is_text.any(dim=-1, keepdim=True))[:, None, None]


def _by_chunk(heads: Tensor, size: int) -> Tensor:
    """From [sequence, batch] to [chunk size, chunks x batch]."""
    return heads.reshape(-1, size, *heads.shape[1:]).transpose(0, 1).flatten(1, 2)


def _side_by_side(heads: Tensor, shared: SharedInputs) -> Tensor:
    """From [tokens, neighbors x chunks x batch] to [tokens x neighbors, chunks x batch]."""
    return heads.reshape(-1, shared.is_text.size(1), *heads.shape[2:])
