"""Megatron's GPT and BERT models, with their faults fixed, as bases for the families' own."""

from collections.abc import Callable
from typing import Any, Self
from unittest.mock import patch

from megatron.core.models.bert import bert_lm_head
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn


class PatchedGptModel(GPTModel):  # type: ignore[misc]
    """Megatron's `GPTModel`, fixed for padding and for the expert bias. A subclass gives the MTP loss."""

    def loss_with_mtp(
        self, states: Tensor, labels: Tensor, loss_mask: Tensor, positions: Tensor | None
    ) -> Tensor:
        """Returns each token's loss, from the decoder's and each MTP layer's states, joined by sequence."""
        raise NotImplementedError

    def scale_rope(self, factor: float, original_context: int) -> None:
        """Llama 3's scaling. Megatron's own argument for it always takes a context of 8,192 tokens."""
        rope = self.rotary_pos_emb
        rope.inv_freq = rope._apply_scaling(
            rope.inv_freq, factor, original_max_position_embeddings=original_context
        )

    def _preprocess(self, *, padding_mask: Tensor | None, **inputs: Any) -> Any:
        """Only routers read the mask. Megatron splits it by token on the first stage alone."""
        if not self.config.num_moe_experts:
            padding_mask = None
        elif padding_mask is not None and self.config.sequence_parallel and not self.pre_process:
            group = self.pg_collection.tp
            padding_mask = padding_mask.chunk(group.size(), dim=1)[group.rank()]
        return super()._preprocess(padding_mask=padding_mask, **inputs)

    def _postprocess(self, *, hidden_states: Tensor, labels: Tensor, loss_mask: Tensor, **inputs: Any) -> Any:
        if not self.mtp_process:
            return super()._postprocess(
                hidden_states=hidden_states, labels=labels, loss_mask=loss_mask, **inputs
            )
        if inputs[
            "mtp_in_postprocess"
        ]:  # or the schedule that overlaps experts' traffic has run those layers
            needed = ("input_ids", "position_ids", "attention_mask", "rotary_pos_emb")
            hidden_states = self.mtp(
                hidden_states=hidden_states,
                embedding=self.embedding,
                **{name: inputs[name] for name in needed},
            )
        return self.loss_with_mtp(hidden_states, labels, loss_mask, inputs["position_ids"])

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """Spares the expert bias and its token counts from the cast to 16 bits, which cannot count to 257."""
        super()._apply(*args, **kwargs)
        for router in self.modules():
            if isinstance(router, TopKRouter) and router.enable_expert_bias:
                router.expert_bias = router.expert_bias.float()
                router.local_tokens_per_expert = router.local_tokens_per_expert.float()
        return self


class PatchedBertModel(BertModel):  # type: ignore[misc]
    """Megatron's `BertModel`, with one shape of attention mask, and a given norm in its head."""

    def __init__(self, *args: Any, head_norm: Callable[..., nn.Module], **kwargs: Any) -> None:
        # The head takes no spec, and without Apex its own norm refuses sequence parallelism.
        with patch.object(bert_lm_head, "LNImpl", head_norm):
            super().__init__(*args, **kwargs)

    def _sanity_check_attention_and_get_attn_mask_dimension(self) -> str:
        return "b11s"  # a flag for each key, under both sets of kernels
