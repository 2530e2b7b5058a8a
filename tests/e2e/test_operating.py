"""Runs that train on while the platform team works on the operator."""

from contextlib import contextmanager

import pytest

from tests.support.cluster import (
    OPERATOR_NAMESPACE,
    Namespace,
    command,
    kubectl,
    leading_replica,
    operator_pods,
    uids,
    upgrade_chart,
)
from tests.support.endless_run import EndlessRun
from tests.support.markers import exclusive
from tests.support.recipes import parked

pytestmark = exclusive

JOB = {"backend": "job"}
# Kubernetes looks at a namespace again only after half of its pods' grace period.
BRISK = {"spec": {"terminationGracePeriodSeconds": 10}}


@contextmanager
def uninstalled():
    try:
        command("helm", "uninstall", "kubetron", "--namespace", OPERATOR_NAMESPACE, "--wait")
        yield
    finally:
        upgrade_chart()


def test_a_run_trains_on_through_an_upgrade_and_the_killing_of_the_leader(namespace, assert_unbroken):
    home = Namespace(OPERATOR_NAMESPACE)
    run = EndlessRun(namespace).start().advance()
    pods, replicas, certificate = (
        uids(run.gang),
        operator_pods(),
        home.get("secrets", "kubetron-webhook")["data"],
    )

    run.slow_down()
    new_pods = {"resources": {"limits": {"memory": "900Mi"}}}
    upgrade_chart(**new_pods, trainerImage={"repository": "localhost/next"})
    try:
        run.wait(lambda: not operator_pods().keys() & replicas.keys())
        killed = run.wait(leading_replica)
        home.kubectl("delete", "pod", killed, "--grace-period=0", "--force")
        run.wait(lambda: leading_replica() not in (killed, ""))
        step = run.step
        run.wait(lambda: run.status["progress"]["step"] > step)

        assert (uids(run.gang), run.generation, run.restarts["count"], run.repeated_steps) == (pods, 1, 0, 0)
        assert home.get("secrets", "kubetron-webhook")["data"] == certificate
    finally:
        upgrade_chart(**new_pods)
    assert_unbroken(run)


@pytest.mark.parametrize("backend", ["job", pytest.param("trainjob", marks=pytest.mark.long)], indirect=True)
def test_uninstalling_stops_no_run_and_blocks_no_namespace(namespace, backend, assert_unbroken):
    scheduling = {"backend": backend}
    with Namespace.fresh() as doomed:
        kept = EndlessRun(namespace, scheduling=scheduling).start()
        live, waiting = (
            EndlessRun(doomed, scheduling=scheduling, resources={"nodes": 1}, podTemplate=BRISK).start(),
            doomed.submit(parked(), "idle"),
        )
        live.advance(1).wait(lambda: waiting.pods)
        pods = uids(kept.advance(1).gang)
        kept.slow_down()
        with uninstalled():
            assert len(doomed.list("trainingrecipes")) == 2
            kubectl("delete", "namespace", doomed.name, "--timeout=240s")
            assert (uids(kept.advance(8).gang), kept.generation) == (pods, 1)
            assert list(kept.folder.glob("checkpoints/*"))
    kept.wait(lambda: kept.gang and not {*uids(kept.gang)} & {*pods})
    kept.wait_for_restart(1)
    assert kept.repeated_steps == 0
    assert_unbroken(kept)


def test_a_run_finishes_while_the_chart_is_uninstalled_and_the_status_catches_up(namespace):
    run = EndlessRun(namespace, scheduling=JOB, resources={"nodes": 1}, training={"steps": 4})
    run.inject("hold-pod-0")  # or it could finish before the operator has gone
    run.start().wait(lambda: any("nodeName" in pod["spec"] for pod in run.pods))
    with uninstalled():
        run.clear("hold-pod-0")
        run.wait(lambda: not run.live_pods)
        assert run.status["phase"] != "Succeeded"
        namespace.kubectl("delete", "pods", "--all")  # as the pod collector would, with their last words
    run.wait_for_condition("Succeeded")
    assert run.status["checkpoint"]["step"] == 4
