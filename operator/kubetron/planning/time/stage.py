"""What each stage of the pipeline costs one micro-batch."""

from kubetron.parallelism.grid import padded_vocab_size, table_parameters
from kubetron.parallelism.pipeline import stages
from kubetron.planning.memory.shapes import FP32
from kubetron.planning.time import layers
from kubetron.planning.time.device import Device, Work
from kubetron.planning.time.layers import activation, cross_attention, linear, norm, self_attention

SCHEDULE_LAUNCHES = 10  # the sends and receives of a stage, and the start of its backward pass
SHARPNESS = 4  # of the turn from waiting for the GPU to waiting for the host


def stage_works(device: Device) -> list[Work]:
    """Stages that are alike share one object."""
    model, recipe, sizes = device.model, device.recipe, device.sizes
    dense = sparse = device.once(_dense_layer)
    if model.moe.experts:
        sparse = device.once(_sparse_layer, sizes.expert, sizes.expert_tensor)
    known: dict[tuple[str, int], Work] = {}
    works, first = [], 0
    for parts in stages(recipe):
        count = parts.count("t")
        plain = min(count, max(0, model.moe.dense_layers - first))
        key = parts, plain
        if key not in known:
            work = _layers(device, dense, plain, sparse, count - plain) + Work(launches=SCHEDULE_LAUNCHES)
            if model.traits.has_retrieval:
                work += _retrieval(device)
            known[key] = _paced_by_host(device, work + _ends(device, parts, sparse))
        works.append(known[key])
        first += count
    return works


def output_layer(device: Device) -> Work:
    """It stays in 16 bits under FP8."""
    columns = padded_vocab_size(device.recipe) / device.sizes.tensor
    hidden = device.model.hidden_size
    return device.matrix(device.tokens, hidden, columns, fp8=False, is_trained=not device.is_frozen)


def _attention(device: Device) -> Work:
    length = device.recipe.training.sequence_length
    return self_attention(device, device.tokens, length, is_causal=device.model.traits.is_causal)


def _dense_layer(device: Device) -> Work:
    return device.once(_attention) + layers.dense(device, device.tokens)


def _sparse_layer(device: Device) -> Work:
    return device.once(_attention) + layers.with_experts(device)


def _recomputed_layers(device: Device, count: int) -> int:
    """How many of a stage's layers, from its first on."""
    recompute = device.recipe.training.recompute
    if recompute.granularity != "full":
        return 0
    return min(count, recompute.layers or 1) if recompute.method == "block" else count


def _layers(device: Device, dense: Work, plain: int, sparse: Work, others: int) -> Work:
    work, again = dense * plain + sparse * others, _recomputed_layers(device, plain + others)
    if not again:
        return work
    repeated = dense * min(again, plain) + sparse * max(0, again - plain)
    return work + Work(recompute=repeated.forward, launches=repeated.launches / 3)


def _retrieval(device: Device) -> Work:
    """RETRO's encoder and cross-attention. It has no pipeline."""
    model, retro, length = device.model, device.model.retro, device.recipe.training.sequence_length
    retrieved = device.tokens * retro.retrieved_tokens(length) / length
    layer = self_attention(device, retrieved, retro.neighbor_length, is_causal=False)
    layer += layers.dense(device, retrieved)
    to_chunk = cross_attention(device, retrieved, device.tokens, retro.chunk_size)
    to_neighbors = cross_attention(device, device.tokens, retrieved, retro.neighbors * retro.neighbor_length)
    work = device.pointwise(retrieved * model.hidden_size, 4, 7, kernels=3)  # their embedding and last norm
    for block, numbers, depth in (
        (layer, range(retro.encoder_layers), retro.encoder_layers),
        (to_chunk, retro.encoder_cross_attention, retro.encoder_layers),
        (to_neighbors, retro.decoder_cross_attention, model.layers),
    ):
        again = sum(number < _recomputed_layers(device, depth) for number in numbers)
        work += block.recomputed() * again + block * (len(numbers) - again)
    return work


def _ends(device: Device, parts: str, layer: Work) -> Work:
    """The embedding, prediction layers and the loss. A stage holds a table once, however often it is used."""
    model, predictors = device.model, parts.count("m")
    lookups, losses = ("E" in parts) + predictors, ("L" in parts) * (1 + model.mtp.layers)
    if not lookups and not losses:
        return Work()
    table = table_parameters(device.recipe)
    work = device.once(_embedding) * lookups + device.once(_loss) * losses
    tables = bool(lookups) + bool(losses) - bool(lookups and losses and model.tied_embeddings)
    work.held, work.trained = tables * table, tables * table * (not device.is_frozen)
    if predictors:
        again = _recomputed_layers(device, 1) > 0 and device.recipe.training.recompute.method != "block"
        work += (device.once(_joining) + layer).recomputed(again) * predictors
    return work


def _joining(device: Device) -> Work:
    """Of the decoder's output and the next token's embedding, before a prediction layer."""
    (projection,) = device.linears.mtp
    return norm(device, device.hidden) * 2 + linear(device, projection, device.tokens)


def _embedding(device: Device) -> Work:
    """Its gradient is a whole table, which is zeroed, filled and added to the buffer."""
    widths = 2 * (device.width + device.volumes.gradient_width)
    gradient = table_parameters(device.recipe) * widths * (not device.is_frozen)
    looked_up = device.volumes.activations
    traffic = device.network.ring("tensor", 2 * looked_up)
    return device.moving(4 * looked_up, gradient, kernels=4) + Work(tensor=traffic, forward=traffic / 2)


def _loss(device: Device) -> Work:
    model, logits = device.model, device.split(padded_vocab_size(device.recipe))
    work = norm(device, device.hidden) + output_layer(device)
    if device.tuning.get("cross_entropy_loss_fusion"):  # Megatron's, which keeps them in fp32
        work += device.moving(
            logits * (device.width + 4 * FP32), logits * (device.width + 2 * FP32), kernels=6
        )
    else:
        work += device.pointwise(logits, 2, 2, kernels=4)
    if model.traits.is_masked_lm:  # a dense layer, its GELU and a norm come first, and a bias after
        work += linear(device, device.linears.lm_head[0], device.own_tokens)
        work += (
            activation(device, device.hidden) + norm(device, device.hidden) + device.pointwise(logits, 2, 1)
        )
    traffic = device.network.ring("tensor", device.volumes.activations, calls=2)
    return work + Work(tensor=2 * traffic, forward=traffic)


def _paced_by_host(device: Device, work: Work) -> Work:
    """The host runs ahead of the GPU, so the slower sets the pace. Kernels differ, which blurs that."""
    seconds, launching = work.seconds, work.launches * device.constants.launch_seconds
    waiting = (seconds**SHARPNESS + launching**SHARPNESS) ** (1 / SHARPNESS) - seconds
    return work + Work(host=waiting, forward=waiting * work.forward / seconds if seconds else 0)
