"""What RETRO adds to a decoder's layers: attention to the neighbors, and the layers of their encoder."""

from kubetron.planning.memory import feed_forward
from kubetron.planning.memory.attention import attention
from kubetron.planning.memory.cost import Cost
from kubetron.planning.memory.shapes import FP32, Shapes


def decoder_layers(shapes: Shapes) -> list[Cost]:
    retro = shapes.model.retro
    reader = _cross_attention(shapes, of_neighbors(shapes), retro.neighbors * retro.neighbor_length)
    return _layers(shapes, attention(shapes), reader, shapes.model.layers, retro.decoder_cross_attention)


def encoder_layers(shapes: Shapes) -> list[Cost]:
    retro, encoder = shapes.model.retro, of_neighbors(shapes)
    reader = _cross_attention(encoder, shapes, retro.chunk_size)
    return _layers(
        encoder, _self_attention(encoder), reader, retro.encoder_layers, retro.encoder_cross_attention
    )


def contexts(shapes: Shapes) -> Cost:
    """The two norms whose results the cross-attentions read. Their gradients gather meanwhile."""
    encoder = of_neighbors(shapes)
    sides = [encoder, *[shapes] * bool(shapes.model.retro.encoder_cross_attention)]
    return Cost(sum(side.norm(side.hidden) + side.stream for side in sides), scratch=encoder.stream)


def of_neighbors(shapes: Shapes) -> Shapes:
    return Shapes(shapes.recipe, shapes.model.retro.retrieved_tokens(shapes.recipe.training.sequence_length))


def _layers(shapes: Shapes, first_half: Cost, reader: Cost, count: int, readers: list[int]) -> list[Cost]:
    second_half = feed_forward.dense(shapes)
    plain, reading = first_half + second_half, first_half + reader + second_half
    return [reading if index in readers else plain for index in range(count)]


def _self_attention(shapes: Shapes) -> Cost:
    model = shapes.model
    queries = shapes.split(model.attention_heads * model.head_dim)
    # Unless they are copied for each head, the values are a view that keeps the queries and keys too.
    beside = 2 * queries * (model.kv_heads == model.attention_heads)
    core = _core(shapes, queries, model.retro.neighbor_length, beside)
    if shapes.recomputes("core_attn"):
        core = core.recomputed((3 * queries + beside) * shapes.width)
    return _with_projections(shapes, core)


def _cross_attention(shapes: Shapes, source: Shapes, span: int) -> Cost:
    keys = source.split(shapes.model.attention_heads * shapes.model.head_dim)
    return _with_projections(shapes, _core(shapes, keys, span, beside=keys))


def _with_projections(shapes: Shapes, core: Cost) -> Cost:
    model = shapes.model
    outputs = shapes.split(model.attention_heads * model.head_dim) * shapes.width
    before = Cost(shapes.norm(shapes.hidden) + shapes.stream)
    return before + core + Cost(outputs + shapes.dropout(shapes.hidden, model.hidden_dropout))


def _core(shapes: Shapes, keys: float, span: int, beside: float) -> Cost:
    """torch's attention, under both sets of kernels. Each query sees `span` keys."""
    model = shapes.model
    queries, rows = shapes.split(model.attention_heads * model.head_dim), shapes.split(model.attention_heads)
    if model.attention_dropout and not shapes.on_gpu:  # which has no kernel for it
        return Cost((queries + 2 * keys + 3 * rows * span) * FP32)
    gradients = (2 * queries + 2 * keys) * shapes.width + queries * FP32
    return Cost((2 * queries + 2 * keys + beside) * shapes.width + rows * FP32, scratch=gradients)
