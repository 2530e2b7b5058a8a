"""Stops and faults, with the GPU's own memory, streams and generators."""

import signal
import subprocess
import time

import pytest

from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE
from kubetron.report import Cause, Outcome
from tests.gpu.runs import DEVICE, MODELS, Run, training
from tests.support.waiting import wait_for

STEPS = 200 if DEVICE == "gpu" else 12  # some seconds in which to strike
# Attention's backward pass adds in no fixed order, but one block of keys has only one order.
LONG = {
    "model": {"hiddenDropout": 0.1, "attentionDropout": 0.1},
    "training": {"steps": STEPS, "sequenceLength": 64},
    "evaluation": {"everySteps": 0},
    "checkpoint": {"everySteps": STEPS // 4, "async": True},
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unbroken") / "run", LONG).finish()


def named(launcher, name):
    return wait_for(lambda: [child for child in launcher.children(True) if child.name() == name])[0]


def has_context(process):
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    return str(process.pid) in subprocess.check_output(query, text=True).split()


def seconds_to_recover(run, launcher, blow):
    """Until the next worker has made a step."""
    named(launcher, "rank-0").send_signal(blow)
    struck = time.monotonic()
    run.wait_for_words("training from /", launcher)
    wait_for(lambda: "grad norm" in run.log.read_text().partition("training from /")[2], 120, 0.02)
    return time.monotonic() - struck


def test_a_stopped_run_resumes_exactly(unbroken, tmp_path):
    run = Run(tmp_path / "run", LONG)
    with run.going(INTERRUPTED_EXIT_CODE) as launcher:
        run.wait_for_words("grad norm", launcher)
        launcher.terminate()
    assert len(run.metrics) < len(unbroken.metrics)
    assert run.finish().metrics == unbroken.metrics


@pytest.mark.parametrize(
    ("blow", "cause"), [(signal.SIGKILL, Cause.WORKER_KILLED), (signal.SIGSTOP, Cause.STALLED)]
)
def test_a_struck_worker_is_replaced_and_goes_on_exactly_from_a_background_save(
    blow, cause, unbroken, tmp_path
):
    run = Run(tmp_path / "run", LONG, {"recovery": {"stallSeconds": 15}})
    with run.going() as launcher:
        run.wait_for_words("saved ", launcher)
        print(f"restart after {cause}: {seconds_to_recover(run, launcher, blow):.1f} s")
    assert (run.result.restarts.count, run.result.restarts.last.cause) == (1, cause)
    assert run.metrics == unbroken.metrics


@pytest.mark.skipif(DEVICE == "cpu", reason="workers on the CPU are forked")
def test_the_next_worker_waits_without_a_cuda_context_and_takes_over_at_once(tmp_path):
    run = Run(tmp_path / "run", LONG, training(steps=10**6), {"checkpoint": {"everySteps": 200}})
    with run.going(INTERRUPTED_EXIT_CODE) as launcher:
        run.wait_for_words("saved ", launcher)
        standby = named(launcher, "standby-0")
        wait_for(lambda: standby.cpu_percent(2) == 0, 120)
        assert has_context(named(launcher, "rank-0"))
        waits_without_one = not has_context(standby)
        print(f"restart with a standby: {seconds_to_recover(run, launcher, signal.SIGKILL):.1f} s")
        assert standby.name() == "rank-0"
        launcher.terminate()
    assert waits_without_one


def test_fp16_skips_steps_until_its_scale_has_fallen(tmp_path):
    run = Run(tmp_path / "run", MODELS["deepseek"], training(precision="fp16", steps=40)).finish()
    assert run.metrics[0]["skipped"]
    assert "skipped" not in run.metrics[-1]
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]


@pytest.mark.skipif(DEVICE == "cpu", reason="the host may promise memory that it lacks")
def test_running_out_of_memory_fails_at_once_with_advice(tmp_path):
    logits_of_512_gib = {
        "model": {"vocabSize": 2**20},
        "training": {"sequenceLength": 4096, "microBatchSize": 64, "globalBatchSize": 64},
        "checks": {"memory": "warn"},
    }
    result = Run(tmp_path / "run", logits_of_512_gib).finish(exit_code=1).result
    assert (result.outcome, result.restarts.count) == (Outcome.FAILED, 0)
    assert result.restarts.last.cause == Cause.OUT_OF_MEMORY
    assert "CUDA out of memory" in result.restarts.last.message
    assert "training.microBatchSize" in result.restarts.last.message
