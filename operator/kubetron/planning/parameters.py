"""Counts parameters as Megatron builds them."""

from dataclasses import dataclass

from kubetron.parallelism.grid import padded_vocab_size
from kubetron.parallelism.pipeline import stages, stages_of_rank
from kubetron.recipe.schema.finetune import SPLIT_BY_INPUT, adaptable
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe

BERT_TOKEN_TYPES = 2


def total_parameters(recipe: Recipe) -> int:
    """As model cards count them: no padding of the vocabulary, no prediction layers, the router's bias."""
    model, moe = recipe.model, recipe.model.moe
    biases = moe.expert_bias * moe.experts * (model.layers - moe.dense_layers)
    return (
        _ParameterShare(model, model.vocab_size).stage("E" + "t" * model.layers + "L", first_layer=0) + biases
    )


def stored_parameters(recipe: Recipe) -> int:
    """What a checkpoint holds: an adapter alone, or the whole model with its prediction layers."""
    model = recipe.model
    predictors = model.mtp.layers * _ParameterShare(model, model.vocab_size).prediction_layer()
    return adapter_parameters(recipe) or total_parameters(recipe) + predictors


def adapter_parameters(recipe: Recipe) -> int:
    return recipe.model.layers * _adapters_of_a_layer(recipe, tensor=1)


def rank_adapter_parameters(recipe: Recipe, pipeline_rank: int) -> int:
    layers = sum(parts.count("t") for parts in stages_of_rank(recipe, pipeline_rank))
    return layers * _adapters_of_a_layer(recipe, recipe.parallelism.tensor)


def rank_trained_parameters(recipe: Recipe, pipeline_rank: int) -> int:
    """Those that have gradients and optimizer state."""
    return (rank_adapter_parameters if recipe.peft.is_on else rank_parameters)(recipe, pipeline_rank)


def _adapters_of_a_layer(recipe: Recipe, tensor: int) -> int:
    """The matrix on the side where its layer is split is split likewise, and the other is whole."""
    width = 0
    for target, (inputs, outputs) in adaptable(recipe.model).items():
        if not recipe.peft.is_on or target not in (recipe.peft.targets or ()):
            continue
        if target in SPLIT_BY_INPUT:
            width += inputs // tensor + outputs
        else:
            is_whole = target.endswith("down_proj") and not recipe.has_torch_kernels
            width += inputs + outputs // (1 if is_whole else tensor)
    return width * recipe.peft.rank


def rank_parameters(recipe: Recipe, pipeline_rank: int) -> int:
    """What one device of that pipeline rank holds, apart from adapters."""
    sizes = recipe.parallelism
    latent = sizes.tensor if recipe.has_torch_kernels else 1
    share = _ParameterShare(
        recipe.model, padded_vocab_size(recipe), sizes.tensor, sizes.expert, sizes.expert_tensor, latent
    )
    count = layer = 0
    for index, parts in enumerate(stages(recipe)):
        if index % sizes.pipeline == pipeline_rank:
            count += share.stage(parts, first_layer=layer)
        layer += parts.count("t")
    return count


