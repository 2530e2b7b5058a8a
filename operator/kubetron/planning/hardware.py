"""The GPUs that a run may get: the likeliest, for its speed and layout, and the largest, for a refusal."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kubetron.planning.gpus import (
    ASSUMED,
    COUNT_LABEL,
    GPUS,
    MEMORY_LABEL,
    OTHER_MIB,
    PRODUCT_LABEL,
    Capacity,
    capacity_of,
    labelled_mib,
    labelled_model,
)
from kubetron.recipe.pod_template import map_at
from kubetron.recipe.schema.spec import Recipe

type NodeLabels = Iterable[Mapping[str, str]]


class Hardware(NamedTuple):
    model: str
    bytes: int
    is_assumed: bool
    """Neither the recipe nor a label names the model."""


def likeliest_gpu(recipe: Recipe, node_labels: NodeLabels = ()) -> Hardware:
    """The commonest, and not the largest: a layout that only one odd node could hold would wait for ever."""
    device, selector = recipe.resources.device, node_selector(recipe)
    selected = _selected(recipe, node_labels)
    kinds = _kinds(device, selected)
    mib, product = max(sorted(kinds), key=kinds.__getitem__, default=(None, ""))
    model = labelled_model(device, [{PRODUCT_LABEL: product}] if product else [*selected, selector])
    capacity = capacity_of(model or device, mib or OTHER_MIB.get(selector.get(PRODUCT_LABEL, "")))
    return Hardware(model or ASSUMED, capacity.bytes, is_assumed=model is None)


def largest_gpu(recipe: Recipe, node_labels: NodeLabels = ()) -> Capacity:
    device, selector = recipe.resources.device, node_selector(recipe)
    if mib := labelled_mib(device, _selected(recipe, node_labels)):
        return capacity_of(device, mib)
    if (product := selector.get(PRODUCT_LABEL)) in OTHER_MIB:
        return Capacity(product, OTHER_MIB[product] * 2**20)
    return capacity_of(labelled_model(device, [selector]) or device)


def smallest_bytes(recipe: Recipe, node_labels: NodeLabels) -> int:
    """0 if no label tells."""
    kinds = _kinds(recipe.resources.device, _selected(recipe, node_labels))
    return min((mib for mib, _ in kinds), default=0) * 2**20


def on_model(recipe: Recipe, model: str) -> Recipe:
    """As if it had named that GPU."""
    return recipe.model_copy(update={"resources": recipe.resources.model_copy(update={"device": model})})


def model_named(name: str) -> str | None:
    """From a driver's name for a GPU, which its product label repeats with hyphens."""
    return next((model for model, gpu in GPUS.items() if name.replace(" ", "-") in gpu.products), None)


def _kinds(device: str, node_labels: NodeLabels) -> Counter[tuple[int, str]]:
    """The nodes with that device, by memory and product. Thousands of nodes are of a few kinds."""
    written = Counter((labels.get(MEMORY_LABEL, ""), labels.get(PRODUCT_LABEL, "")) for labels in node_labels)
    kinds: Counter[tuple[int, str]] = Counter()
    for (memory, product), count in written.items():
        if mib := labelled_mib(device, [{MEMORY_LABEL: memory, PRODUCT_LABEL: product}]):
            kinds[mib, product] += count
    return kinds


def _selected(recipe: Recipe, node_labels: NodeLabels) -> list[Mapping[str, str]]:
    """Less the nodes with too few GPUs for one pod, unless all have too few, as when they are shared."""
    selector, wanted = node_selector(recipe), recipe.resources.devices_per_node
    selected = [labels for labels in node_labels if selector.items() <= labels.items()]
    roomy = [labels for labels in selected if not 0 < _gpu_count(labels) < wanted]
    return roomy if any(map(_gpu_count, roomy)) else selected


def _gpu_count(labels: Mapping[str, str]) -> int:
    count = labels.get(COUNT_LABEL, "")
    return int(count) if count.isdecimal() else 0


def node_selector(recipe: Recipe) -> dict[str, str]:
    selector = map_at(recipe.pod_template, "spec", "nodeSelector")
    return {key: value for key, value in selector.items() if isinstance(value, str)}
