"""A plan's memory, as a bar for each pipeline rank."""

from itertools import accumulate, pairwise

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kubetron.planning.memory.fit import is_close
from kubetron.planning.plan import Plan, Stage
from kubetron.planning.storage import GIB

CELLS = 50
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


def memory_summary(plan: Plan) -> str:
    peak, gpu = f"{plan.peak_memory_gib:,.2f} GiB at the peak", plan.gpu
    if gpu is None:
        return peak
    is_tight = is_close(plan.peak_memory_gib * GIB, gpu.memory_gib * GIB)
    verdict = "does not fit" if not plan.fits else "barely fits" if is_tight else "fits"
    return f"{peak}: {verdict} the {'assumed ' * gpu.assumed}{gpu.name} ({gpu.memory_gib:.1f} GiB)"


def memory_bars(plan: Plan) -> RenderableType:
    room = plan.gpu.memory_gib if plan.gpu else plan.peak_memory_gib
    cell = max(room, plan.peak_memory_gib) * GIB / CELLS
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


def _bar(stage: Stage, cell: float, room: int) -> Text:
    """Dots are free, and the stroke is where the GPU's memory ends."""
    ends = (round(size / cell) for size in accumulate(stage.memory_bytes.values(), initial=0))
    bar = Text()
    for name, (start, end) in zip(stage.memory_bytes, pairwise(ends), strict=True):
        letter, color = MARKS[name]
        bar.append(letter * (end - start), color)
    bar.append("." * (room - len(bar)), "dim")
    return Text.assemble(bar[:room], "|", bar[room:], no_wrap=True)
