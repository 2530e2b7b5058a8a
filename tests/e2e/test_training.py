"""Whole runs: Helm, kubectl, real kubelets and real Megatron."""

import json
import re

import pytest

from kubetron.report import parse_loss_curve
from tests.support.cluster import TRAINING_SECONDS, WORKLOAD_KINDS, WORKLOAD_RESOURCES, restart_operator
from tests.support.markers import exclusive
from tests.support.metrics import read_curve, read_log, read_metrics
from tests.support.recipes import example_spec, tiny
from tests.support.viewer import Viewer

shares_the_curve = pytest.mark.xdist_group("example")


def curve(run):
    return read_curve(run.folder)


def wait_for_step(run, step):
    run.wait_for_condition("Scheduled")
    folder = run.folder
    run.wait(lambda: max(read_metrics(folder), default=0) >= step, TRAINING_SECONDS)


def wait_for_success(run):
    run.wait(lambda: run.status.get("phase") in ("Succeeded", "Failed"), TRAINING_SECONDS)
    run.namespace.kubectl("wait", "--for=condition=Succeeded", f"ktr/{run.name}", "--timeout=5s")


@pytest.fixture(scope="module")
def unbroken():
    """The example's curve, from the first test that trains it."""
    return []


def train_unbroken(namespace, backend, unbroken):
    run = namespace.submit(example_spec(scheduling={"backend": backend}), "unbroken")
    wait_for_success(run)
    unbroken[:] = curve(run)
    return run


@shares_the_curve
def test_the_example_learns_real_text_on_two_nodes(namespace, backend, unbroken, tmp_path):
    run = train_unbroken(namespace, backend, unbroken)

    status, losses = run.status, [loss for _, loss, _ in unbroken]
    assert len(losses) == 100
    assert losses[-1] < losses[0] - 2
    assert status["workload"]["kind"] == WORKLOAD_KINDS[backend]
    assert status["plan"]["layout"] == "tp2 pp2 dp1"
    assert status["progress"]["loss"] == pytest.approx(losses[-1], abs=1e-4)
    assert min(status["progress"]["stepSeconds"], status["progress"]["peakMemoryGiB"]) > 0
    assert len({pod["spec"]["nodeName"] for pod in run.pods}) == 2
    assert status["checkpoint"]["step"] == 100
    assert len(list((run.folder / "checkpoints").glob("*/.metadata"))) == 2
    assert json.loads((run.folder / "result.json").read_text())["outcome"] == "Succeeded"
    header, row = (line.split() for line in namespace.kubectl("get", "ktr").stdout.splitlines())
    assert header == ["NAME", "PHASE", "STEP", "LOSS", "RESTARTS", "AGE", "GPUS", "REASON"]
    assert (row[:3], row[4], row[7]) == (["unbroken", "Succeeded", "100"], "0", "Completed")
    run.wait(lambda: not run.live_pods)
    run.wait(lambda: {("Normal", "Training"), ("Normal", "Completed")} <= set(run.events))
    assert [event for event in run.events if event[0] == "Warning"] == []

    points, viewer = parse_loss_curve(status["progress"]["lossCurve"]), Viewer(namespace, tmp_path)
    assert (len(points) > 1, points[-1][0]) == (True, 100)
    assert [loss for _, loss in points] == pytest.approx([losses[step - 1] for step, _ in points], rel=1e-4)
    assert "\nstep 100/100  loss" in viewer.ask("logs", "unbroken").stdout
    assert "starting ranks 2 to 3" in viewer.ask("logs", "unbroken", "--rank=3").stdout
    assert "ask for the role view" in viewer.ask("status", "unbroken", "-n", "default", check=False).stderr


@shares_the_curve
def test_suspended_halfway_and_resumed_it_gives_the_same_losses(namespace, backend, unbroken, tmp_path):
    if not unbroken:
        train_unbroken(namespace, backend, unbroken)
    run = namespace.submit(example_spec(scheduling={"backend": backend}, checkpoint={"everySteps": 0}))
    viewer = Viewer(namespace, tmp_path)
    with viewer.following("logs", "first", "-f") as log, viewer.following("status", "first", "-w") as story:
        suspend_and_resume(run, viewer)
    assert curve(run) == unbroken
    assert len(read_log(run.folder)) == 100  # no step was done twice
    assert run.status["restarts"]["count"] == 0
    steps = [int(step) for step in re.findall(r"(?m)^step +(\d+)/100", log.read_text())]
    assert (steps[0], steps[-1], steps) == (1, 100, sorted(set(steps)))  # from both pods of rank 0
    assert re.search(r"(?s)  Running  .*  Suspended  .*/first  Succeeded", story.read_text())


def suspend_and_resume(run, viewer):
    wait_for_step(run, 40)

    run.edit(suspend=True)
    run.wait_for_condition("Suspended")
    stopped_at = curve(run)[-1][0]
    assert run.pods == []
    assert stopped_at < 100
    assert run.status["checkpoint"]["step"] == run.status["progress"]["step"] == stopped_at
    assert f"  {stopped_at}/100  {stopped_at}%\n" in viewer.ask("status", "first").stdout

    run.edit(suspend=False)
    wait_for_success(run)


@exclusive
def test_a_failure_is_kept_after_the_pods_and_only_an_edit_retries_it(namespace, backend, tmp_path):
    data = {"format": "text", "sources": [{"path": "/data/absent.txt"}], "tokenizer": {"type": "bytes"}}
    in_training_pods = {"scheduling": {"backend": backend}, "stages": {"prepare": {"separate": False}}}
    run = namespace.submit(tiny(resources={"nodes": 2}, data=data, **in_training_pods))
    failure = run.wait_for_condition("Failed", reason="BadData", seconds=TRAINING_SECONDS)
    node = run.pods[0]["spec"]["nodeName"]
    assert failure["message"].startswith(f"rank 0 on {node}: ")
    assert "/data/absent.txt" in failure["message"]
    run.wait(lambda: not run.live_pods)
    status = run.status
    assert (status["restarts"]["count"], status["restarts"]["last"]["rank"]) == (0, 0)
    viewer = Viewer(namespace, tmp_path)
    watched, log = viewer.ask("status", "first", "--watch", check=False), viewer.ask("logs", "first")
    assert (watched.returncode, failure["message"] in watched.stdout) == (1, True)
    assert ("rank 0, which failed (BadData)" in log.stderr, "/data/absent.txt" in log.stdout) == (True, True)

    namespace.kubectl(
        "delete", WORKLOAD_RESOURCES[backend], "first", "--cascade=foreground", "--ignore-not-found"
    )
    restart_operator()
    namespace.submit(tiny(suspend=True), "witness").wait_for_condition("Suspended")
    assert (run.status, run.pods, namespace.list(WORKLOAD_RESOURCES[backend])) == (status, [], [])

    run.edit(data={"sources": [{"sample": "pydoc"}]})
    run.wait_for_condition("Failed", "False")
    wait_for_success(run)


def test_a_run_of_any_name_finishes_and_raising_its_steps_reopens_it(namespace, backend):
    run = namespace.submit(tiny(scheduling={"backend": backend}), "3.1-" + "long-name." * 24 + "x")
    wait_for_success(run)
    first = curve(run)

    run.edit(training={"steps": 6})
    run.wait_for_condition("Succeeded", "False")
    wait_for_success(run)
    assert curve(run)[:4] == first
    assert run.status["progress"]["step"] == 6
    assert "decaySteps: 4" in (run.folder / "recipe.yaml").read_text()
