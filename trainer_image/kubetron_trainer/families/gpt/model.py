"""GPT: decoder-only models, dense or MoE, with their MTP layers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from kubetron.parallelism.grid import padded_vocab_size
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.layers import route_around_padding
from kubetron_trainer.compat.models import PatchedGptModel
from kubetron_trainer.data.loader import MicroBatch
from kubetron_trainer.kernels.attention import PackedSequences
from kubetron_trainer.kernels.cross_entropy import UnpaddedLoss
from kubetron_trainer.kernels.interface import Kernels
from kubetron_trainer.kernels.transformer_engine import separate_norms
from kubetron_trainer.models.aux_losses import mtp_loss


class GptModelChunk(UnpaddedLoss, PatchedGptModel):
    """One chunk of a decoder's layers. `chunk` is its number on this rank, or None without interleaving."""

    def __init__(
        self, recipe: Recipe, config: TransformerConfig, kernels: Kernels, chunk: int | None
    ) -> None:
        model = recipe.model
        mtp_layers = [kernels.mtp_layer(config) for _ in range(model.mtp.layers)]
        decoder = kernels.decoder(config, chunk)
        for layer in decoder.layer_specs:
            if recipe.peft.is_on:
                separate_norms(layer, recipe.peft.targets or ())
            if recipe.data.is_sft:
                route_around_padding(layer)
        if recipe.data.document_mask:
            attention = kernels.document_attention()
            for layer in (*decoder.layer_specs, *(each.submodules.mtp_model_layer for each in mtp_layers)):
                layer.submodules.self_attention.submodules.core_attention = attention
        super().__init__(
            config,
            decoder,
            vocab_size=padded_vocab_size(recipe),
            max_sequence_length=recipe.training.sequence_length,
            share_embeddings_and_output_weights=model.tied_embeddings,
            position_embedding_type="rope",
            rotary_base=model.rope.base,
            mtp_block_spec=MultiTokenPredictionBlockSubmodules(mtp_layers) if mtp_layers else None,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
            vp_stage=chunk,
        )
        if (scaling := model.rope.scaling).type == "llama3":
            self.scale_rope(scaling.factor, scaling.original_context)
        self.unpadded_vocab_size = model.vocab_size
        if self.mtp_process and model.tied_embeddings:
            self.output_layer.weight = None  # the MTP layers' copy of the embedding serves

    def loss_with_mtp(
        self, states: Tensor, labels: Tensor, loss_mask: Tensor, positions: Tensor | None
    ) -> Tensor:
        return mtp_loss(self.config, states, labels, loss_mask, positions, self._loss)

    def _loss(self, states: Tensor, labels: Tensor) -> Tensor:
        return self.compute_language_model_loss(labels, self._logits(states))

    def _logits(self, states: Tensor) -> Tensor:
        tied = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        logits: Tensor = self.output_layer(states, weight=tied)[0]
        return logits


def gpt_forward_step(
    batch: Iterator[MicroBatch], chunk: Any, *, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    """Runs the next micro-batch, and gives Megatron's schedule the output and its loss function.

    The schedule that overlaps experts' traffic asks for the pass in its parts, and runs those itself.
    """
    micro_batch = next(batch)  # empty on the pipeline's inner ranks, unless they need its lengths
    tokens, labels, mask, padding = map(micro_batch.get, ("tokens", "labels", "loss_mask", "is_padding"))
    positions, bounds = micro_batch.get("position_ids"), micro_batch.get("document_bounds")
    packed = None
    if "ends" in micro_batch:
        has_fused_rope = chunk.config.apply_rope_fusion
        packed = PackedSequences.of(
            micro_batch["ends_on_host"], micro_batch["ends"], restarts_positions=has_fused_rope
        )
    output = (chunk.build_schedule_plan if return_schedule_plan else chunk)(
        tokens,
        positions,
        bounds,
        labels=labels,
        loss_mask=mask,
        packed_seq_params=packed,
        padding_mask=padding,
    )
    return output, partial(sum_loss, micro_batch)


def sum_loss(micro_batch: MicroBatch, per_token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, the tokens that count, and both for the log.

    Megatron divides the gradients by the tokens of the whole step, and hands back the third value.
    """
    mask = micro_batch["loss_mask"]
    total, tokens = (per_token.float() * mask).sum(), mask.sum()
    return total, tokens.int(), torch.stack([total.detach(), tokens])
