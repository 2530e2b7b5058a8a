"""What RETRO adds to a decoder's layers: attention to the neighbors, and the layers of their encoder."""

from kubetron.planning.memory import feed_forward
from kubetron.planning.memory.attention import attention
from kubetron.planning.memory.cost import Cost
from kubetron.planning.memory.shapes import FP32, Shapes


def decoder_layers(shapes: Shapes) -> list[Cost]:
    retro = shapes.model.retro
    core = _core(
        shapes, of_neighbors(shapes), retro.neighbors * retro.neighbor_length, are_values_a_view=True
    )
    reader = _with_projections(shapes, core, copies=True)
    return _layers(shapes, attention(shapes), reader, shapes.model.layers, retro.decoder_cross_attention)


def encoder_layers(shapes: Shapes) -> list[Cost]:
    retro, encoder = shapes.model.retro, of_neighbors(shapes)
    core, is_recomputed = _core(encoder, encoder, retro.neighbor_length), shapes.recomputes("core_attn")
    core = core.recomputed(3 * _heads(encoder) * shapes.width) if is_recomputed else core
    first_half = _with_projections(encoder, core, copies=is_recomputed)
    reader = _with_projections(encoder, _core(encoder, shapes, retro.chunk_size), copies=False)
    return _layers(encoder, first_half, reader, retro.encoder_layers, retro.encoder_cross_attention)


def contexts(shapes: Shapes) -> Cost:
    """What the cross-attentions read: the encoder's last norm, and a second norm of the decoder's states."""
    encoder = of_neighbors(shapes)
    chunks = shapes.stream * bool(shapes.model.retro.encoder_cross_attention)
    return Cost(encoder.norm(encoder.hidden) + encoder.stream + chunks, scratch=encoder.stream)


def of_neighbors(shapes: Shapes) -> Shapes:
    return Shapes(shapes.recipe, shapes.model.retro.retrieved_tokens(shapes.recipe.training.sequence_length))


def _layers(shapes: Shapes, first_half: Cost, reader: Cost, count: int, readers: list[int]) -> list[Cost]:
    second_half = feed_forward.dense(shapes)
    plain, reading = first_half + second_half, first_half + reader + second_half
    return [reading if index in readers else plain for index in range(count)]


def _with_projections(shapes: Shapes, core: Cost, *, copies: bool) -> Cost:
    """`copies` says that the projection does not read the very tensor that the kernel keeps."""
    model = shapes.model
    # On a GPU, the kernel that takes a mask puts the batch first.
    is_copied = copies or shapes.on_gpu or model.attention_dropout > 0
    outputs = _heads(shapes) * shapes.width * is_copied
    before = Cost(shapes.norm(shapes.hidden) + shapes.stream)
    return before + core + Cost(outputs + shapes.dropout(shapes.hidden, model.hidden_dropout))


def _core(shapes: Shapes, source: Shapes, span: int, *, are_values_a_view: bool = False) -> Cost:
    """torch's attention, under both sets of kernels. Each query sees `span` of the source's keys."""
    queries, keys, rows = _heads(shapes), _heads(source), shapes.split(shapes.model.attention_heads)
    if shapes.model.attention_dropout and not shapes.on_gpu:  # which has no kernel for it
        return Cost((queries + 2 * keys + 3 * rows * span) * FP32)
    tensors = (2 * queries + 2 * keys) * shapes.width
    unturned_keys = keys * shapes.width * are_values_a_view
    return Cost(tensors + unturned_keys + rows * FP32, scratch=tensors + queries * FP32)


def _heads(shapes: Shapes) -> float:
    return shapes.split(shapes.model.attention_heads * shapes.model.head_dim)
