"""Whether two models compute the same from the same weights."""

import json
from collections.abc import Iterator

from kubetron.huggingface.architectures.decoder import expert_width
from kubetron.recipe.base import Json, differences
from kubetron.recipe.schema.model import Model

_ROUTING_FIELDS = (
    *("experts", "topK", "ffnHiddenSize", "sharedFfnHiddenSize", "denseLayers"),
    *("score", "preSoftmax", "groups", "groupTopK", "topKScale", "expertBias"),
)


def mismatches(theirs: Model, ours: Model) -> Iterator[tuple[str, str, str]]:
    """The path and both values of each field that differs. `ours` may leave out MTP layers of `theirs`."""
    for path, there, here in differences(_output_fields(theirs), _output_fields(ours)):
        # One side has turned a whole part off, and the field that does so is named in place of the rest.
        is_implied = "unset" in (there, here)
        if not is_implied and not (path == "mtp.layers" and here < there):
            yield path, _shown(there), _shown(here)


def _output_fields(model: Model) -> Json:
    """The fields that decide the output: none that concerns only training or speed, or has no effect here."""
    fields = model.model_dump(
        mode="json", by_alias=True, exclude={"hidden_dropout", "attention_dropout", "init_std"}
    )
    scaling, mla = model.rope.scaling, model.mla
    kept = {"none": ["type"], "llama3": ["type", "factor"]}.get(scaling.type, fields["rope"]["scaling"])
    fields["rope"]["scaling"] = {name: fields["rope"]["scaling"][name] for name in kept}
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
