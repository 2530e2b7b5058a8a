"""The small model, and the short runs of it that are compared with one rank's."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Literal

from kubetron.measurements import SAVED_AT_STEP, STAGE_SECONDS
from kubetron.recipe.base import Json
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.recipe.schema.runtime import Recovery, Resources
from kubetron.recipe.schema.spec import Recipe

STALL_SECONDS = 60
DEADLINE_SECONDS = STAGE_SECONDS - 40  # so that the launcher names the rank before the stage is given up

SMALL_MODEL: Json = {
    "model": {
        "layers": 2,
        "hiddenSize": 128,
        "ffnHiddenSize": 256,
        "attentionHeads": 4,
        "kvHeads": 2,
        "vocabSize": 256,
        "initStd": 0.05,  # large enough for attention to bear on the loss
    },
    "training": {
        "steps": 4,
        "microBatchSize": 1,
        "sequenceLength": 64,
        "precision": "fp32",
        "kernels": "torch",
    },
    "data": {"format": "mock"},
    "optimizer": {"lr": 1e-3},
    "schedule": {"decaySteps": 10},
    "logging": {"everySteps": 1, "tensorboard": False},
    "checkpoint": {"async": False},
}


@dataclass(frozen=True)
class Trial:
    """One run: what it is for, and how it differs from the small model's recipe."""

    kind: Literal["reference", "layout", "kernels", "resume"]
    name: str
    changes: Json = field(default_factory=dict)


def trials_for(ranks: int, *, has_transformer_engine: bool) -> list[Trial]:
    """The runs that so many ranks allow, the reference first."""
    alone = {"resources": {"nodes": 1, "devicesPerNode": 1}, "training": {"microBatchSize": ranks}}
    layouts: dict[str, Json] = {"data": {}} if ranks > 1 else {}
    if ranks % 4 == 0:  # one start less
        layouts |= {"tensor and pipeline": {"tensor": 2, "pipeline": 2}, "context": {"context": 2}}
    elif ranks % 2 == 0:
        layouts |= {axis: {axis: 2} for axis in ("tensor", "pipeline", "context")}
    kernels = ["torch", "transformerEngine"] if has_transformer_engine else ["torch"]
    return [
        Trial("reference", "one rank", alone),
        *(Trial("layout", name, {"parallelism": sizes}) for name, sizes in layouts.items()),
        *(Trial("kernels", name, {"training": {"kernels": name, "precision": "bf16"}}) for name in kernels),
        Trial(
            "resume", "resume", {"checkpoint": {"everySteps": SAVED_AT_STEP}, "recovery": {"maxRestarts": 1}}
        ),
    ]


def small_recipe(resources: Resources, recovery: Recovery, changes: Json) -> Recipe:
    """The small model on those devices. It keeps the limits of `recovery` that are below its own."""
    deadlines = {name: min(limit, DEADLINE_SECONDS) for name, limit in recovery.deadlines.to_json().items()}
    stall_seconds = min(recovery.stall_seconds, STALL_SECONDS)
    fitted = {
        "resources": resources.to_json(),
        "training": {"globalBatchSize": 2 * resources.devices},
        "recovery": {"maxRestarts": 0, "stallSeconds": stall_seconds, "deadlines": deadlines},
    }
    spec = reduce(merge, [fitted, changes], SMALL_MODEL)
    return resolve(spec, find_basis(spec, {}), folder="doctor")
