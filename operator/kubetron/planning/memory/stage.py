"""The activation memory of each pipeline stage, and the micro-batches in flight in each schedule."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import batched

from kubetron.parallelism.grid import microbatches, padded_vocab_size, table_parameters
from kubetron.parallelism.pipeline import stages
from kubetron.planning.memory import layers, retrieval
from kubetron.planning.memory.shapes import FP32, ActivationMemory, Shapes
from kubetron.recipe.schema.spec import Recipe


def stage_activation_memory(shapes: Shapes) -> list[ActivationMemory]:
    """What each stage needs for one micro-batch."""
    if shapes.model.traits.has_retrieval:
        return [_retro(shapes)]
    model, first_half = shapes.model, layers.attention_block(shapes)
    dense = first_half + layers.mlp_block(shapes)
    moe = first_half + layers.moe_block(shapes) if model.moe.experts else dense

    @cache  # most stages are alike
    def cost_of(stage: str, dense_layers: int) -> ActivationMemory:
        body = [dense if number < dense_layers else moe for number in range(stage.count("t"))]
        modules = [_embedding(shapes) for _ in range(stage.count("E"))] + [_transformer_block(shapes, body)]
        modules += [_mtp_layer(shapes, moe) for _ in range(stage.count("m"))]
        return _in_turn(modules + [_loss(shapes) for _ in range(stage.count("L"))])

    costs, dense_layers = [], model.moe.dense_layers
    for stage in stages(shapes.recipe):
        costs.append(cost_of(stage, dense_layers))
        dense_layers = max(0, dense_layers - stage.count("t"))
    return costs


def in_flight(recipe: Recipe, rank: int) -> Iterator[tuple[list[int], int]]:
    """As each backward pass starts: how many micro-batches each chunk holds, and whose pass it is.

    It ends once the pattern has repeated.
    """
    ranks, chunks = recipe.parallelism.pipeline, recipe.parallelism.virtual_pipeline
    count = microbatches(recipe)
    if chunks == 1:
        yield [min(ranks - rank, count)], 0
        return
    group = recipe.megatron.transformer.get("microbatch_group_size_per_vp_stage", ranks)
    warm_up = 2 * (ranks - rank - 1) + (chunks - 1) * group
    warm_up += bool(recipe.communication.expert_overlap)  # so that paired passes do not depend on each other
    groups = range(0, min(count, warm_up // chunks + 3 * group), group)
    order = [chunk for first in groups for chunk in range(chunks) for _ in range(min(group, count - first))]
    held = [order[:warm_up].count(chunk) for chunk in range(chunks)]
    for done, mirrored in enumerate(order[: chunks * group]):
        if warm_up + done < len(order):
            held[order[warm_up + done]] += 1
        yield list(held), chunks - 1 - mirrored
        held[chunks - 1 - mirrored] -= 1


def _in_turn(modules: Iterable[ActivationMemory]) -> ActivationMemory:
    return sum(modules, ActivationMemory())


def _retro(shapes: Shapes) -> ActivationMemory:
    """RETRO's only stage. The encoder runs just before the first layer that reads it."""
    encoder, first = retrieval.neighbor_shapes(shapes), shapes.model.retro.decoder_cross_attention[0]
    decoder = _as_recomputed(shapes, retrieval.decoder_layers(shapes))
    encoding = [
        _embedding(encoder),
        _transformer_block(encoder, retrieval.encoder_layers(shapes)),
        retrieval.contexts(shapes),
    ]
    return _in_turn([_embedding(shapes), *decoder[:first], *encoding, *decoder[first:], _loss(shapes)])


def _transformer_block(shapes: Shapes, costs: list[ActivationMemory]) -> ActivationMemory:
    return _in_turn(_as_recomputed(shapes, costs))


def _as_recomputed(shapes: Shapes, costs: list[ActivationMemory]) -> list[ActivationMemory]:
    recompute, inputs = shapes.recipe.training.recompute, shapes.stream
    passthrough = shapes.recipe.megatron.transformer
    if passthrough.get("cpu_offloading") and passthrough.get("cpu_offloading_activations", True):
        on_host = passthrough.get("cpu_offloading_num_layers", 0)
        return [*(layer.recomputed(0) for layer in costs[:on_host]), *costs[on_host:]]
    if recompute.granularity != "full":
        return costs
    if passthrough.get("distribute_saved_activations"):
        inputs /= shapes.sizes.tensor
    count = recompute.layers or 1
    if recompute.method == "block":
        return [*(layer.recomputed(inputs) for layer in costs[:count]), *costs[count:]]
    return [_in_turn(group).recomputed(inputs) for group in batched(costs, count)]


def _embedding(shapes: Shapes) -> ActivationMemory:
    """The embedding. Its gradient is as large as its table, and a tied table's other one is added to it."""
    model = shapes.model
    kept = shapes.dropout(shapes.hidden, model.hidden_dropout)
    if model.is_post_norm:
        kept += shapes.norm(shapes.hidden)
    copies = 0 if shapes.recipe.peft.is_on else 1 + (model.tied_embeddings and shapes.sizes.pipeline == 1)
    return ActivationMemory(kept, scratch=copies * table_parameters(shapes.recipe) * shapes.width)


def _mtp_layer(shapes: Shapes, layer: ActivationMemory) -> ActivationMemory:
    recompute, norm = shapes.recipe.training.recompute, shapes.norm(shapes.hidden)
    cost = ActivationMemory(2 * norm + shapes.linear(2 * shapes.hidden)) + layer + ActivationMemory(norm)
    if recompute.granularity == "full" and recompute.method != "block":
        cost = cost.recomputed(2 * shapes.stream)
    return _embedding(shapes) + cost


def _loss(shapes: Shapes) -> ActivationMemory:
    """The last norm, the output layer and the loss. The gradient of the logits is written over them."""
    model, recipe, heads = shapes.model, shapes.recipe, 1 + shapes.model.mtp.layers
    kept = shapes.norm(shapes.hidden) + heads * shapes.stream * (not recipe.peft.is_on)
    elements = heads * shapes.split(padded_vocab_size(recipe))
    logits = elements * shapes.width
    scratch = heads * shapes.tokens * model.hidden_size * shapes.width
    scratch += shapes.weight_gradient(table_parameters(shapes.recipe))
    if model.traits.is_masked_lm:  # a dense layer, its GELU and a norm come first, and a bias after
        kept += 2 * shapes.stream + shapes.norm(shapes.hidden) * (not model.is_post_norm)
        scratch = max(scratch, logits)
    if recipe.megatron.transformer.get("cross_entropy_loss_fusion"):  # Megatron's, which keeps them in fp32
        logits, scratch = elements * FP32, max(scratch, logits)
    return ActivationMemory(kept, logits=logits, scratch=scratch)
