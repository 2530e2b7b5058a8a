"""RETRO: a decoder that reads encoded neighbors of the chunks that it has seen.

The cross-attentions lie beside the blocks of layers and not in them, so the decoder's checkpoint keys are
a GPT's, and either can start from the other.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.megatron import copy_recomputed_biases
from kubetron_trainer.data.batches import MicroBatch
from kubetron_trainer.kernels.attention import PaddedAttention
from kubetron_trainer.kernels.interface import Kernels
from kubetron_trainer.models.gpt import Gpt, sum_loss
from kubetron_trainer.models.retro_attention import (
    ChunkReader,
    CrossAttention,
    Geometry,
    NeighborReader,
    padding_mask,
)


class ByLayer(MegatronModule):  # type: ignore[misc]
    """Under one of torch's containers, Megatron would save each rank's shards as if they were whole."""

    def __init__(self, config: TransformerConfig, layers: Iterable[int], build: Callable[[], Any]) -> None:
        super().__init__(config)
        for index in layers:
            self.add_module(str(index), build())

    def of(self, layer: TransformerLayer) -> CrossAttention | None:
        return getattr(self, str(layer.layer_number - 1), None)


class Retro(Gpt):
    def __init__(
        self, recipe: Recipe, config: TransformerConfig, kernels: Kernels, chunk: int | None
    ) -> None:
        super().__init__(recipe, config, kernels, chunk)
        model, retro = recipe.model, recipe.model.retro
        turned = min(model.head_dim, retro.rotary_dim)
        self.rotary_pos_emb = RotaryEmbedding(turned, rotary_percent=1.0, rotary_base=model.rope.base)
        self.encoder = _encoder(config, kernels, retro.encoder_layers)
        norm = partial(self.encoder.submodules.layer_norm, config, model.hidden_size, model.norm_epsilon)
        self.chunk_norm = norm() if retro.encoder_cross_attention else None
        self.encoder_cross_attention = ByLayer(
            config, retro.encoder_cross_attention, partial(ChunkReader, config, kernels, norm)
        )
        self.decoder_cross_attention = ByLayer(
            config, retro.decoder_cross_attention, partial(NeighborReader, config, kernels, norm)
        )
        copy_recomputed_biases([*self.encoder.layers, *self.decoder.layers])

    def forward(self, tokens: Tensor, neighbors: Tensor, is_text: Tensor, labels: Tensor | None) -> Tensor:
        """`neighbors` and `is_text` are [batch, chunks, neighbors, tokens], each chunk with its own.

        Returns each token's loss, or with no labels this rank's logits as [batch, sequence, vocabulary].
        """
        neighbors, is_text = (each.transpose(0, 2).flatten(1, 2) for each in (neighbors, is_text))
        geometry = Geometry(self.rotary_pos_emb(max(tokens.size(1), is_text.size(-1))), is_text)
        attend = {"rotary_pos_emb": geometry.angles[: tokens.size(1)]}
        states, encoded = self.embedding(tokens, None), None
        for layer in self.decoder.layers:
            reader = self.decoder_cross_attention.of(layer)
            if reader and encoded is None:
                encoded = self._encode(neighbors, states, geometry)
            states = self._run(layer, attend, reader, geometry, states, encoded)
        states = self.decoder.final_layernorm(states)
        return self._logits(states).transpose(0, 1) if labels is None else self._loss(states, labels)

    def _encode(self, neighbors: Tensor, decoded: Tensor, geometry: Geometry) -> Tensor:
        is_text = geometry.is_text.flatten(0, 1)
        attend = {
            "rotary_pos_emb": geometry.angles[: is_text.size(1)],
            "attention_mask": padding_mask(is_text),
        }
        states = self.embedding(neighbors.flatten(0, 1) * is_text, None)  # padding may hold any id
        chunks = self.chunk_norm(decoded) if self.chunk_norm else None
        for layer in self.encoder.layers:
            reader = self.encoder_cross_attention.of(layer)
            states = self._run(layer, attend, reader, geometry, states, chunks)
        encoded: Tensor = self.encoder.final_layernorm(states)
        return encoded

    def _run(
        self,
        layer: TransformerLayer,
        attend: dict[str, Tensor],
        reader: CrossAttention | None,
        geometry: Geometry,
        states: Tensor,
        context: Tensor | None,
    ) -> Tensor:
        """One layer, as Megatron's block would run it if it could stop for the encoder."""

        def run(states: Tensor, context: Tensor | None) -> Any:
            states, _ = layer._forward_attention(states, **attend)
            return layer._forward_mlp(reader(states, context, geometry) if reader else states)

        config = self.config
        is_recomputed = (
            self.training
            and config.recompute_granularity == "full"
            and (config.recompute_method == "uniform" or layer.layer_number <= config.recompute_num_layers)
        )
        call = partial(tensor_parallel.checkpoint, run, False) if is_recomputed else run
        # With SP each tensor rank holds other tokens, and so needs other dropout masks.
        with tensor_parallel.get_cuda_rng_tracker().fork() if config.sequence_parallel else nullcontext():
            output: Tensor = call(states, context if reader else None)
        return output


def _encoder(config: TransformerConfig, kernels: Kernels, layers: int) -> TransformerBlock:
    """The decoder's layers with torch's attention under both sets of kernels, for any pattern of padding."""
    config = copy(config)
    config.num_layers = layers
    block = kernels.decoder(config, None)
    for layer in block.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = PaddedAttention
    return TransformerBlock(config, block)


def forward_step(batch: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Callable[..., Any]]:
    micro_batch = next(batch)
    output = chunk(*(micro_batch[name] for name in ("tokens", "neighbors", "neighbor_mask", "labels")))
    return output, partial(sum_loss, micro_batch)
