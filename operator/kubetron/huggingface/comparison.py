"""Whether two models compute the same from the same weights."""

import json
from collections.abc import Iterator

from kubetron.recipe.base import Json, differences
from kubetron.recipe.schema.model import Model

ROUTING = (
    *("experts", "topK", "ffnHiddenSize", "sharedFfnHiddenSize", "denseLayers"),
    *("score", "preSoftmax", "groups", "groupTopK", "topKScale", "expertBias"),
)


def mismatches(theirs: Model, ours: Model) -> Iterator[tuple[str, str, str]]:
    """The path and both values of each. We may leave out prediction layers that they have."""
    for path, there, here in differences(_function(theirs), _function(ours)):
        is_implied = "unset" in (there, here)  # by the switch that turns that part off, which is named
        if not is_implied and not (path == "mtp.layers" and here < there):
            yield path, _shown(there), _shown(here)


def _function(model: Model) -> Json:
    """Without what only concerns training or speed, or has no effect in this model."""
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
    return fields | {"moe": _routing(model, fields["moe"]), "mtp": {"layers": model.mtp.layers}}


def _routing(model: Model, fields: Json) -> Json:
    moe = model.moe
    if not moe.experts:
        return {"experts": 0}
    routing = {name: fields[name] for name in ROUTING}
    routing["ffnHiddenSize"] = moe.ffn_hidden_size or model.ffn_hidden_size
    if moe.score == "sigmoid":
        del routing["preSoftmax"]
    if moe.group_top_k >= moe.groups:  # every group is picked
        routing |= {"groups": 1, "groupTopK": 1}
    return routing


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
