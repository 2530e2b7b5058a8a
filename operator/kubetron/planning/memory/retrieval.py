"""The activation memory that RETRO adds to a decoder: cross-attention, and the neighbors' encoder."""

from kubetron.planning.memory.layers import attention_block, mlp_block
from kubetron.planning.memory.shapes import FP32, ActivationMemory, Shapes


def decoder_layers(shapes: Shapes) -> list[ActivationMemory]:
    """Each layer of RETRO's decoder, some with cross-attention to the neighbors."""
    retro = shapes.model.retro
    core = _cross_attention_core(
        shapes, neighbor_shapes(shapes), retro.neighbors * retro.neighbor_length, are_values_a_view=True
    )
    reader = _with_projections(shapes, core, copies=True)
    return _layers(
        shapes, attention_block(shapes), reader, shapes.model.layers, retro.decoder_cross_attention
    )


def encoder_layers(shapes: Shapes) -> list[ActivationMemory]:
    """Each layer of RETRO's encoder, some with cross-attention to the chunk."""
    retro, encoder = shapes.model.retro, neighbor_shapes(shapes)
    core = _cross_attention_core(encoder, encoder, retro.neighbor_length)
    if is_recomputed := shapes.recomputes("core_attn"):
        core = core.recomputed(3 * _heads(encoder) * shapes.width)
    first_half = _with_projections(encoder, core, copies=is_recomputed)
    reader = _with_projections(
        encoder, _cross_attention_core(encoder, shapes, retro.chunk_size), copies=False
    )
    return _layers(encoder, first_half, reader, retro.encoder_layers, retro.encoder_cross_attention)


def contexts(shapes: Shapes) -> ActivationMemory:
    """What the cross-attentions read: the encoder's last norm, and a second norm of the decoder's states."""
    encoder = neighbor_shapes(shapes)
    chunks = shapes.stream * bool(shapes.model.retro.encoder_cross_attention)
    return ActivationMemory(encoder.norm(encoder.hidden) + encoder.stream + chunks, scratch=encoder.stream)


def neighbor_shapes(shapes: Shapes) -> Shapes:
    """The sizes of the encoder's tensors, which hold the neighbors' tokens."""
    return Shapes(shapes.recipe, shapes.model.retro.retrieved_tokens(shapes.recipe.training.sequence_length))


def _layers(
    shapes: Shapes, first_half: ActivationMemory, reader: ActivationMemory, count: int, readers: list[int]
) -> list[ActivationMemory]:
    second_half = mlp_block(shapes)
    plain, reading = first_half + second_half, first_half + reader + second_half
    return [reading if index in readers else plain for index in range(count)]


def _with_projections(shapes: Shapes, core: ActivationMemory, *, copies: bool) -> ActivationMemory:
    """`copies` says that the projection does not read the very tensor that the kernel keeps."""
    model = shapes.model
    # On a GPU, the kernel that takes a mask puts the batch first.
    is_copied = copies or shapes.on_gpu or model.attention_dropout > 0
    outputs = _heads(shapes) * shapes.width * is_copied
    before = ActivationMemory(shapes.norm(shapes.hidden) + shapes.stream)
    return before + core + ActivationMemory(outputs + shapes.dropout(shapes.hidden, model.hidden_dropout))


def _cross_attention_core(
    shapes: Shapes, source: Shapes, span: int, *, are_values_a_view: bool = False
) -> ActivationMemory:
    """torch's attention, under both sets of kernels. Each query sees `span` of the source's keys."""
    queries, keys, rows = _heads(shapes), _heads(source), shapes.split(shapes.model.attention_heads)
    if shapes.model.attention_dropout and not shapes.on_gpu:  # which has no kernel for it
        return ActivationMemory((queries + 2 * keys + 3 * rows * span) * FP32)
    tensors = (2 * queries + 2 * keys) * shapes.width
    unrotated_keys = keys * shapes.width * are_values_a_view
    return ActivationMemory(tensors + unrotated_keys + rows * FP32, scratch=tensors + queries * FP32)


def _heads(shapes: Shapes) -> float:
    return shapes.split(shapes.model.attention_heads * shapes.model.head_dim)
