"""What a run's status says, in words."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from kubetron.cli.drawing import duration
from kubetron.cli.tables import short
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import ConditionType, Phase, Reason, Status
from kubetron.report import Fault, Progress

STALE = timedelta(minutes=2)  # progress is written every 30 seconds
UNSEEN = "the operator has not looked at it yet; if this lasts, check that it runs and watches this namespace"
AXIS_LETTERS = {"tensor": "tp", "context": "cp", "expert": "ep", "data": "dp", "pipeline": "pp"}
LEVEL_WORDS = {"cluster": "across the cluster"}
PHASE_BEGINS_WITH: dict[Phase, ConditionType] = {
    "Pending": "Scheduled",
    "Queued": "Scheduled",
    "Starting": "Scheduled",
    "Running": "Running",
    "Recovering": "Running",
    "Suspended": "Suspended",
    "Succeeded": "Succeeded",
    "Failed": "Failed",
}

type Fact = tuple[str, str]


def age(status: Status, now: datetime) -> str:
    if not (condition := status.condition(PHASE_BEGINS_WITH[status.phase])):
        return ""
    since = condition.last_transition_time
    return _ago(since, now) if status.has_ended else f"for {duration((now - since).total_seconds())}"


def time_left(status: Status, now: datetime) -> str:
    """Only while it trains, since nobody knows when a run that waits will go on."""
    progress, running, told = status.progress, status.condition("Running"), status.progress_time
    is_training = running is not None and running.reason == Reason.TRAINING
    if not (is_training and progress and progress.eta and progress.step < progress.steps):
        return ""
    if told and now - told > STALE:
        return f"{duration((progress.eta - told).total_seconds())} left, as of {_ago(told, now)}"
    return f"{duration(max(1, (progress.eta - now).total_seconds()))} left"


def reasons(run: RecipeResource) -> Iterator[Fact]:
    """Why it is in its phase, and what else wants attention."""
    status, validated = run.status, run.status.condition("Validated")
    if not (running := status.condition("Running")):
        yield "State", UNSEEN
        return
    yield running.reason, running.message
    if validated and validated.status == "False" and validated.message != running.message:
        yield "Refused", validated.message
    if status.observed_generation < run.generation:
        yield "Edited", "this is from before the latest edit, which the operator has not looked at yet"
    yield from (("Warning", warning) for warning in status.warnings)
    yield from (("Avoids", f"{node.name}: {node.message}") for node in status.avoided_nodes)


def details(status: Status, now: datetime) -> Iterator[Fact]:
    if status.progress and (text := losses(status.progress)):
        yield "Loss", text
    if plan := status.plan:
        workload = f", as a {status.workload.kind}" if status.workload else ""
        yield "Model", f"{short(plan.parameters)} parameters, {plan.layout}{workload}"
    if text := "; ".join(_placement(status)):
        yield "Placement", text
    if saved := status.checkpoint:
        yield "Checkpoint", f"step {saved.step:,}, {_ago(saved.time, now)}, in {saved.path}"
    if status.export:
        yield "Export", status.export.path
    if status.progress or status.restarts.last:
        yield "Restarts", _restarts(status)
    if (fault := status.restarts.last) and not ending_fault(status):
        yield "Last fault", f"{fault.cause}, {_ago(fault.time, now)}, {fault}"
    if status.goodput is not None:
        yield "Goodput", f"{status.goodput:.0%}"


def comparison(status: Status) -> Iterator[tuple[str, str, str]]:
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


def losses(progress: Progress) -> str:
    named = {"": progress.loss, "validation ": progress.validation_loss, "test ": progress.test_loss}
    return ", ".join(f"{name}{loss:.4f}" for name, loss in named.items() if loss is not None)


def ending_fault(status: Status) -> Fault | None:
    """The fault that failed the run. One that it survived is not that."""
    fault, failed = status.restarts.last, status.condition("Failed")
    return fault if fault and failed and status.phase == "Failed" and failed.reason == fault.cause else None


def _placement(status: Status) -> Iterator[str]:
    sizes = dict(re.findall(r"([a-z]+)(\d+)", status.plan.layout if status.plan else ""))
    for axis, letters in AXIS_LETTERS.items():
        if (spread := status.placement.get(axis)) and sizes.get(letters, "1") != "1":
            split = f" ({spread.split_groups} split)" if spread.split_groups else ""
            yield f"{axis} {LEVEL_WORDS.get(spread.widest, f'within a {spread.widest}')}{split}"


def _restarts(status: Status) -> str:
    restarts = status.restarts
    causes = ", ".join(f"{count} {cause}" for cause, count in restarts.by_cause.items())
    lost = f", {restarts.lost_steps:,} step(s) lost" if restarts.lost_steps else ""
    return str(restarts.count) + (f" ({causes})" if causes else "") + lost


def _ago(time: datetime, now: datetime) -> str:
    return f"{duration((now - time).total_seconds())} ago"
