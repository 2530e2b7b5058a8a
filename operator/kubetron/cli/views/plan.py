"""What `kubetron plan` and `kubetron presets` show: the facts, and the memory and time as bars."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kubetron.cli.views.widgets import short_count
from kubetron.planning.goodput import Goodput
from kubetron.planning.host import host_requests
from kubetron.planning.memory.overhead import is_close
from kubetron.planning.parameters import adapter_parameters
from kubetron.planning.plan import Plan, PlannedRank
from kubetron.planning.search.layout import describe
from kubetron.planning.storage import GIB
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.data import DOCUMENTS_IN_A_SEQUENCE
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import Recompute
from kubetron.stages import StageName

MEMORY_CELLS = 50
# A letter each, so that a bar can be read without its colors.
MARKS = {
    "weights": ("W", "blue"),
    "gradients": ("G", "cyan"),
    "optimizer": ("O", "magenta"),
    "activations": ("A", "green"),
    "experts": ("E", "bright_green"),
    "logits": ("L", "yellow"),
    "communication": ("C", "red"),
    "scratch": ("S", "white"),
}

STAGE_TIMES = {
    StageName.PREPARE: "before the run queues, in CPU pods of",
    StageName.EXPORT: "after training, in a CPU pod of",
}

TIME_CELLS = 40
SLIGHT = 0.005
UNITS = (("years", 365 * 86_400), ("days", 86_400), ("hours", 3600), ("minutes", 60))


def presets_table(presets: list[Json]) -> Table:
    table = _table("Name", "Parameters", "Nodes", "Layout", "Variant")
    for preset in presets:
        nodes = f"{preset['nodes']} x {preset['devicesPerNode']}"
        tuned = " ".join(name for name in preset["variants"] if name != "default")
        table.add_row(preset["name"], short_count(preset["parameters"]), nodes, preset["layout"], tuned)
    return table


def plan_view(
    launch: Launch, plan: Plan, cpu_stages: Mapping[StageName, Json] | None = None
) -> RenderableType:
    """`cpu_stages` has the requests of each stage's pods."""
    recipe = launch.recipe
    model, resources, training = recipe.model, recipe.resources, recipe.training
    peft, length = recipe.peft, f"{training.planned_steps:,} steps, {short_count(plan.tokens)} tokens"
    adapter = f"LoRA of rank {peft.rank} on {', '.join(peft.targets or ())}"
    facts = {
        "Recipe": launch.owner.name + (f", from {recipe.preset}" if recipe.preset else ""),
        "Model": f"{plan.parameters:,} parameters, {model.layers} layers of width {model.hidden_size}",
        **({"Adapter": f"{adapter}: {adapter_parameters(recipe):,} parameters"} if peft.is_on else {}),
        "Devices": f"{resources.nodes} x {resources.devices_per_node} = {plan.devices} {resources.device}",
        "Layout": f"{plan.layout}, chosen by parallelism.auto" if recipe.parallelism.auto else plan.layout,
        "Step": f"{plan.microbatches} microbatches x {training.micro_batch_size} x dp{plan.data_parallel}"
        f" = {training.global_batch_size} sequences, {short_count(plan.tokens_per_step)} tokens",
        "Run": f"{f'{training.epochs:g} epochs' if training.epochs else length} of {recipe.data.format} data",
        "Checkpoint": f"{plan.checkpoint_bytes / GIB:,.2f} GiB",
        "Memory": _memory_summary(recipe, plan),
        "Each pod": _host_summary(recipe, plan),
        **{
            stage.title(): f"{STAGE_TIMES[stage]} cpu: {requests['cpu']}, memory: {requests['memory']}"
            for stage, requests in (cpu_stages or {}).items()
        },
        **_speed_facts(recipe, plan),
        **(_goodput_facts(plan.goodput) if plan.goodput else {}),
    }
    summary = Table.grid(padding=(0, 2))
    for name, fact in facts.items():
        summary.add_row(Text(name, "bold"), Text(fact))
    stages = _table("Pipeline rank", "Holds", "Parameters on a device")
    for rank, stage in enumerate(plan.stages):
        stages.add_row(str(rank), _contents(stage), f"{stage.parameters:,}")
    return Group(summary, "", stages, "", _memory_bars(plan), *_speed_tables(recipe, plan))


def _contents(stage: PlannedRank) -> str:
    parts = ["embedding"] if stage.embedding else []
    parts += [f"{' + '.join(map(str, stage.layers))} layers", *["MTP"] * stage.mtp_layers]
    if stage.loss:
        parts.append("loss")
    return ", ".join(parts)


def _table(*columns: str) -> Table:
    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns[:-1]:
        column.no_wrap = True
    return table


