"""What each stage of the pipeline costs one micro-batch."""

from kubetron.parallelism.grid import microbatches, padded_vocab_size, table_parameters
from kubetron.parallelism.pipeline import stages
from kubetron.planning.memory.shapes import FP32
from kubetron.planning.time import experts, layers
from kubetron.planning.time.device import DeviceCosts, Work
from kubetron.planning.time.layers import activation, cross_attention, linear, norm, self_attention

SCHEDULE_LAUNCHES = 10  # the sends and receives of a stage, and the start of its backward pass
SHARPNESS = 4  # of the turn from waiting for the GPU to waiting for the host


def stage_times(device: DeviceCosts) -> list[Work]:
    """What each stage costs one micro-batch. Stages that are alike share one object."""
    model, recipe, sizes = device.model, device.recipe, device.sizes
    dense = moe = device.once(_dense_layer)
    if model.moe.experts:
        moe = device.once(_moe_layer, sizes.expert, sizes.expert_tensor)
    known: dict[tuple[str, int], Work] = {}
    works, first = [], 0
    for stage in stages(recipe):
        count = stage.count("t")
        dense_count = min(count, max(0, model.moe.dense_layers - first))
        key = stage, dense_count
        if key not in known:
            work = _layers(device, dense, dense_count, moe, count - dense_count)
            work.launches += SCHEDULE_LAUNCHES
            if model.traits.has_retrieval:
                work += _retrieval(device)
            work = _with_expert_overlap(device, work + _embedding_and_loss(device, stage, moe))
            known[key] = _paced_by_host(device, work)
        works.append(known[key])
        first += count
    return works


def output_layer(device: DeviceCosts) -> Work:
    """The product that gives the logits. It stays in 16 bits under FP8."""
    columns = padded_vocab_size(device.recipe) / device.sizes.tensor
    hidden = device.model.hidden_size
    return device.matrix(device.tokens, hidden, columns, fp8=False, is_trained=not device.is_frozen)


def _attention(device: DeviceCosts) -> Work:
    length = device.recipe.training.sequence_length
    work = self_attention(device, device.tokens, length, is_causal=device.model.traits.is_causal)
    return device.launched(work, "attn")


def _dense_layer(device: DeviceCosts) -> Work:
    return device.once(_attention) + layers.mlp_block(device, device.tokens)


def _moe_layer(device: DeviceCosts) -> Work:
    return device.once(_attention) + experts.moe_block(device)


def _recomputed_layers(device: DeviceCosts, count: int) -> int:
    """How many of a stage's `count` layers are recomputed, from its first on."""
    recompute = device.recipe.training.recompute
    if recompute.granularity != "full":
        return 0
    return min(count, recompute.layers or 1) if recompute.method == "block" else count


def _layers(device: DeviceCosts, dense: Work, dense_count: int, moe: Work, moe_count: int) -> Work:
    work = moe * moe_count
    if dense_count:
        work += dense * dense_count
    again = _recomputed_layers(device, dense_count + moe_count)
    if not again:
        return work
    repeated = dense * min(again, dense_count) + moe * max(0, again - dense_count)
    return work + Work(recompute=repeated.forward, launches=repeated.launches / 3)


def _retrieval(device: DeviceCosts) -> Work:
    """RETRO's encoder and cross-attention. It has no pipeline."""
    model, retro, length = device.model, device.model.retro, device.recipe.training.sequence_length
    retrieved = device.tokens * retro.retrieved_tokens(length) / length
    layer = self_attention(device, retrieved, retro.neighbor_length, is_causal=False)
    layer += layers.mlp_block(device, retrieved)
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


def _embedding_and_loss(device: DeviceCosts, stage: str, layer: Work) -> Work:
    """The embedding, MTP layers and the loss. A stage holds a table once, however often it is used."""
    model, mtp_layers = device.model, stage.count("m")
    lookups, losses = ("E" in stage) + mtp_layers, ("L" in stage) * (1 + model.mtp.layers)
    if not lookups and not losses:
        return Work()
    table = table_parameters(device.recipe)
    work = device.once(_embedding) * lookups + device.once(_loss) * losses
    tables = bool(lookups) + bool(losses) - bool(lookups and losses and model.tied_embeddings)
    work.held, work.trained = tables * table, tables * table * (not device.is_frozen)
    if mtp_layers:
        again = _recomputed_layers(device, 1) > 0 and device.recipe.training.recompute.method != "block"
        work += (device.once(_mtp_projection) + layer).recomputed(again) * mtp_layers
    return work


def _mtp_projection(device: DeviceCosts) -> Work:
    """Joins the decoder's output and the next token's embedding, before an MTP layer."""
    (projection,) = device.linears.mtp
    return norm(device, device.hidden) * 2 + linear(device, projection, device.tokens)


def _embedding(device: DeviceCosts) -> Work:
    """The lookup. Its gradient is a whole table, which is zeroed, filled and added to the buffer."""
    widths = 2 * (device.width + device.messages.gradient_width)
    gradient = table_parameters(device.recipe) * widths * (not device.is_frozen)
    looked_up = device.messages.activations
    traffic = device.network.ring("tensor", 2 * looked_up)
    return device.moving(4 * looked_up, gradient, kernels=4) + Work(tensor=traffic, forward=traffic / 2)


def _loss(device: DeviceCosts) -> Work:
    model, logits = device.model, device.split(padded_vocab_size(device.recipe))
    work = norm(device, device.hidden) + output_layer(device)
    if device.passthrough.get("cross_entropy_loss_fusion"):  # Megatron's, which keeps them in fp32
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
    traffic = device.network.ring("tensor", device.messages.activations, calls=2)
    return work + Work(tensor=2 * traffic, forward=traffic)


def _with_expert_overlap(device: DeviceCosts, work: Work) -> Work:
    """A forward pass is paired with another micro-batch's backward pass. Each hides the other's traffic.

    The passes that fill and drain the pipeline have no partner.
    """
    if not (device.recipe.communication.expert_overlap and work.expert):
        return work
    alone = min(1, device.sizes.pipeline / max(1, microbatches(device.recipe)))
    beside = work.seconds - work.expert
    hidden = (1 - alone) * (work.expert - device.overlapped(work.expert, beside))
    return work + Work(expert=-hidden, forward=-hidden / 2)


def _paced_by_host(device: DeviceCosts, work: Work) -> Work:
    """The host runs ahead of the GPU, so the slower sets the pace.

    Where it waits for the experts' counts, it cannot spend a backward pass's lead on the forward pass, which
    has as many kernels and half the work.
    """
    if device.is_one_graph or not work.seconds:
        return work
    launching = work.launches * device.constants.launch_seconds
    if experts.waits_for_counts(device):
        forward = _waiting(work.forward, launching / 2)
        return work + Work(
            host=forward + _waiting(work.seconds - work.forward, launching / 2), forward=forward
        )
    waiting = _waiting(work.seconds, launching)
    return work + Work(host=waiting, forward=waiting * work.forward / work.seconds)


def _waiting(computing: float, launching: float) -> float:
    """How long the GPU waits for the host. Kernels differ, which blurs the turn between the limits."""
    return float((computing**SHARPNESS + launching**SHARPNESS) ** (1 / SHARPNESS) - computing)
