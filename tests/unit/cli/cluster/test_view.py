"""What `status` shows."""

import io
from dataclasses import replace
from datetime import timedelta
from typing import get_args

import pytest
from rich.console import Console

from kubetron.cli.options import ClusterTarget
from kubetron.cli.views import status
from kubetron.objects.status import Phase, PlanSummary
from kubetron.placement.score import Spread
from tests.unit.cli.cluster import stories
from tests.unit.controller.runs import FAULT, START

PHASES = {
    "Pending": (stories.refused, "InvalidRecipe spec.model: it is odd; mend it"),
    "Preparing": (stories.preparing, "preparing the data: 25% of 2.0 GiB"),
    "Exporting": (stories.exporting, "Exporting writing the export Prepared 9 tokens, in "),
    "Queued": (stories.queued, "WaitingForNodes 1 of 2 are free"),
    "Starting": (stories.starting, "the pods are starting"),
    "Running": (stories.running, "40/100 40% 1 h 12 min left"),
    "Recovering": (stories.recovering, "Restarts 1 (1 WorkerError), 12 step(s) lost Last fault WorkerError"),
    "Suspended": (stories.suspended, "set spec.suspend to false"),
    "Succeeded": (stories.succeeded, "100/100 100%"),
    "Failed": (
        stories.failed,
        "OutOfMemory rank 1 on n1: no room Next read `kubetron logs first --namespace",
    ),
}


def page(run, after=0, width=200, **changes):
    resource = replace(run.resource, status=run.resource.status.model_copy(update=changes))
    console = Console(file=io.StringIO(), width=width)
    console.print(status.page(resource, ClusterTarget(namespace="team"), START + timedelta(seconds=after)))
    return console.file.getvalue()


def words(run, **options):
    return " ".join(page(run, **options).split())


@pytest.mark.parametrize("phase", get_args(Phase.__value__))
def test_each_phase_says_why_and_only_a_training_run_has_a_time_left(phase):
    story, expected = PHASES[phase]
    shown = words(story())
    assert shown.startswith(f"team/first {phase} ")
    assert expected in shown
    assert (" left" in shown) == (phase == "Running")


def test_a_run_that_the_operator_has_not_seen_says_so():
    assert "check that it runs and watches this namespace" in words(stories.unseen())
    edited = stories.failed()
    edited.edit(attempt=1)
    assert "from before the latest edit" in words(edited)


def test_the_time_left_counts_down_but_not_from_old_figures():
    assert "1 h 11 min left" in words(stories.running(), after=60)
    assert "1 h 12 min left, as of 3 h ago" in words(stories.running(), after=3 * 3600)


def test_the_curve_has_its_range_and_needs_no_pod():
    shown = words(stories.suspended())
    assert [label in shown for label in ("5.5 │", "2.5 │", "step 1 40")] == [True] * 3


def test_the_prediction_stands_beside_the_measurement():
    run = stories.running()
    plan = PlanSummary(
        parameters=8e9, layout="dp8", peak_memory_gib=70, step_seconds=2, tokens_per_second=5e4
    )
    progress = run.resource.status.progress.model_copy(update={"step_seconds": 2.5, "peak_memory_gib": 71.5})
    assert words(run, plan=plan, progress=progress).endswith(
        "Measured Predicted Step 2.5 s 2 s Tokens/s - 50,000 Memory 71.50 GiB resident 70.00 GiB"
    )
    on_gpu = progress.model_copy(update={"gpu": "H200"})
    assert words(run, plan=plan, progress=on_gpu).endswith("Memory 71.50 GiB 70.00 GiB GPU H200 -")


def test_the_placement_is_that_of_the_dimensions_in_use():
    spreads = {"tensor": ("node", 0), "context": ("node", 0), "data": ("cluster", 8), "pipeline": ("leaf", 0)}
    placement = {axis: Spread(widest=widest, split_groups=split) for axis, (widest, split) in spreads.items()}
    plan = PlanSummary(parameters=1, layout="tp8 pp2 etp1 dp4")
    assert (
        "Placement tensor within a node; data across the cluster (8 split); pipeline within a leaf R"
        in words(stories.running(), plan=plan, placement=placement)
    )


def test_a_refused_edit_is_shown_beside_the_run_that_goes_on():
    run = stories.running()
    validated, *others = run.resource.status.conditions
    refused = validated.model_copy(update={"status": "False", "message": "spec.model: it cannot change"})
    shown = words(run, conditions=[refused, *others])
    assert "Training training on 2 pods Refused spec.model: it cannot change" in shown


def test_a_message_stays_text():
    run = stories.failed(FAULT.model_copy(update={"message": "[/bold] [red]x[/red] :smile: \x1b[2J\r"}))
    expected = r"[/bold] [red]x[/red] :smile: \x1b[2J\x0d"
    assert expected in page(run)
    assert status.change_lines(run.resource)[0].endswith(expected)


def test_a_narrow_terminal_loses_nothing_of_a_long_path():
    path = "/data/" + "abcdefghij" * 12
    shown = page(stories.failed(FAULT.model_copy(update={"message": path})), width=40)
    assert path in "".join(shown.split())
    assert max(map(len, shown.splitlines())) <= 40
