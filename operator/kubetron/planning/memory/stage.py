"""The activation memory of each pipeline stage, and the micro-batches in flight.

What each stage of the pipeline costs one micro-batch.

Which micro-batches a pipeline rank holds at once, under Megatron's two schedules.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import batched

from kubetron.parallelism.grid import microbatches, padded_vocab_size, table_parameters
from kubetron.parallelism.pipeline import stages
from kubetron.planning.memory import layers
from kubetron.planning.memory.layers import attention
from kubetron.planning.memory.shapes import FP32, Cost, Shapes
from kubetron.recipe.schema.spec import Recipe


def stage_costs(shapes: Shapes) -> list[Cost]:
    if shapes.model.traits.has_retrieval:
        return [_retro(shapes)]
    model, first_half = shapes.model, attention(shapes)
    dense = first_half + layers.dense(shapes)
    sparse = first_half + layers.with_experts(shapes) if model.moe.experts else dense

    @cache  # most stages are alike
    def cost_of(parts: str, dense_layers: int) -> Cost:
        layers = [dense if number < dense_layers else sparse for number in range(parts.count("t"))]
        stretches = [_embedding(shapes) for _ in range(parts.count("E"))] + [_block(shapes, layers)]
        stretches += [_prediction_layer(shapes, sparse) for _ in range(parts.count("m"))]
        return _in_turn(stretches + [_loss(shapes) for _ in range(parts.count("L"))])

    costs, dense_layers = [], model.moe.dense_layers
    for parts in stages(shapes.recipe):
        costs.append(cost_of(parts, dense_layers))
        dense_layers = max(0, dense_layers - parts.count("t"))
    return costs


def _in_turn(stretches: Iterable[Cost]) -> Cost:
    return sum(stretches, Cost())


def _retro(shapes: Shapes) -> Cost:
    """The encoder runs just before the first layer that reads it."""
    encoder, first = layers.of_neighbors(shapes), shapes.model.retro.decoder_cross_attention[0]
    decoder = _as_recomputed(shapes, layers.decoder_layers(shapes))
    encoding = [
        _embedding(encoder),
        _block(encoder, layers.encoder_layers(shapes)),
        layers.contexts(shapes),
    ]
    return _in_turn([_embedding(shapes), *decoder[:first], *encoding, *decoder[first:], _loss(shapes)])


def _block(shapes: Shapes, layers: list[Cost]) -> Cost:
    return _in_turn(_as_recomputed(shapes, layers))


def _as_recomputed(shapes: Shapes, layers: list[Cost]) -> list[Cost]:
    recompute, inputs = shapes.recipe.training.recompute, shapes.stream
    tuning = shapes.recipe.megatron.transformer
    if tuning.get("cpu_offloading") and tuning.get("cpu_offloading_activations", True):
        on_host = tuning.get("cpu_offloading_num_layers", 0)
        return [*(layer.recomputed(0) for layer in layers[:on_host]), *layers[on_host:]]
    if recompute.granularity != "full":
        return layers
    if tuning.get("distribute_saved_activations"):
        inputs /= shapes.sizes.tensor
    count = recompute.layers or 1
    if recompute.method == "block":
        return [*(layer.recomputed(inputs) for layer in layers[:count]), *layers[count:]]
    return [_in_turn(group).recomputed(inputs) for group in batched(layers, count)]


def _embedding(shapes: Shapes) -> Cost:
    """Its gradient is as large as the table. A tied table's other gradient is added to it."""
    model = shapes.model
    kept = shapes.dropout(shapes.hidden, model.hidden_dropout)
    if model.is_post_norm:
        kept += shapes.norm(shapes.hidden)
    copies = 0 if shapes.recipe.peft.is_on else 1 + (model.tied_embeddings and shapes.sizes.pipeline == 1)
    return Cost(kept, scratch=copies * table_parameters(shapes.recipe) * shapes.width)


def _prediction_layer(shapes: Shapes, layer: Cost) -> Cost:
    recompute, norm = shapes.recipe.training.recompute, shapes.norm(shapes.hidden)
    cost = Cost(2 * norm + shapes.linear(2 * shapes.hidden)) + layer + Cost(norm)
    if recompute.granularity == "full" and recompute.method != "block":
        cost = cost.recomputed(2 * shapes.stream)
    return _embedding(shapes) + cost


def _loss(shapes: Shapes) -> Cost:
    """The gradient of the logits is written over them."""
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
    return Cost(kept, logits=logits, scratch=scratch)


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
    groups = range(0, min(count, warm_up // chunks + 3 * group), group)
    order = [chunk for first in groups for chunk in range(chunks) for _ in range(min(group, count - first))]
    held = [order[:warm_up].count(chunk) for chunk in range(chunks)]
    for done, mirrored in enumerate(order[: chunks * group]):
        if warm_up + done < len(order):
            held[order[warm_up + done]] += 1
        yield list(held), chunks - 1 - mirrored
        held[chunks - 1 - mirrored] -= 1
