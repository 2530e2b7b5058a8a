"""Warns where the GPUs that a run may get differ from those that it was checked for."""

from collections.abc import Mapping, Sequence

from kubetron.planning.hardware import largest_gpu, likeliest_gpu, on_model, smallest_bytes
from kubetron.planning.memory.estimate import peak_bytes
from kubetron.planning.storage import GIB
from kubetron.recipe.problems import Problem
from kubetron.recipe.spec import Recipe
from kubetron.rules.kernels import fp8_suits_the_gpu_and_the_shapes
from kubetron.rules.rule import Problems


def mismatches(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    """For a recipe that has passed the rules. They are no errors, since a pool may yet gain other nodes."""
    yield from _lacks_fp8(recipe, node_labels)
    if recipe.scheduling.placer in ("scheduler", "kueue"):  # Kubetron's own placer reads the memory labels
        yield from _lacks_memory(recipe, node_labels)


def _lacks_fp8(recipe: Recipe, node_labels: Sequence[Mapping[str, str]]) -> Problems:
    if recipe.training.precision != "fp8" or (likeliest := likeliest_gpu(recipe, node_labels)).is_assumed:
        return
    for problem in fp8_suits_the_gpu_and_the_shapes(on_model(recipe, likeliest.model)):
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
