"""The chart's Lua, on the statuses that the controller decides."""

from dataclasses import replace

import pytest

from kubetron.controller.policy.decide import decide
from kubetron.controller.policy.observation import LaunchCheck, Observation
from kubetron.objects.status import Reason, StatusReason
from kubetron.report import Outcome, Restarts
from tests.support.monitoring import argo_health
from tests.unit.controller.runs import FAULT, Run, ended


def health(run, status=None):
    status = status or run.resource.status
    return argo_health({"metadata": {"generation": run.resource.generation}, "status": status.to_json()})


def test_a_recipe_that_the_operator_has_not_seen_is_progressing():
    assert argo_health({"metadata": {"generation": 1}})[0] == "Progressing"


def test_a_run_is_progressing_until_it_has_succeeded():
    run = Run()
    run.see(workload=None, pods=())
    assert health(run) == ("Progressing", "0 of 2 pods have a node")
    run.see(leader_report=run.report(42))
    assert health(run) == ("Progressing", "training on 2 pods: step 42 of 100")
    run.see(pods=run.pods[:1])
    assert (run.resource.status.phase, health(run)[0]) == ("Recovering", "Progressing")
    run.see(pods=ended(run.pods, run.report(100, outcome=Outcome.SUCCEEDED)))
    assert health(run) == ("Healthy", "trained 100 steps")


def test_a_failure_is_degraded_until_an_edit_makes_the_status_stale():
    run = Run().training()
    run.see(pods=ended(run.pods, run.report(outcome=Outcome.FAILED, restarts=Restarts(last=FAULT))))
    assert health(run) == ("Degraded", "rank 1 on n1: no room")
    run.edit(attempt=1)
    assert health(run) == ("Progressing", "waiting for the operator to see this spec")


def test_a_run_is_suspended_only_once_its_pods_have_gone():
    run = Run().training()
    run.edit(suspend=True)
    run.see()
    assert health(run)[0] == "Progressing"
    run.see(workload=None, pods=())
    assert health(run)[0] == "Suspended"


def test_a_refused_edit_is_degraded_while_the_run_goes_on():
    run = Run().training()
    launch_check = LaunchCheck(
        run.launch, refusal=StatusReason(Reason.INVALID_RECIPE, 'spec.model: "naïve"\nedit')
    )
    seen = Observation(run.resource, launch_check, run.now, run.workload, run.pods)
    status = decide(replace(seen, leader_report=run.report())).status
    assert (status.phase, health(run, status)) == ("Running", ("Degraded", 'spec.model: "naïve"\nedit'))


@pytest.mark.parametrize(
    ("reason", "expected"), [(Reason.CREATE_FAILED, "Degraded"), (Reason.NAME_IN_USE, "Progressing")]
)
def test_an_obstacle_is_degraded_unless_it_tends_to_pass(reason, expected):
    run = Run()
    run.see(workload=None, pods=(), start_blocker=StatusReason(reason, "no"))
    assert health(run) == (expected, "no")
