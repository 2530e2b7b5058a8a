"""The rotary positions in a decoder's config.json.

`scaling` is the one type of scaling that Kubetron can follow in the model type at hand.
"""

from collections.abc import Iterator
from typing import Literal

from kubetron.huggingface.architectures.base import Limits, outside_limits
from kubetron.recipe.base import Json
from kubetron.recipe.schema.model import Rope

type ScalingType = Literal["llama3", "yarn"]

# The parameters of each scaling that a recipe has no field for, with the values that Megatron is given.
_FIXED: dict[ScalingType, Json] = {
    "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"beta_fast": 32.0, "beta_slow": 1.0},
}


def read_rope(config: Json, scaling: ScalingType) -> Json:
    """The fields of `model.rope`."""
    rope, fields = _rope_parameters(config), {}
    if rope["rope_type"] == scaling:
        original = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        fields = {"type": scaling, "factor": rope["factor"], "originalContext": original}
        if scaling == "yarn":
            fields["mscale"] = rope.get("mscale") or 0
    return {"base": int(rope["rope_theta"]), "scaling": fields}


def unsupported_rope(config: Json, scaling: ScalingType) -> Iterator[str]:
    """The settings of the positions that `read_rope` cannot follow."""
    rope = _rope_parameters(config)
    limits: Limits = {"partial_rotary_factor": (1.0, None), "rope_theta": (int(rope["rope_theta"]),)}
    if rope["rope_type"] == scaling:
        limits |= {key: (value,) for key, value in _FIXED[scaling].items()}
        limits |= {"attention_factor": (None,), "truncate": (True,)}
        mscale = rope.get("mscale")
        if scaling == "yarn" and not (mscale and mscale == rope.get("mscale_all_dim")):
            yield "rope's mscale and mscale_all_dim (they must be equal, and above 0)"
    elif rope["rope_type"] != "default":
        yield f"rope scaling of type {rope['rope_type']} (only {scaling} in this family)"
    yield from outside_limits(rope, limits, "rope's ")


def write_rope(rope: Rope, context: int) -> Json:
    """The keys for `rope` and for the longest context, spelled as in Meta's and DeepSeek's own configs."""
    scaling = rope.scaling
    config = {"max_position_embeddings": context, "rope_theta": float(rope.base)}
    if scaling.type == "none":
        return config
    parameters: Json = {"rope_type": "llama3"}
    if scaling.type == "yarn":
        parameters = {"type": "yarn", "mscale": scaling.mscale, "mscale_all_dim": scaling.mscale}
    original = scaling.original_context
    parameters |= _FIXED[scaling.type] | {
        "factor": scaling.factor,
        "original_max_position_embeddings": original,
    }
    # Llama 3.2's factor is 32 and its context 16 times the original, so a longer one that is known stands.
    if scaling.type == "yarn" or context <= original:
        context = max(context, int(original * scaling.factor))
    return config | {"rope_scaling": parameters, "max_position_embeddings": context}


def _rope_parameters(config: Json) -> Json:
    """In the form of transformers 5. Version 4 has `rope_theta` and `rope_scaling`, with its `type`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    return outer | {"rope_type": rope.get("type", "default")} | dict(rope)
