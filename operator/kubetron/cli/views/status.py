"""What `kubetron status` shows: a page, or a line for each change."""

import re
import shlex
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kubetron.cli.options import ClusterTarget
from kubetron.cli.views.widgets import CURVE_HEIGHT, Bar, Curve, duration, short_count
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import ConditionType, Phase, Reason, Status
from kubetron.recipe.pod_contract import EXPORT_FOLDER
from kubetron.report import Fault, Progress, parse_loss_curve

COLORS: dict[Phase, str] = {
    "Preparing": "cyan",
    "Running": "cyan",
    "Exporting": "cyan",
    "Succeeded": "green",
    "Failed": "red",
    "Suspended": "blue",
}
WAITING_COLOR = "yellow"
LABEL_WIDTH = len("Checkpoint")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

STALE = timedelta(minutes=2)  # progress is written every 30 seconds by default, and 60 at most
UNSEEN = "the operator has not looked at it yet; if this lasts, check that it runs and watches this namespace"
AXES = ("tensor", "context", "expert", "data", "pipeline")
LEVEL_WORDS = {"cluster": "across the cluster"}
PHASE_BEGINS_WITH: dict[Phase, ConditionType] = {
    "Pending": "Scheduled",
    "Preparing": "Prepared",
    "Queued": "Scheduled",
    "Starting": "Scheduled",
    "Running": "Running",
    "Recovering": "Running",
    "Exporting": "Trained",
    "Suspended": "Suspended",
    "Succeeded": "Succeeded",
    "Failed": "Failed",
}

type Fact = tuple[str, str]


