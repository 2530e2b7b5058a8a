"""The FLOPs that a model asks for, whatever the layout and the kernels, and the MFU that follows."""

from math import exp

from kubetron.planning.hardware import GPUS, model_named
from kubetron.recipe.layers import LinearLayers, linear_layers, lora_targets, weights_in
from kubetron.recipe.schema.data import DOCUMENTS_IN_A_SEQUENCE
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe


def model_flops(recipe: Recipe) -> float:
    """The FLOPs of a step: both passes of every product, half of causal attention, and nothing recomputed."""
    model, peft, length = recipe.model, recipe.peft, recipe.training.sequence_length
    linears, layers = linear_layers(model), model.layers + model.mtp.layers
    weights: float = _active_weights(model, linears)
    scores = layers * _score_width(model) * (length / 2 if model.traits.is_causal else length)
    scores *= share_within_documents(recipe)
    if model.traits.has_retrieval:
        more_weights, more_scores = _retrieval(model, linears, length)
        weights, scores = weights + more_weights, scores + more_scores
    per_token = 6 * weights
    if peft.is_on:  # a frozen weight has no gradient, which saves one product in three
        targets = (shape for name, shape in lora_targets(model).items() if name in (peft.targets or ()))
        adapters = model.layers * peft.rank * sum(shape.inputs + shape.outputs for shape in targets)
        per_token = 4 * weights + 6 * adapters
    return (per_token + 6 * scores) * length * recipe.training.global_batch_size


def share_within_documents(recipe: Recipe) -> float:
    """The share of causal attention's scores that `data.documentMask` leaves, for the assumed documents.

    Two tokens that are a share x of the sequence apart are in one document with the chance exp(-count x).
    """
    count = DOCUMENTS_IN_A_SEQUENCE
    return 2 * (count - 1 + exp(-count)) / count**2 if recipe.data.document_mask else 1


def mfu(recipe: Recipe, gpu: str, step_seconds: float) -> float:
    """Model FLOPs utilization, against the dense bf16 peak at every precision, so that runs compare."""
    return model_flops(recipe) / (step_seconds * recipe.resources.devices * GPUS[gpu].rates.tflops * 1e12)


def measured_mfu(recipe: Recipe, gpu_name: str, tokens_per_second: float) -> float | None:
    """The MFU on the GPU of that driver's name, if it is known. By tokens, since examples may be short."""
    gpu, training = model_named(gpu_name), recipe.training
    seconds = training.global_batch_size * training.sequence_length / tokens_per_second
    return mfu(recipe, gpu, seconds) if gpu else None


def _active_weights(model: Model, linears: LinearLayers) -> int:
    """The weights that one token is multiplied by."""
    moe, mtp_layers, layers = model.moe, model.mtp.layers, model.layers + model.mtp.layers
    dense_layers = min(moe.dense_layers, model.layers) if moe.experts else layers
    experts = moe.top_k * weights_in(linears.routed_experts) + weights_in(linears.shared_experts)
    return (
        layers * weights_in(linears.attention)
        + dense_layers * weights_in(linears.mlp)
        + (layers - dense_layers) * (weights_in(linears.router) + experts)
        + mtp_layers * weights_in(linears.mtp)
        + weights_in(linears.lm_head)
        + (1 + mtp_layers) * model.hidden_size * model.vocab_size
    )


def _score_width(model: Model) -> int:
    """Multiplications for a query and a key, in all heads."""
    return model.attention_heads * (model.key_head_dim + model.value_head_dim)


def _retrieval(model: Model, linears: LinearLayers, length: int) -> tuple[float, float]:
    """The weights and scores of the encoder and of cross-attention, for each of the decoder's tokens."""
    retro = model.retro
    retrieved = retro.retrieved_tokens(length) / length
    in_decoder, in_encoder = len(retro.decoder_cross_attention), len(retro.encoder_cross_attention)
    encoder = retrieved * retro.encoder_layers * weights_in(linears.attention + linears.mlp)
    # Queries and outputs are projected on one side, and keys and values, which are as many, on the other.
    cross_attention = (1 + retrieved) * weights_in(linears.cross_attention) / 2
    keys: float = in_decoder * retro.neighbors * retro.neighbor_length
    keys += retrieved * (retro.encoder_layers * retro.neighbor_length + in_encoder * retro.chunk_size)
    return encoder + (in_decoder + in_encoder) * cross_attention, keys * _score_width(model)
