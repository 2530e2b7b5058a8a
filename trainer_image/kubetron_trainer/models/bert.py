"""BERT, in Hugging Face's style or in Megatron's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.bert import bert_lm_head
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from kubetron.parallelism.grid import padded_vocab_size
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.megatron import copy_recomputed_biases
from kubetron_trainer.data.batches import MicroBatch
from kubetron_trainer.kernels.cross_entropy import UnpaddedLoss
from kubetron_trainer.kernels.interface import Kernels
from kubetron_trainer.models.bert_layers import encoder, layer_norm


class Bert(UnpaddedLoss, BertModel):  # type: ignore[misc]
    """One chunk of layers. `chunk` is its number on this rank, or None without interleaving."""

    def __init__(
        self, recipe: Recipe, config: TransformerConfig, kernels: Kernels, chunk: int | None
    ) -> None:
        model, is_hugging_face = recipe.model, recipe.model.bert.style == "huggingface"
        # The head takes no spec, and without Apex its own norm refuses sequence parallelism.
        with patch.object(bert_lm_head, "LNImpl", layer_norm):
            super().__init__(
                config,
                num_tokentypes=2 * is_hugging_face,
                transformer_layer_spec=encoder(config, chunk, post_norm=is_hugging_face),
                vocab_size=padded_vocab_size(recipe),
                max_sequence_length=model.bert.max_positions,
                share_embeddings_and_output_weights=model.tied_embeddings,
                add_binary_head=is_hugging_face,
                pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk),
                post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk),
                vp_stage=chunk,
            )
        self.unpadded_vocab_size = model.vocab_size
        copy_recomputed_biases(self.encoder.layers)
        if is_hugging_face and self.pre_process:
            embedding = self.embedding
            embedding.layernorm = layer_norm(config)
            embedding.embedding_dropout.register_forward_pre_hook(lambda _, sums: embedding.layernorm(*sums))

    def _sanity_check_attention_and_get_attn_mask_dimension(self) -> str:
        return "b11s"  # a flag for each key, under both sets of kernels

    def forward(self, tokens: Tensor, is_text: Tensor, types: Tensor, labels: Tensor | None) -> Any:
        return super().forward(tokens, is_text, types if self.add_binary_head else None, labels)


def forward_step(batch: Iterator[MicroBatch], chunk: torch.nn.Module) -> tuple[Any, Callable[..., Any]]:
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