def page(
    run: RecipeResource, target: ClusterTarget, now: datetime, *, is_cramped: bool = False
) -> RenderableType:
    status, color = run.status, COLORS.get(run.status.phase, WAITING_COLOR)
    name = f"{run.owner.namespace}/{run.owner.name}"
    headline = Text.assemble((name, "bold"), "  ", (status.phase, f"bold {color}"), " ", _age(status, now))
    facts = [*_continuation(status), *reasons(run), *_advice(run, target)]
    parts: list[RenderableType] = [headline, _rows(facts)]
    if progress := status.progress:
        parts += ["", Bar(progress.step, progress.steps, _time_left(status, now), color)]
        if len(points := parse_loss_curve(progress.loss_curve)) > 1:
            parts += ["", Curve(points, CURVE_HEIGHT // 2 if is_cramped else CURVE_HEIGHT)]
    if details := list(_details(status, now)):
        parts += ["", _rows(details)]
    if figures := list(_comparison(status)):
        parts += ["", _rows([("", "Measured", "Predicted"), *figures])]
    return Group(*parts)


def change_lines(run: RecipeResource) -> list[str]:
    """Lines that stay the same until the status changes. Those that are new are worth printing."""
    status, progress = run.status, run.status.progress
    (reason, message), *remarks = reasons(run)
    facts = [*_continuation(status), (f"{status.phase}  {reason}", message), *remarks]
    lines = [f"{name}: {text}" for name, text in facts]
    if status.restarts.count and (fault := status.restarts.last) and not ending_fault(status):
        lines.append(f"restart {status.restarts.count}  {fault.cause}: {fault}")
    if progress:
        loss = _losses(progress)
        left = _time_left(status, status.progress_time) if status.progress_time else ""
        words = [f"step {progress.step}/{progress.steps}", loss and f"loss {loss}", left]
        lines.append("  ".join(filter(None, words)))
    if status.checkpoint:
        lines.append(f"saved step {status.checkpoint.step}")
    if status.copy_status and status.copy_status.step:
        lines.append(f"copied step {status.copy_status.step}")
    return [" ".join(printable(line).splitlines()) for line in lines]


def printable(text: str) -> str:
    """The text with its control characters spelled out: a message must not steer the terminal."""
    return CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _continuation(status: Status) -> Iterator[Fact]:
    if status.continuation:
        yield "Continued", status.continuation


def _advice(run: RecipeResource, target: ClusterTarget) -> Iterator[Fact]:
    if run.status.is_folder_mismatch:
        where = "a new recipe with another storage.path" if run.status.progress else "another storage.path"
        yield "Next", f"edit the recipe as the message says, or start afresh with {where}"
    elif run.status.export and run.status.phase == "Succeeded":
        words = ["kubetron", "cp", f"{run.owner.name}:{EXPORT_FOLDER}", run.owner.name, *target.words]
        yield "Next", f"fetch the model with `{shlex.join(words)}`"
    elif ending_fault(run.status):
        logs = shlex.join(["kubetron", "logs", run.owner.name, *target.words])
        yield "Next", f"read `{logs}`, mend the cause, and raise spec.attempt"


def _rows(rows: Iterable[tuple[str, ...]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")  # never cut a path or an error short
    for label, *cells in rows:
        table.add_row(*(Text(printable(cell)) for cell in (label.ljust(LABEL_WIDTH), *cells)))
    return table


def _age(status: Status, now: datetime) -> str:
    if not (condition := status.condition(PHASE_BEGINS_WITH[status.phase])):
        return ""
    since = condition.last_transition_time
    return _ago(since, now) if status.has_ended else f"for {duration((now - since).total_seconds())}"


def _time_left(status: Status, now: datetime) -> str:
    """The time left, only while the run trains: nobody knows when one that waits will go on."""
    progress, running, reported = status.progress, status.condition("Running"), status.progress_time
    is_training = running is not None and running.reason == Reason.TRAINING
    if not (is_training and progress and progress.eta and progress.step < progress.steps):
        return ""
    if reported and now - reported > STALE:
        return f"{duration((progress.eta - reported).total_seconds())} left, as of {_ago(reported, now)}"
    return f"{duration(max(1, (progress.eta - now).total_seconds()))} left"


def reasons(run: RecipeResource) -> Iterator[Fact]:
    """Why the run is in its phase, and what else wants attention."""
    status, validated = run.status, run.status.condition("Validated")
    if not (running := status.condition("Running")):
        yield "State", UNSEEN
        return
    yield running.reason, running.message
    if queue := status.queue:
        if queue.preemption and queue.preemption != running.message:
            yield "Preempted", queue.preemption
        if queue.remark:
            yield "Queue", queue.remark
    if validated and validated.status == "False" and validated.message != running.message:
        yield "Refused", validated.message
    if pending := status.condition("EditPending"):
        yield "Edit", pending.message
    if status.observed_generation < run.generation:
        yield "Edited", "this is from before the latest edit, which the operator has not looked at yet"
    if status.copy_shortfall and status.phase in ("Suspended", "Succeeded", "Failed"):
        yield "Not copied", status.copy_shortfall
    elif status.copy_status and status.copy_status.error:
        yield "Copy fails", status.copy_status.error
    yield from (("Warning", warning) for warning in status.warnings)
    yield from (("Avoids", f"{node.name}: {node.message}") for node in status.avoided_nodes)


def _details(status: Status, now: datetime) -> Iterator[Fact]:
    yield from _stages(status)
    if status.progress and (text := _losses(status.progress)):
        yield "Loss", text
    if plan := status.plan:
        workload = f", as a {status.workload.kind}" if status.workload else ""
        yield "Model", f"{short_count(plan.parameters)} parameters, {plan.layout}{workload}"
    if text := "; ".join(_placement(status)):
        yield "Placement", text
    if saved := status.checkpoint:
        yield "Checkpoint", f"step {saved.step:,}, {_ago(saved.time, now)}, in {saved.location or saved.path}"
    if status.export:
        yield "Export", status.export.location or status.export.path
    if copy := status.copy_status:
        held = f"step {copy.step:,}{' and the export' if copy.export else ''}" if copy.step else "nothing yet"
        behind = f"; behind since {_ago(copy.pending_since, now)}" if copy.pending_since else ""
        yield "Copy", f"{held} in {copy.url}{behind}"
    if status.progress or status.restarts.last:
        yield "Restarts", _restarts(status)
    if (fault := status.restarts.last) and not ending_fault(status):
        yield "Last fault", f"{fault.cause}, {_ago(fault.time, now)}, {fault}"
    if status.goodput is not None:
        yield "Goodput", f"{status.goodput:.0%}"


def _stages(status: Status) -> Iterator[Fact]:
    """The stages that are done. One that is at work, or has failed, is the run's own reason."""
    if not status.stages:
        return
    for name, entry in (("Prepared", status.stages.prepare), ("Exported", status.stages.export)):
        if entry and entry.state == "Skipped":
            yield name, entry.message
        elif entry and entry.is_done and entry.start_time and entry.completion_time:
            yield (
                name,
                f"{entry.message}, in {duration((entry.completion_time - entry.start_time).total_seconds())}",
            )


def _comparison(status: Status) -> Iterator[tuple[str, str, str]]:
    """Each figure's name, its measurement and its prediction."""
    figures = {
        "Step": ("step_seconds", "{:.3g} s"),
        "Tokens/s": ("tokens_per_second", "{:,.0f}"),
        "MFU": ("mfu", "{:.1%}"),
        "Memory": ("peak_memory_gib", "{:,.2f} GiB"),
        "GPU": ("gpu", "{}"),
    }
    for name, (field, form) in figures.items():
        values = (getattr(source, field, None) for source in (status.progress, status.plan))
        measured, predicted = ("" if value is None else form.format(value) for value in values)
        if name == "Memory" and measured and status.progress and not status.progress.gpu:
            measured += " resident"  # on the CPU, with all of Python and torch, which the plan does not count
        if measured or predicted:
            yield name, measured or "-", predicted or "-"


def _losses(progress: Progress) -> str:
    named = {"": progress.loss, "validation ": progress.validation_loss, "test ": progress.test_loss}
    return ", ".join(f"{name}{loss:.4f}" for name, loss in named.items() if loss is not None)


def ending_fault(status: Status) -> Fault | None:
    """The fault that failed the run. One that it survived is not that."""
    fault, failed = status.restarts.last, status.condition("Failed")
    return fault if fault and failed and status.phase == "Failed" and failed.reason == fault.cause else None


def _placement(status: Status) -> Iterator[str]:
    sizes = status.plan.sizes if status.plan else {}
    for axis in AXES:
        if (spread := status.placement.get(axis)) and sizes.get(axis, 1) > 1:
            split = f" ({spread.split_groups} split)" if spread.split_groups else ""
            yield f"{axis} {LEVEL_WORDS.get(spread.widest, f'within a {spread.widest}')}{split}"


def _restarts(status: Status) -> str:
    restarts = status.restarts
    causes = ", ".join(f"{count} {cause}" for cause, count in restarts.by_cause.items())
    lost = f", {restarts.lost_steps:,} step(s) lost" if restarts.lost_steps else ""
    return str(restarts.count) + (f" ({causes})" if causes else "") + lost


def _ago(time: datetime, now: datetime) -> str:
    return f"{duration((now - time).total_seconds())} ago"
