"""What `status` shows: a page, or a line for each change."""

import re
import shlex
from collections.abc import Iterable, Iterator
from datetime import datetime

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kubetron.cli.cluster import facts
from kubetron.cli.cluster.target import Target
from kubetron.cli.drawing import CURVE_HEIGHT, Bar, Curve
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Phase
from kubetron.report import points_of

COLORS: dict[Phase, str] = {"Running": "cyan", "Succeeded": "green", "Failed": "red", "Suspended": "blue"}
WAITING_COLOR = "yellow"
LABEL_WIDTH = len("Checkpoint")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def page(run: RecipeResource, target: Target, now: datetime, *, is_cramped: bool = False) -> RenderableType:
    status, color = run.status, COLORS.get(run.status.phase, WAITING_COLOR)
    name = f"{run.owner.namespace}/{run.owner.name}"
    headline = Text.assemble(
        (name, "bold"), "  ", (status.phase, f"bold {color}"), " ", facts.age(status, now)
    )
    parts: list[RenderableType] = [headline, _rows([*facts.reasons(run), *_advice(run, target)])]
    if progress := status.progress:
        parts += ["", Bar(progress.step, progress.steps, facts.time_left(status, now), color)]
        if len(points := points_of(progress.loss_curve)) > 1:
            parts += ["", Curve(points, CURVE_HEIGHT // 2 if is_cramped else CURVE_HEIGHT)]
    if details := list(facts.details(status, now)):
        parts += ["", _rows(details)]
    if figures := list(facts.comparison(status)):
        parts += ["", _rows([("", "Measured", "Predicted"), *figures])]
    return Group(*parts)


def news(run: RecipeResource) -> list[str]:
    """Lines that stay the same until the status changes. Those that are new are worth printing."""
    status, progress = run.status, run.status.progress
    (reason, message), *remarks = facts.reasons(run)
    lines = [f"{status.phase}  {reason}: {message}", *(f"{name}: {text}" for name, text in remarks)]
    if status.restarts.count and (fault := status.restarts.last) and not facts.ending_fault(status):
        lines.append(f"restart {status.restarts.count}  {fault.cause}: {fault}")
    if progress:
        loss = facts.losses(progress)
        left = facts.time_left(status, status.progress_time) if status.progress_time else ""
        words = [f"step {progress.step}/{progress.steps}", loss and f"loss {loss}", left]
        lines.append("  ".join(filter(None, words)))
    if status.checkpoint:
        lines.append(f"saved step {status.checkpoint.step}")
    return [" ".join(printable(line).splitlines()) for line in lines]


def printable(text: str) -> str:
    """A message can quote anything, and must not steer the terminal."""
    return CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _advice(run: RecipeResource, target: Target) -> Iterator[facts.Fact]:
    if facts.ending_fault(run.status):
        logs = shlex.join(["kubetron", "logs", run.owner.name, *target.words])
        yield "Next", f"read `{logs}`, mend the cause, and raise spec.attempt"


def _rows(rows: Iterable[tuple[str, ...]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")  # never cut a path or an error short
    for label, *cells in rows:
        table.add_row(*(Text(printable(cell)) for cell in (label.ljust(LABEL_WIDTH), *cells)))
    return table
