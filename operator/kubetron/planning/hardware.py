"""The GPUs that a run may get: the likeliest, for its speed and layout, and the largest, for a refusal."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kubetron.planning.gpus import (
    ASSUMED,
    GPUS,
    PRODUCT_LABEL,
    Capacity,
    capacity_of,
    labelled_mib,
    labelled_model,
)
from kubetron.recipe.spec import Recipe

type NodeLabels = Iterable[Mapping[str, str]]


class Hardware(NamedTuple):
    model: str
    bytes: int
    is_assumed: bool
    """Neither the recipe nor a label names the model."""


def likeliest_gpu(recipe: Recipe, node_labels: NodeLabels = ()) -> Hardware:
    """The commonest, and not the largest: a layout that only one odd node could hold would wait for ever."""
    device, selector = recipe.resources.device, _node_selector(recipe)
    selected = _selected(recipe, node_labels)
    sized = [(labels, mib) for labels in selected if (mib := labelled_mib(device, [labels]))]
    kinds = Counter((mib, labels.get(PRODUCT_LABEL, "")) for labels, mib in sized)
    mib, product = max(sorted(kinds), key=kinds.__getitem__, default=(None, ""))
    model = labelled_model(device, [{PRODUCT_LABEL: product}] if product else [*selected, selector])
    return Hardware(model or ASSUMED, capacity_of(model or device, mib).bytes, is_assumed=model is None)


def largest_gpu(recipe: Recipe, node_labels: NodeLabels = ()) -> Capacity:
    device = recipe.resources.device
    return capacity_of(device, labelled_mib(device, _selected(recipe, node_labels)))


def model_named(name: str) -> str | None:
    """From a driver's name for a GPU, which its product label repeats with hyphens."""
    return next((model for model, gpu in GPUS.items() if name.replace(" ", "-") in gpu.products), None)


def _selected(recipe: Recipe, node_labels: NodeLabels) -> list[Mapping[str, str]]:
    selector = _node_selector(recipe)
    return [labels for labels in node_labels if selector.items() <= labels.items()]


def _node_selector(recipe: Recipe) -> dict[str, str]:
    spec = recipe.pod_template.get("spec")
    selector = spec.get("nodeSelector") if isinstance(spec, dict) else None
    return {k: v for k, v in selector.items() if isinstance(v, str)} if isinstance(selector, dict) else {}
