"""Parameter counts of a model and of one rank's part of it, exactly as Megatron builds them."""

from kubetron.parallelism.grid import padded_vocab_size
from kubetron.parallelism.pipeline import stages, stages_of_rank
from kubetron.recipe.layers import Block, Sharding, linear_layers, lora_targets, weights_in
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe

BERT_TOKEN_TYPES = 2


def total_parameters(recipe: Recipe) -> int:
    """The model's size as model cards give it: with the router's bias, and no padding or MTP layers."""
    model, moe = recipe.model, recipe.model.moe
    biases = moe.experts * (model.layers - moe.dense_layers) if moe.expert_bias else 0
    counter = _ParameterCounter(model, model.vocab_size, Sharding())
    return counter.stage("E" + "t" * model.layers + "L", first_layer=0) + biases


def stored_parameters(recipe: Recipe) -> int:
    """What a checkpoint holds: an adapter alone, or the whole model with its MTP layers."""
    model = recipe.model
    mtp = model.mtp.layers * _ParameterCounter(model, model.vocab_size, Sharding()).mtp_layer()
    return adapter_parameters(recipe) or total_parameters(recipe) + mtp


def adapter_parameters(recipe: Recipe) -> int:
    """The size of the whole LoRA adapter, or 0 if there is none."""
    return recipe.model.layers * _adapters_of_a_layer(recipe, Sharding())


def expert_parameters(model: Model) -> int:
    """The size of one routed expert, before it is split."""
    return weights_in(linear_layers(model).routed_experts)


def rank_parameters(recipe: Recipe, pipeline_rank: int) -> int:
    """What one device of that pipeline rank holds, apart from adapters."""
    counter = _ParameterCounter(recipe.model, padded_vocab_size(recipe), _sharding(recipe))
    count = layer = 0
    for index, stage in enumerate(stages(recipe)):
        if index % recipe.parallelism.pipeline == pipeline_rank:
            count += counter.stage(stage, first_layer=layer)
        layer += stage.count("t")
    return count


def rank_adapter_parameters(recipe: Recipe, pipeline_rank: int) -> int:
    """What one device of that pipeline rank holds of the adapter."""
    if not recipe.peft.is_on:
        return 0
    layers = sum(stage.count("t") for stage in stages_of_rank(recipe, pipeline_rank))
    return layers * _adapters_of_a_layer(recipe, _sharding(recipe))


def rank_trained_parameters(recipe: Recipe, pipeline_rank: int) -> int:
    """Those of a device's parameters that have gradients and optimizer state."""
    return (rank_adapter_parameters if recipe.peft.is_on else rank_parameters)(recipe, pipeline_rank)


def _sharding(recipe: Recipe) -> Sharding:
    sizes = recipe.parallelism
    return Sharding(sizes.tensor, sizes.expert, sizes.expert_tensor, splits_latent=recipe.has_torch_kernels)


def _adapters_of_a_layer(recipe: Recipe, sharding: Sharding) -> int:
    """The matrix on the side where its layer is split is split likewise, and the other is whole."""
    peft = recipe.peft
    if not peft.is_on:
        return 0
    targets = (shape for name, shape in lora_targets(recipe.model).items() if name in (peft.targets or ()))
    return peft.rank * sum(int(width) for shape in targets for width in shape.local_widths(sharding))


class _ParameterCounter:
    """Counts one device's part of each module, given the ranks that share it."""

    def __init__(self, model: Model, vocab_size: int, sharding: Sharding) -> None:
        self._model, self._vocab_size, self._sharding = model, vocab_size, sharding
        self._linears = linears = linear_layers(model)
        self._hidden_norm = self._norm(model.hidden_size)
        common = self._block(linears.attention) + self._qk_norms() + 2 * self._hidden_norm
        self._dense_layer = common + self._block(linears.mlp)
        experts = linears.routed_experts + linears.shared_experts
        self._moe_layer = common + self._block(linears.router + experts)

    def stage(self, stage: str, first_layer: int) -> int:
        model, layers = self._model, stage.count("t")
        count = self._layers(first_layer, layers)
        table = self._vocab_size * model.hidden_size // self._sharding.tensor
        has_embedding = "E" in stage or "m" in stage  # MTP layers keep a copy of it
        if has_embedding:
            count += table + stage.count("m") * self.mtp_layer()
        if "E" in stage:
            count += self._position_embeddings() + self._retrieval()
        # MTP layers read the decoder's output, so its last norm then stays with its last layer.
        has_last_layer = first_layer < first_layer + layers == model.layers
        if has_last_layer if model.mtp.layers else "L" in stage:
            count += self._head()
        if "L" in stage and not (model.tied_embeddings and has_embedding):
            count += table
        return count

    def mtp_layer(self) -> int:
        layer = self._layers(self._model.layers - 1, 1)
        return layer + 3 * self._hidden_norm + self._block(self._linears.mtp)

    def _layers(self, first: int, count: int) -> int:
        moe = self._model.moe
        dense = min(count, max(0, moe.dense_layers - first)) if moe.experts else count
        return dense * self._dense_layer + (count - dense) * self._moe_layer

    def _qk_norms(self) -> int:
        model, mla = self._model, self._model.mla
        if not model.qk_norm:
            return 0
        return self._norm(mla.q_rank + mla.kv_rank if mla.kv_rank else 2 * model.head_dim)

    def _position_embeddings(self) -> int:
        """Learned positions, and where the norms follow the blocks, token types and the embedding's norm."""
        model, hidden = self._model, self._model.hidden_size
        if not model.traits.has_learned_positions:
            return 0
        types_and_norm = BERT_TOKEN_TYPES * hidden + self._hidden_norm if model.is_post_norm else 0
        return model.bert.max_positions * hidden + types_and_norm

    def _retrieval(self) -> int:
        """RETRO's encoder, and the cross-attention on both sides."""
        retro, norm = self._model.retro, self._hidden_norm
        if not self._model.traits.has_retrieval:
            return 0
        encoder = retro.encoder_layers * self._layers(0, 1) + norm
        chunk_norm = norm if retro.encoder_cross_attention else 0
        count = len(retro.encoder_cross_attention) + len(retro.decoder_cross_attention)
        return encoder + chunk_norm + count * (norm + self._block(self._linears.cross_attention))

    def _head(self) -> int:
        """All of the last stage but its layers and the output layer's matrix."""
        model, linears = self._model, self._linears
        count = self._block(linears.lm_head + linears.sentence_head)
        if model.traits.is_masked_lm:  # the head's own norm, and the output layer's bias
            count += self._hidden_norm + self._vocab_size // self._sharding.tensor
        return count if model.is_post_norm else count + self._hidden_norm

    def _block(self, block: Block) -> int:
        return sum(shape.local_parameters(self._sharding) for shape in block)

    def _norm(self, width: int) -> int:
        return width * (2 if self._model.norm == "layernorm" else 1)
