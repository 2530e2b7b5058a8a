"""Whether a model's config and weights are those of a recipe's `model`."""

import re
from collections.abc import Iterator, Sequence

from kubetron.huggingface.architectures import bert, decoder
from kubetron.huggingface.config import Architecture, mismatches
from kubetron.huggingface.tensors import Fused
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.huggingface.weights import SCALE_SUFFIX, Weights

MAX_LISTED = 6
# Buffers that old releases of transformers saved, and copies of tied weights.
UNUSED = (SCALE_SUFFIX, ".inv_freq", ".position_ids", "decoder.bias", decoder.OUTPUT, bert.OUTPUT)


def config_differences(theirs: Architecture, recipe: Recipe) -> list[str]:
    return [
        *(
            f"model.{path} is {there} there and {here} here"
            for path, there, here in mismatches(theirs.model, recipe.model)
        ),
        *(f"it has {setting}, which Kubetron lacks" for setting in theirs.unsupported),
        *(f"megatron.transformer.{name} is only set here" for name in recipe.megatron.architecture()),
    ]


def fitting_rows(tensor: Fused, name: str, stored: tuple[int, ...] | None) -> int:
    """All or none, but of another vocabulary the tokens that both have."""
    wanted = tensor.shape_of(name)
    if stored and tensor.is_vocabulary and stored[1:] == wanted[1:]:
        return min(stored[0], wanted[0])
    return wanted[0] if stored == wanted else 0


def unmatched(model: Model, shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """Our tensors that their files cannot wholly fill, each with the reason."""
    return {
        name: f"{name} is {list(shapes[name])} there and {list(tensor.shape_of(name))} here"
        if name in shapes
        else f"{name} is missing"
        for tensor in decoder.tensors_of(model).values()
        for name in tensor.parts
        if fitting_rows(tensor, name, shapes.get(name)) < tensor.parts[name]
    }


def surplus(model: Model, weights: Weights, shapes: dict[str, tuple[int, ...]]) -> Iterator[str]:
    """What their files hold that our model would silently do without."""
    ours = {name for tensor in decoder.tensors_of(model).values() for name in tensor.parts}
    for name in sorted(shapes.keys() - ours):
        layer = re.match(r"model\.layers\.([0-9]+)\.", name)
        is_prediction = layer and model.mla.kv_rank and int(layer[1]) >= model.layers
        if not is_prediction and not name.endswith(UNUSED):
            yield f"{name} has no place here"
    family = bert if model.family == "bert" else decoder
    if model.tied_embeddings and {family.EMBEDDING, family.OUTPUT} <= shapes.keys():
        embedding, output = (weights.read(name, slice(0, 1)) for name in (family.EMBEDDING, family.OUTPUT))
        if not embedding.float().equal(output.float()):
            yield f"{family.OUTPUT} is no copy of the embedding, and model.tiedEmbeddings is true"


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more
