"""Counts parameters as Megatron builds them."""

from kubetron.parallelism.grid import padded_vocab_size
from kubetron.parallelism.pipeline import model_parts, stages_of_rank
from kubetron.recipe.model import Model
from kubetron.recipe.spec import Recipe


def total_parameters(recipe: Recipe) -> int:
    """As model cards count them: with the vocabulary unpadded."""
    return _count(recipe.model, model_parts(recipe), recipe.model.vocab_size, tensor=1)


def rank_parameters(recipe: Recipe, pipeline_rank: int) -> int:
    """What one device of that pipeline rank holds."""
    stages = stages_of_rank(recipe, pipeline_rank)
    return _count(recipe.model, "".join(stages), padded_vocab_size(recipe), recipe.parallelism.tensor)


def _count(model: Model, parts: str, vocab_size: int, tensor: int) -> int:
    embedding = vocab_size * model.hidden_size // tensor
    # A tied output layer on another rank than the embedding is a copy of it.
    output = 0 if model.tied_embeddings and "E" in parts else embedding
    sizes = {"E": embedding, "t": _layer(model, tensor), "L": _norm(model) + output}
    return sum(size * parts.count(part) for part, size in sizes.items())


def _layer(model: Model, tensor: int) -> int:
    attention = 2 * (model.attention_heads + model.kv_heads) * model.head_dim
    feed_forward = (3 if model.activation == "swiglu" else 2) * model.ffn_hidden_size
    return model.hidden_size * (attention + feed_forward) // tensor + 2 * _norm(model)


def _norm(model: Model) -> int:
    return model.hidden_size * (2 if model.norm == "layernorm" else 1)
