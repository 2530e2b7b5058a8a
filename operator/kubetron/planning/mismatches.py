"""Tells where the GPUs that a run may get differ from those that it was checked for."""

from collections.abc import Mapping, Sequence

from kubetron.planning.gpus import GPUS, PRODUCT_LABEL
from kubetron.planning.hardware import largest_gpu, likeliest_gpu, node_selector, on_model, smallest_bytes
from kubetron.planning.memory.estimate import peak_bytes
from kubetron.planning.storage import GIB
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems
from kubetron.rules.training import fp8_suits_the_gpu_and_the_shapes


def mismatches(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    """For a recipe that has passed the rules. Nodes' labels only draw warnings: a pool may gain others."""
    yield from _selects_another_gpu(recipe)
    yield from _lacks_fp8(recipe, node_labels)
    if recipe.scheduling.placer in ("scheduler", "kueue"):  # Kubetron's own placer reads the memory labels
        yield from _lacks_memory(recipe, node_labels)


def _selects_another_gpu(recipe: Recipe) -> Problems:
    device, product = recipe.resources.device, node_selector(recipe).get(PRODUCT_LABEL)
    if product and device in GPUS and product not in GPUS[device].products:
        message = f"it asks for {product} and resources.device for the {device}, so no node can match"
        yield Problem(
            "podTemplate.spec.nodeSelector", message, "drop the label, or set resources.device: gpu"
        )


def _lacks_fp8(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    if recipe.training.precision != "fp8" or (likeliest := likeliest_gpu(recipe, node_labels)).is_assumed:
        return
    is_selected = PRODUCT_LABEL in node_selector(recipe)
    for problem in fp8_suits_the_gpu_and_the_shapes(on_model(recipe, likeliest.model)):
        if is_selected:
            message = f"the nodeSelector asks for the {likeliest.model}, and {problem.message}"
            yield Problem(problem.field, message, f"{problem.fix}, or select another GPU")
        else:
            message = f"most nodes for it have the {likeliest.model}, and {problem.message}"
            fix = f"{problem.fix}, or name another GPU in resources.device"
            yield Problem(problem.field, message, fix, is_warning=True)


def _lacks_memory(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    smallest, peak = smallest_bytes(recipe, node_labels), peak_bytes(recipe)
    if 0 < smallest < peak <= largest_gpu(recipe, node_labels).bytes:
        message = (
            f"a device needs {peak / GIB:,.1f} GiB, and the placer {recipe.scheduling.placer} may choose"
            f" nodes whose GPUs have {smallest / GIB:,.1f}"
        )
        yield Problem("resources.device", message, "name the GPU, or add a nodeSelector", is_warning=True)