@dataclass(frozen=True)
class _ParameterShare:
    """One device's part of each module, given the ranks that share it."""

    model: Model
    vocab_size: int
    tensor: int = 1
    expert: int = 1
    expert_tensor: int = 1
    latent: int = 1
    """The ranks that share latent attention's down projections, which Transformer Engine replicates."""

    def stage(self, parts: str, first_layer: int) -> int:
        model = self.model
        count = sum(self._layer(first_layer + index) for index in range(parts.count("t")))
        count += parts.count("m") * self.prediction_layer()
        table = self.vocab_size * model.hidden_size // self.tensor
        has_table = "E" in parts or "m" in parts  # prediction layers keep a copy of the embedding
        count += table * has_table + (self._bert_embeddings() + self._retrieval()) * ("E" in parts)
        # Prediction layers read the decoder's output, so its last norm then stays with its last layer.
        has_last_layer = first_layer < first_layer + parts.count("t") == model.layers
        if has_last_layer if model.mtp.layers else "L" in parts:
            count += self._head()
        if "L" in parts:
            count += table * (not (model.tied_embeddings and has_table))
        return count

    def _layer(self, index: int) -> int:
        moe = self.model.moe
        has_experts = moe.experts and index >= moe.dense_layers
        feed_forward = (
            self._experts() if has_experts else self._feed_forward(self.model.ffn_hidden_size, self.tensor)
        )
        attention = self._latent_attention() if self.model.mla.kv_rank else self._attention()
        return attention + feed_forward + 2 * self._norm(self.model.hidden_size)

    def _attention(self) -> int:
        model, hidden = self.model, self.model.hidden_size
        inputs = (model.attention_heads + 2 * model.kv_heads) * model.head_dim // self.tensor
        outputs = model.attention_heads * model.head_dim // self.tensor
        biases = (inputs + hidden) * model.has_biases
        return hidden * (inputs + outputs) + biases + 2 * self._norm(model.head_dim) * model.qk_norm

    def _latent_attention(self) -> int:
        model, mla, hidden = self.model, self.model.mla, self.model.hidden_size
        heads = model.attention_heads // self.tensor
        down = hidden * (mla.q_rank + mla.kv_rank + mla.rope_head_dim) // self.latent
        queries = (mla.q_rank or hidden) * heads * (model.head_dim + mla.rope_head_dim)
        keys_and_values = mla.kv_rank * heads * (model.head_dim + mla.value_head_dim)
        norms = self._norm(mla.q_rank + mla.kv_rank) * model.qk_norm
        return down + queries + keys_and_values + norms + heads * mla.value_head_dim * hidden

    def _feed_forward(self, width: int, ranks: int) -> int:
        model, hidden = self.model, self.model.hidden_size
        biases = (model.gates * width // ranks + hidden) * model.has_biases
        return (model.gates + 1) * hidden * width // ranks + biases

    def _experts(self) -> int:
        moe = self.model.moe
        routed = moe.experts // self.expert * self._feed_forward(moe.ffn_hidden_size, self.expert_tensor)
        shared = self._feed_forward(moe.shared_ffn_hidden_size, self.tensor)
        return routed + shared + moe.experts * self.model.hidden_size

    def prediction_layer(self) -> int:
        hidden = self.model.hidden_size
        return (
            self._layer(self.model.layers - 1) + 3 * self._norm(hidden) + 2 * hidden * hidden // self.tensor
        )

    def _bert_embeddings(self) -> int:
        model, hidden = self.model, self.model.hidden_size
        if not model.traits.has_learned_positions:
            return 0
        types_and_norm = BERT_TOKEN_TYPES * hidden + self._norm(hidden)
        return model.bert.max_positions * hidden + types_and_norm * model.is_post_norm

    def _retrieval(self) -> int:
        """RETRO's encoder, and the cross-attention on both sides."""
        model, retro, hidden = self.model, self.model.retro, self.model.hidden_size
        if not model.traits.has_retrieval:
            return 0
        width, norm = model.attention_heads * model.head_dim // self.tensor, self._norm(hidden)
        cross_attention = norm + 3 * (hidden + 1) * width + width * hidden
        readers = len(retro.encoder_cross_attention) + len(retro.decoder_cross_attention)
        chunk_norm = norm * bool(retro.encoder_cross_attention)
        return retro.encoder_layers * self._layer(0) + norm + chunk_norm + readers * cross_attention

    def _head(self) -> int:
        """All of the last stage but its layers and the output table."""
        model, hidden = self.model, self.model.hidden_size
        if not model.traits.is_masked_lm:
            return self._norm(hidden)
        dense = hidden * hidden + hidden
        masked_tokens = dense + self._norm(hidden) + self.vocab_size // self.tensor
        sentence_pairs = dense + 2 * hidden + 2
        return masked_tokens + (sentence_pairs if model.is_post_norm else self._norm(hidden))

    def _norm(self, width: int) -> int:
        return width * (2 if self.model.norm == "layernorm" else 1)
