"""The arithmetic that a model asks for, whatever the layout and the kernels: the numerator of MFU."""

from kubetron.planning.hardware import GPUS
from kubetron.recipe.schema.finetune import adaptable
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe

ATTENTION = ("linear_q", "linear_kv", "linear_proj")


def model_flops(recipe: Recipe) -> float:
    """Of a step: both passes of every product, with the causal half of attention, and nothing recomputed."""
    model, peft, length = recipe.model, recipe.peft, recipe.training.sequence_length
    layers = model.layers + model.mtp.layers
    weights = layers * _attention_weights(model) + _feed_forward_weights(model) + _head_weights(model)
    scores = layers * _score_width(model) * (length / 2 if model.traits.is_causal else length)
    if model.traits.has_retrieval:
        more_weights, more_scores = _retrieval(model, length)
        weights, scores = weights + more_weights, scores + more_scores
    adapted = [sum(widths) for name, widths in adaptable(model).items() if name in (peft.targets or ())]
    # A frozen weight has no gradient, which saves one product in three.
    each = 4 * weights + 6 * model.layers * peft.rank * sum(adapted) if peft.is_on else 6 * weights
    return (each + 6 * scores) * length * recipe.training.global_batch_size


def mfu(recipe: Recipe, gpu: str, step_seconds: float) -> float:
    """Against the dense bf16 peak at every precision, so that runs compare."""
    return model_flops(recipe) / (step_seconds * recipe.resources.devices * GPUS[gpu].rates.tflops * 1e12)


def _attention_weights(model: Model) -> float:
    matrices = adaptable(model).items()
    return sum(inputs * outputs for name, (inputs, outputs) in matrices if name.startswith(ATTENTION))


def _score_width(model: Model) -> int:
    """Multiplications for a query and a key, in all heads."""
    mla = model.mla
    rest = mla.rope_head_dim + mla.value_head_dim if mla.kv_rank else model.head_dim
    return model.attention_heads * (model.head_dim + rest)


def _block_weights(model: Model, columns: int) -> float:
    return (model.gates + 1) * model.hidden_size * columns


def _feed_forward_weights(model: Model) -> float:
    """Those that one token meets."""
    moe, layers = model.moe, model.layers + model.mtp.layers
    dense = min(moe.dense_layers, model.layers) if moe.experts else layers
    experts = _block_weights(model, moe.top_k * moe.ffn_hidden_size + moe.shared_ffn_hidden_size)
    sparse = experts + moe.experts * model.hidden_size
    return dense * _block_weights(model, model.ffn_hidden_size) + (layers - dense) * sparse


def _head_weights(model: Model) -> float:
    hidden, predictors = model.hidden_size, model.mtp.layers
    squares = 2 * predictors + model.traits.is_masked_lm
    return (1 + predictors) * hidden * model.vocab_size + squares * hidden * hidden


def _retrieval(model: Model, length: int) -> tuple[float, float]:
    """The weights and scores of the encoder and of cross-attention, for each of the decoder's tokens."""
    retro = model.retro
    retrieved = retro.retrieved_tokens(length) / length
    inwards, outwards = len(retro.decoder_cross_attention), len(retro.encoder_cross_attention)
    layer = _attention_weights(model) + _block_weights(model, model.ffn_hidden_size)
    # Queries and outputs are projected on one side, keys and values on the other.
    crossing = (1 + retrieved) * model.hidden_size * _score_width(model)
    keys: float = inwards * retro.neighbors * retro.neighbor_length
    keys += retrieved * (retro.encoder_layers * retro.neighbor_length + outwards * retro.chunk_size)
    return retrieved * retro.encoder_layers * layer + (inwards + outwards) * crossing, keys * _score_width(
        model
    )
