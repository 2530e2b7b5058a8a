"""A plan's speed: the figures, where a step's time goes, and the layouts that came next."""

import re

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from kubetron.planning.plan import Plan
from kubetron.planning.search.layout import describe
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import Recompute

CELLS = 40
SLIGHT = 0.005
UNITS = (("years", 365 * 86_400), ("days", 86_400), ("hours", 3600), ("minutes", 60))


def speed_facts(recipe: Recipe, plan: Plan) -> dict[str, str]:
    if plan.gpu is None or plan.step_seconds is None:
        return {"Speed": "not predicted for the CPU"}
    gpu = f"the {'assumed ' * plan.gpu.model_assumed}{plan.gpu.model}"
    is_ragged = recipe.data.has_examples and not recipe.data.packing
    facts = {
        "Speed": f"{plan.step_seconds:,.3g} s a step on {gpu}{', at full length' * is_ragged}: "
        f"{plan.tokens_per_second:,.0f} tokens/s, {plan.tokens_per_second_per_device:,.0f} a GPU, "
        f"MFU {plan.mfu:.0%}"
    }
    if plan.run_seconds and plan.gpu_hours:
        hours = f"{plan.gpu_hours:,.0f}" if plan.gpu_hours >= 10 else f"{plan.gpu_hours:.2g}"
        facts["To finish"] = f"{_duration(plan.run_seconds)}, {hours} GPU-hours"
    return facts


def speed_tables(recipe: Recipe, plan: Plan) -> list[RenderableType]:
    tables: list[RenderableType] = []
    if plan.step_parts and plan.step_seconds:
        tables += ["", _parts(plan.step_parts, plan.step_seconds)]
    if plan.runners_up:
        tables += ["", _runners_up(recipe, plan)]
    return tables


def _parts(parts: dict[str, float], whole: float) -> Table:
    table = Table("In a step", "Share", "", box=None, pad_edge=False)
    table.columns[1].justify = "right"
    for name, seconds in sorted(parts.items(), key=lambda part: -part[1]):
        if (share := seconds / whole) >= SLIGHT:
            words = re.sub("[A-Z]", lambda letter: f" {letter[0].lower()}", name)
            table.add_row(words, f"{share:.0%}", Text("#" * round(share * CELLS), "blue"))
    return table


def _runners_up(recipe: Recipe, plan: Plan) -> Table:
    table = Table("Layout", "Micro-batch", "Recompute", "GiB", "Step", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for column in (1, 3, 4):
        table.columns[column].justify = "right"
    training, memory = recipe.training, f"{plan.peak_memory_gib:.1f}"
    size, recompute = str(training.micro_batch_size), describe(training.recompute)
    table.add_row(plan.layout, size, recompute, memory, "chosen", style="bold")
    for other in plan.runners_up:
        settings = other.spec["training"]
        table.add_row(
            other.layout,
            str(settings["microBatchSize"]),
            describe(Recompute.model_validate(settings["recompute"])),
            f"{other.peak_memory_gib:.1f}",
            f"{other.slowdown:+.1%}",
        )
    return table


def _duration(seconds: float) -> str:
    name, size = next(((name, size) for name, size in UNITS if seconds >= 2 * size), ("seconds", 1))
    return f"{seconds / size:,.1f} {name}"
