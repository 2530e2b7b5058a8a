"""promtool plays each story: a run and an operator that are well but for one thing."""

import json
import math

import pytest

from tests.support.cluster import command
from tests.support.monitoring import ALERTS_FILE, RULES, program

RUN = 'recipe_namespace="team", recipe="first"'


def phase(name, reason="Any"):
    return f'run_phase phase="{name}", reason="{reason}"'


def only_in(name, reason="Any"):
    return {phase("Running"): None, phase(name, reason): 1}


ERRORS = 'reconcile_duration_seconds_count outcome="error"'
REVIEWS = 'admissions_total verdict="error"'
# Each value is a constant or a function of the minute. None is no sample.
WELL = {
    "leader": 1,
    ERRORS: lambda minute: minute // 30,
    REVIEWS: 0,
    phase("Running"): 1,
    "run_loss": 2.5,
    "run_devices": 64,
    "run_tokens_per_second": 1000,
    "run_goodput_ratio": lambda minute: min(0.95, minute / 300),
    "run_held_seconds_total": lambda minute: 60 * minute,
    "run_restarts_total": lambda minute: 40 + minute // 35,
    "run_progress_age_seconds": 30,
    "run_stall_limit_seconds": 600,
    "run_unsaved_seconds": lambda minute: 60 * (minute % 16),
    "run_checkpoint_interval_seconds": 900,
    "run_copy_lag_seconds": lambda minute: 60 * (minute % 10),
    "run_copy_failing": lambda minute: int(minute % 30 > 25),
}
NEVER_SAVED = {"run_unsaved_seconds": lambda minute: 60 * minute}
FAILED = only_in("Failed", "OutOfMemory") | {"run_end_timestamp_seconds": 0}
# The alert, the minute at which it first fires, and what is wrong.
STORIES = [
    ("KubetronOperatorDown", 5, {"leader": None}),
    ("KubetronNoLeader", 5, {"leader": 0}),
    ("KubetronSeveralLeaders", 5, {'leader instance="second"': 1}),
    ("KubetronReconcileErrors", 16, {ERRORS: lambda minute: minute}),
    ("KubetronWebhookErrors", 3, {REVIEWS: lambda minute: int(minute >= 3)}),
    (
        "KubetronRunFailed",
        4,
        FAILED | {"run_end_timestamp_seconds": lambda minute: 240 if minute >= 4 else None},
    ),
    ("KubetronRunLossNotFinite", 5, {"run_loss": math.nan}),
    ("KubetronRunRecoveringTooLong", 30, only_in("Recovering")),
    ("KubetronRunStalled", 21, {"run_progress_age_seconds": lambda minute: 60 * minute}),
    ("KubetronRunCheckpointTooOld", 61, NEVER_SAVED),
    ("KubetronRunCheckpointTooOld", 241, NEVER_SAVED | {"run_checkpoint_interval_seconds": None}),
    ("KubetronRunCopyBehind", 15, {"run_copy_failing": 1}),
    ("KubetronRunCopyBehind", 121, {"run_copy_lag_seconds": lambda minute: 60 * minute}),
    ("KubetronRunRestarting", 30, {"run_restarts_total": lambda minute: 7 + minute // 10}),
    ("KubetronRunLowGoodput", 391, {"run_goodput_ratio": 0.7}),
    ("KubetronRunSlowedDown", 75, {"run_tokens_per_second": lambda minute: 1000 if minute < 60 else 700}),
    ("KubetronRunNotStarting", 60, only_in("Pending")),
    ("KubetronRunExportBlocked", 60, only_in("Exporting", "Unschedulable")),
    (
        "KubetronRunQueuedTooLong",
        360,
        only_in("Queued")
        | {
            phase("Queued"): lambda minute: 1 if minute < 100 else None,
            phase("Queued", "WaitingInLine"): lambda minute: 1 if minute >= 100 else None,
        },
    ),
]


def series(changes, minutes, failover):
    """Nobody exports the run at the minute of the failover, and another pod does afterwards."""
    for key, value in (WELL | changes).items():
        name, _, labels = key.partition(" ")
        values = [value(minute) if callable(value) else value for minute in range(minutes + 1)]
        spans = {labels: range(minutes + 1)}
        if name.startswith("run_"):
            spans = {
                f'pod="old", {RUN}, {labels}': range(failover),
                f'pod="new", {RUN}, {labels}': range(failover + 1, minutes + 1),
            }
        for selector, span in spans.items():
            words = (
                "stale" if value is None or minute not in span else json.dumps(value)
                for minute, value in enumerate(values)
            )
            yield {"series": f"kubetron_{name}{{{selector}}}", "values": " ".join(words)}


def firing(minute, *alerts, over="1s"):
    return {
        "expr": f'group by (alertname) (last_over_time(ALERTS{{alertstate="firing"}}[{over}]))',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts],
    }


@pytest.fixture
def play(tmp_path):
    def run(changes, minutes, failover, **expectations):
        story = {"interval": "1m", "input_series": list(series(changes, minutes, failover)), **expectations}
        (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS_FILE)], "tests": [story]}))
        command(program("promtool"), "test", "rules", tmp_path / "test.yaml")

    return run


def test_promtool_accepts_the_rules():
    assert f"{len(RULES)} rules" in command(program("promtool"), "check", "rules", ALERTS_FILE).stdout


def test_every_alert_has_a_story():
    assert {alert for alert, _, _ in STORIES} == {rule["alert"] for rule in RULES}


@pytest.mark.parametrize(("alert", "minute", "changes"), STORIES, ids=[alert for alert, _, _ in STORIES])
def test_an_alert_fires_alone_and_on_time_across_a_failover(play, alert, minute, changes):
    checks = [firing(minute - 1, over="1d"), firing(minute, alert)]
    play(changes, minute, failover=minute - 2, promql_expr_test=checks)


def test_a_run_that_is_well_raises_nothing(play):
    play({}, 420, failover=200, promql_expr_test=[firing(420, over="1d")])


def test_a_failed_run_is_named_for_an_hour_and_then_raises_nothing(play):
    leftovers = {"run_loss": math.nan, "run_goodput_ratio": 0.1, "run_devices": 0}
    named = {
        "exp_labels": {"recipe_namespace": "team", "recipe": "first", "reason": "OutOfMemory"}
        | {"namespace": "team", "severity": "critical"},
        "exp_annotations": {
            "summary": "team/first has failed with OutOfMemory",
            "description": "Mend what status.message names, then raise spec.attempt.",
        },
    }
    play(
        FAILED | leftovers,
        420,
        failover=30,
        alert_rule_test=[{"eval_time": "30m", "alertname": "KubetronRunFailed", "exp_alerts": [named]}],
        promql_expr_test=[firing(59, "KubetronRunFailed"), firing(420, over="6h")],
    )
