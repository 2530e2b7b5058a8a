"""Pods as the kubelet describes them: a dead trainer beside a sidecar, and kills for memory."""

from dataclasses import replace
from datetime import timedelta

import pytest

from kubetron.controller.policy.observation import Action
from kubetron.controller.policy.pod_actions import DeletePod
from kubetron.manifests import names
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.objects.pod import Pod
from kubetron.report import Cause, Fault, Outcome, Restarts, SavedCheckpoint
from tests.support.recipes import OWNER
from tests.unit.controller.runs import Run

RUNNING = {"running": {"startedAt": "2026-01-01T00:00:00Z"}}


def dead_pod(run, uid="dead", *, sidecars="containerStatuses", metadata=None, spec=None, **ending):
    """Pod 1, whose phase is still Running."""
    labels = {names.UID_LABEL: OWNER.uid, names.LAUNCH_LABEL: run.launch.hash, INDEX_LABEL: "1"}
    now = run.now.isoformat()
    exited = {"exitCode": 1, "reason": "Error", "finishedAt": now, "message": "boom"} | ending
    status = {"phase": "Running", "containerStatuses": [{"name": "trainer", "state": {"terminated": exited}}]}
    if sidecars:
        status.setdefault(sidecars, []).append({"name": "shipper", "state": RUNNING})
    trainer = {"name": "trainer", "resources": {"limits": {"memory": "256Mi"}}}
    return Pod.of(
        {
            "metadata": {"name": uid, "uid": uid, "labels": labels, "creationTimestamp": now}
            | (metadata or {}),
            "spec": {"nodeName": "n1", "restartPolicy": "Never", "containers": [trainer]} | (spec or {}),
            "status": status,
        }
    )


def see(run, pod, **facts):
    return run.see(1, pods=(run.pods[0], pod), **facts)


@pytest.mark.parametrize("placer", ["kubetron", "scheduler", "kueue"])
@pytest.mark.parametrize("code", [1, 143])
def test_a_pod_that_only_a_sidecar_keeps_running_is_deleted_at_once(placer, code):
    run = Run(placer=placer)
    run.workload = replace(run.workload, route=placer)
    pod = dead_pod(run.training(), exitCode=code)
    decision = see(run, pod)
    assert decision.pod_actions == [DeletePod(pod, 5)]
    assert bool(decision.status.crashed_pods) == (code == 1)


@pytest.mark.parametrize(
    "shape",
    [{"sidecars": None}, {"sidecars": "initContainerStatuses"}, {"spec": {"restartPolicy": "OnFailure"}}],
    ids=["alone", "native sidecar", "restarted in place"],
)
def test_a_pod_that_the_kubelet_will_deal_with_is_left_to_it(shape):
    run = Run().training()
    decision = see(run, dead_pod(run, **shape))
    assert (decision.pod_actions, decision.status.crashed_pods) == ([], None)


def test_crashes_count_once_each_after_their_pods_are_gone_and_a_checkpoint_forgives_them():
    run = Run(recovery={"maxRestarts": 2}).training()

    def crash(uid):
        pod = dead_pod(run, uid)
        phases = {see(run, pod).status.phase for _ in range(3)}
        run.see(1, leader_report=run.report())
        return phases

    assert crash("a") == crash("b") == {"Recovering"}
    run.see(1, leader_report=run.report(2, checkpoint=SavedCheckpoint(step=2, path="/c", time=run.now)))
    run.see(60, leader_report=run.report(2, checkpoint=SavedCheckpoint(step=2, path="/c", time=run.now)))
    assert crash("c") == crash("d") == {"Recovering"}
    assert crash("e") == {"Failed"}
    assert run.resource.status.condition("Failed").reason == "ContainerCrashed"


@pytest.mark.parametrize("policy", ["Never", "OnFailure"])
def test_a_finished_runs_sidecars_do_not_get_the_trainers_time_to_save(policy):
    run = Run().training()
    result = run.report(100, outcome=Outcome.SUCCEEDED).model_dump_json()

    def finished(grace=None):
        metadata = grace and {
            "deletionTimestamp": (run.now + timedelta(seconds=grace)).isoformat(),
            "deletionGracePeriodSeconds": grace,
        }
        return dead_pod(run, exitCode=0, message=result, metadata=metadata, spec={"restartPolicy": policy})

    assert see(run, finished()).pod_actions == []  # its logs can be read for a moment
    assert run.see(20, pods=(finished(),)).action is Action.STOP
    stopping = finished(600)
    for workload in (run.workload, None):
        waiting = run.see(1, pods=(stopping,), workload=workload)
        assert (waiting.pod_actions, waiting.requeue_after) == ([], 2)
    assert run.see(8, pods=(stopping,)).pod_actions == [DeletePod(stopping, grace_seconds=0)]


def test_a_container_that_is_killed_for_memory_fails_the_run_and_the_limit_is_named():
    run = Run().training()
    status = see(run, dead_pod(run, sidecars=None, exitCode=137, reason="OOMKilled")).status
    assert status.condition("Failed").reason == "OutOfMemory"
    assert "killed at the memory limit of 256Mi" in status.message


@pytest.mark.parametrize(("reason", "cause"), [("OOMKilled", "OutOfMemory"), ("Completed", "WorkerError")])
def test_the_kubelets_word_for_a_kill_stands_above_a_launchers_that_saw_only_a_closed_pipe(reason, cause):
    run = Run().training()
    fault = Fault(cause=Cause.WORKER_ERROR, message="EOFError", node="n1", time=run.now)
    result = run.report(outcome=Outcome.FAILED, restarts=Restarts(count=3, last=fault)).model_dump_json()
    pod = dead_pod(run, sidecars=None, exitCode=0, reason=reason, message=result)
    for _ in range(2):
        status = see(run, pod).status
        assert (status.condition("Failed").reason, status.restarts.last.cause) == (cause, cause)
