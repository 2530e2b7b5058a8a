"""The presets at a glance."""

from kubetron.planning.plan import make_plan
from kubetron.recipe import presets
from kubetron.recipe.base import Json
from kubetron.recipe.resolve import find_basis, resolve


def describe_presets() -> list[Json]:
    return [_describe(name) for name in presets.names()]


def _describe(name: str) -> Json:
    spec = {"preset": name}
    recipe = resolve(spec, find_basis(spec, {}), folder=name)
    plan = make_plan(recipe)
    return {
        "name": name,
        "description": presets.load(name).description,
        "variants": ["default", *presets.load(name).variants],
        "tasks": ["pretrain", *["finetune"] * presets.has_fine_tuning(name)],
        "parameters": plan.parameters,
        "nodes": recipe.resources.nodes,
        "devicesPerNode": recipe.resources.devices_per_node,
        "layout": plan.layout,
    }