def _memory_summary(recipe: Recipe, plan: Plan) -> str:
    peak, gpu = f"{plan.peak_memory_gib:,.2f} GiB at the peak", plan.gpu
    if gpu is None:
        return peak
    is_tight = is_close(recipe, plan.peak_memory_gib * GIB, gpu.memory_gib * GIB)
    verdict = "does not fit" if not plan.fits else "barely fits" if is_tight else "fits"
    name = f"assumed {gpu.name}" if gpu.assumed else gpu.name
    nccl = f"\n{plan.nccl_memory_gib:.1f} GiB more for NCCL's {plan.communicators} communicators"
    return f"{peak}: {verdict} the {name} ({gpu.memory_gib:.1f} GiB){nccl if plan.communicators else ''}"


def _host_summary(recipe: Recipe, plan: Plan) -> str:
    needs = f"cpu: {plan.host.cpu}, memory: {plan.host.memory}"
    if given := sorted({"cpu", "memory"} - host_requests(recipe).keys()):
        return f"needs {needs}; podTemplate sets its {' and '.join(given)}"
    return f"requests {needs}"


def _memory_bars(plan: Plan) -> RenderableType:
    room = plan.gpu.memory_gib if plan.gpu else plan.peak_memory_gib
    cell = max(room, plan.peak_memory_gib) * GIB / MEMORY_CELLS
    table = Table("Pipeline rank", "GiB", "Memory on a device", box=None, pad_edge=False)
    table.columns[1].justify = "right"
    for rank, stage in enumerate(plan.stages):
        table.add_row(str(rank), f"{stage.peak_memory_gib:,.2f}", _bar(stage, cell, round(room * GIB / cell)))
    fullest = max(plan.stages, key=lambda stage: stage.peak_memory_gib)
    parts = Table(f"On rank {plan.stages.index(fullest)}", "GiB", box=None, pad_edge=False)
    parts.columns[1].justify = "right"
    for name, size in fullest.memory_bytes.items():
        if size:
            parts.add_row(Text.assemble(MARKS[name], f" {name}"), f"{size / GIB:,.2f}")
    return Group(table, "", parts)


def _bar(stage: PlannedRank, cell: float, room: int) -> Text:
    """Dots are free, and the stroke is where the GPU's memory ends."""
    ends = (round(size / cell) for size in accumulate(stage.memory_bytes.values(), initial=0))
    bar = Text()
    for name, (start, end) in zip(stage.memory_bytes, pairwise(ends), strict=True):
        letter, color = MARKS[name]
        bar.append(letter * (end - start), color)
    bar.append("." * (room - len(bar)), "dim")
    return Text.assemble(bar[:room], "|", bar[room:], no_wrap=True)


def _speed_facts(recipe: Recipe, plan: Plan) -> dict[str, str]:
    if plan.gpu is None or plan.step_seconds is None:
        return {"Speed": "not predicted for the CPU"}
    gpu = f"the assumed {plan.gpu.model}" if plan.gpu.model_assumed else f"the {plan.gpu.model}"
    length = ", at full length" if recipe.data.is_sft and not recipe.data.packing else ""
    if recipe.data.document_mask:
        mean = recipe.training.sequence_length / DOCUMENTS_IN_A_SEQUENCE
        length = f", if documents average {mean:,.0f} tokens"
    facts = {
        "Speed": f"{plan.step_seconds:,.3g} s a step on {gpu}{length}: "
        f"{plan.tokens_per_second:,.0f} tokens/s, {plan.tokens_per_second_per_device:,.0f} a GPU, "
        f"MFU {plan.mfu:.0%}"
    }
    if plan.run_seconds and plan.gpu_hours:
        hours = f"{plan.gpu_hours:,.0f}" if plan.gpu_hours >= 10 else f"{plan.gpu_hours:.2g}"
        facts["To finish"] = f"{_duration(plan.run_seconds)}, {hours} GPU-hours"
    return facts


def _goodput_facts(goodput: Goodput) -> dict[str, str]:
    rate = goodput.volume_bytes_per_second
    bandwidth = f"{rate / 1e9:,.1f} GB/s" if rate >= 1e9 else f"{rate / 1e6:.3g} MB/s"
    return {
        "Volume": f"needs a bandwidth of {bandwidth}, for a save in {_duration(goodput.write_seconds)}",
        "Goodput": f"{goodput.fraction:.1%} at one failure in {goodput.gpu_hours_per_failure:,.0f} GPU-hours "
        f"({goodput.failures_per_day:.2g} a day)",
    }


def _speed_tables(recipe: Recipe, plan: Plan) -> list[RenderableType]:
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
            table.add_row(words, f"{share:.0%}", Text("#" * round(share * TIME_CELLS), "blue"))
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
