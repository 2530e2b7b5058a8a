"""Whether two models compute the same from the same weights, and whether one's positions reach as far."""

import json
from collections.abc import Iterator
from math import tau

from kubetron.huggingface.architectures.decoder import expert_width
from kubetron.recipe.base import Json, differences
from kubetron.recipe.schema.model import Model, Rope
from kubetron.recipe.schema.spec import Recipe

_ROUTING_FIELDS = (
    *("experts", "topK", "ffnHiddenSize", "sharedFfnHiddenSize", "denseLayers"),
    *("score", "preSoftmax", "groups", "groupTopK", "topKScale", "expertBias"),
)
# What a new stage of training may change, such as the positions for a longer context.
_FREE_FIELDS = (
    *("rope.", "hiddenDropout", "attentionDropout", "initStd", "mtp.lossScale", "moe.balancing"),
    *("moe.auxLossScale", "moe.zLossScale", "moe.biasUpdateRate", "moe.capacityFactor", "moe.padToCapacity"),
)


def mismatches(theirs: Model, ours: Model) -> Iterator[tuple[str, str, str]]:
    """The path and both values of each field that differs. `ours` may leave out MTP layers of `theirs`."""
    for path, there, here in differences(_output_fields(theirs), _output_fields(ours)):
        # One side has turned a whole part off, and the field that does so is named in place of the rest.
        is_implied = "unset" in (there, here)
        if not is_implied and not (path == "mtp.layers" and here < there):
            yield path, _shown(there), _shown(here)


def listed_mismatches(theirs: Model, ours: Model) -> list[str]:
    """The `mismatches`, in words."""
    return [
        f"model.{path} is {there} there and {here} here" for path, there, here in mismatches(theirs, ours)
    ]


def stage_mismatches(theirs: Model, architecture: Json, recipe: Recipe) -> str:
    """What `initFrom.strict` refuses of a run that starts from a checkpoint of `theirs`, in words.

    `architecture` is what `megatron.transformer` added to that model.
    """
    free: tuple[str, ...] = _FREE_FIELDS
    if not recipe.model.mtp.layers and recipe.init_from.load == "weights":
        free += ("mtp.",)  # the MTP layers may be left behind
    of_model = differences(theirs.fingerprint(), recipe.model.fingerprint())
    changes = [change for change in of_model if not change[0].startswith(free)]
    changes += differences(architecture, recipe.megatron.architecture())
    return ", ".join(f"{path} is {there} there and {here} here" for path, there, here in changes)


def rope_changes(theirs: Model, ours: Model) -> list[str]:
    """The mismatches of `rope` alone, in words."""
    return listed_mismatches(theirs, theirs.model_copy(update={"rope": ours.rope}))


def has_shorter_reach(theirs: Rope, ours: Rope) -> bool:
    """Whether `ours` undoes some of the stretching of `theirs`.

    It does if its longest wavelength is shorter, or if with no higher base it scales to a shorter context.
    """
    if _longest_wavelength(ours) < _longest_wavelength(theirs):
        return True
    before, after = theirs.scaling, ours.scaling
    if "none" in (before.type, after.type) or ours.base > theirs.base:
        return False
    return after.original_context * after.factor < before.original_context * before.factor


def rope_as_yaml(rope: Rope) -> str:
    """`model.rope` on one line, with all that it takes to override a preset's."""
    return json.dumps(_rope_fields(rope)).replace('"', "")


def _longest_wavelength(rope: Rope) -> float:
    """In tokens, for a wide head. Either scaling slows only waves longer than the original context."""
    wavelength, scaling = tau * rope.base, rope.scaling
    is_slowed = scaling.type != "none" and wavelength > scaling.original_context
    return tau * (rope.base * scaling.factor) if is_slowed else wavelength


def _rope_fields(rope: Rope) -> Json:
    scaling = {"type": "none"} if rope.scaling.type == "none" else rope.scaling.to_json()
    return {"base": rope.base, "scaling": scaling}


def _output_fields(model: Model) -> Json:
    """The fields that decide the output: none that concerns only training or speed, or has no effect here."""
    fields = model.model_dump(
        mode="json", by_alias=True, exclude={"hidden_dropout", "attention_dropout", "init_std"}
    )
    fields["rope"], mla = _rope_fields(model.rope), model.mla
    fields["mla"]["valueHeadDim"] = mla.value_head_dim or model.head_dim
    if not mla.kv_rank:
        fields["mla"] = {"kvRank": 0}
    if model.moe.experts and not model.moe.dense_layers:
        del fields["ffnHiddenSize"]
    return fields | {"moe": _routing_fields(model, fields["moe"]), "mtp": {"layers": model.mtp.layers}}


def _routing_fields(model: Model, fields: Json) -> Json:
    moe = model.moe
    if not moe.experts:
        return {"experts": 0}
    routing = {name: fields[name] for name in _ROUTING_FIELDS}
    routing["ffnHiddenSize"] = expert_width(model)
    if moe.score == "sigmoid":
        del routing["preSoftmax"]
    if moe.group_top_k >= moe.groups:  # every group is picked
        routing |= {"groups": 1, "groupTopK": 1}
    return routing


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
