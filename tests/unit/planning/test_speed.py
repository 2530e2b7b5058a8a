"""A plan's speed and cost, and the same figures in the status."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kubetron.cli.app import app
from kubetron.controller.policy import decide
from kubetron.planning.gpu_labels import PRODUCT_LABEL
from kubetron.planning.plan import make_plan
from kubetron.recipe import yaml_io
from kubetron.recipe.merge import merge
from kubetron.recipe.schema.spec import API_VERSION
from kubetron.report import Progress
from tests.support.placement import TOPOLOGY, node_bodies
from tests.support.recipes import launch_of, recipe_of, resource, tiny
from tests.unit.controller.runs import Run

LLAMA = {"preset": "llama3_8b", "training": {"steps": 1000, "globalBatchSize": 16}}
LLAMA |= {"schedule": {"warmupSteps": 10}, "resources": {"nodes": 1}}
LLAMA |= {"communication": {"gradReduceInFp32": False}}  # to leave room for NCCL
PROFILE = {"apiVersion": API_VERSION, "kind": "TrainingProfile", "metadata": {"name": "default"}}


def plan(spec, *words):
    documents = yaml_io.dump_all([resource(spec), PROFILE | {"spec": {"topology": TOPOLOGY}}])
    result = CliRunner().invoke(app, ["plan", "-", *words], input=documents, catch_exceptions=False)
    return json.loads(result.stdout) if "json" in words else " ".join(result.stdout.split())


def on_gpus():
    run = Run()
    run.resource = replace(run.resource, spec=LLAMA)
    run.launch = launch_of(LLAMA)
    return run


def test_throughput_and_cost_follow_from_the_step():
    found = plan(LLAMA, "-o", "json")
    seconds = found["stepSeconds"]
    expected = {
        "tokensPerSecond": 16 * 8192 / seconds,
        "tokensPerSecondPerDevice": 2 * 8192 / seconds,
        "runSeconds": 1000 * seconds,
        "gpuHours": 8000 * seconds / 3600,
        "mfu": 16 * 8192 * 51.47e9 / seconds / (8 * 989e12),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert sum(found["stepParts"].values()) == pytest.approx(seconds, rel=1e-3)


def test_the_table_names_the_assumed_gpu_and_lists_the_runners_up():
    printed = plan(LLAMA | {"parallelism": {"auto": True}})
    assert "s a step on the assumed H100" in printed
    assert "GPU-hours" in printed
    assert printed.partition("Layout Micro-batch Recompute GiB Step")[2].count("%") == 4


def test_no_speed_is_made_up_for_the_cpu_and_no_length_for_epochs():
    assert plan(tiny(), "-o", "json")["stepSeconds"] is None
    assert "not predicted for the CPU" in plan(tiny())
    tuning = {"preset": "llama3_8b", "task": "finetune", "training": {"epochs": 2}}
    assert plan(tuning, "-o", "json").keys() & {"stepSeconds", "gpuHours"} == {"stepSeconds"}
    assert "To finish" not in plan(tuning)


def test_a_cluster_gives_the_gpu_and_scattered_nodes_a_slower_step(tmp_path):
    def planned(spines):
        nodes = [
            merge(node, {"metadata": {"labels": {PRODUCT_LABEL: "NVIDIA-B200"}}})
            for node in node_bodies(spines)
        ]
        (tmp_path / "dump.json").write_text(json.dumps({"kind": "List", "items": nodes}))
        return plan(
            LLAMA | {"resources": {"nodes": 4}}, "--cluster", str(tmp_path / "dump.json"), "-o", "json"
        )

    near, far = planned([[4]]), planned([[1]] * 4)
    assert (near["gpu"]["model"], near["gpu"]["modelAssumed"]) == ("B200", False)
    assert near["stepSeconds"] < far["stepSeconds"]


def test_a_checkpoint_holds_the_mtp_layer():
    spec = {"preset": "deepseek_v3"}
    plain = spec | {"model": {"mtp": {"layers": 0}}}
    more = make_plan(recipe_of(spec)).checkpoint_bytes - make_plan(recipe_of(plain)).checkpoint_bytes
    assert more / 10 == pytest.approx(11.6e9, rel=0.01)  # parameters, of 10 bytes each with precisionAware


def test_timed_saves_that_are_all_kept_are_counted_at_the_predicted_speed():
    spec = LLAMA | {"storage": {"size": "2Ti"}, "checkpoint": {"keepLast": "all"}}
    assert launch_of(spec).warnings == []
    (warning,) = launch_of(merge(spec, {"training": {"steps": 100_000}})).warnings
    assert warning.startswith("spec.storage.size: 2Ti holds 19 checkpoints")


def test_the_status_is_planned_once_for_each_launch_on_the_clusters_gpu(monkeypatch):
    run, labels = on_gpus(), [{PRODUCT_LABEL: "NVIDIA-B200"}]
    summary, expected = run.see(node_labels=labels).status.plan, make_plan(run.launch.recipe, labels)
    assert (summary.gpu, summary.step_seconds, summary.tokens_per_second) == (
        "B200",
        expected.step_seconds,
        expected.tokens_per_second,
    )
    with monkeypatch.context() as patch:
        patch.setattr(decide, "speed_of", pytest.fail)
        assert run.see(after=60).status.plan == summary
    run.launch = run.edit(training={"globalBatchSize": 32})
    assert run.see(node_labels=labels).status.plan.step_seconds > summary.step_seconds


@pytest.mark.parametrize(
    ("gpu", "peak"),
    [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA A100-SXM4-80GB", 312e12), ("Tesla T4", 0), (None, 0)],
)
def test_the_measured_mfu_is_for_the_gpu_that_the_trainer_has(gpu, peak):
    run = on_gpus()
    told = Progress(
        step=5, steps=9, tokens_per_second=30_000, step_seconds=4.4, peak_memory_gib=70.5, gpu=gpu
    )
    progress = run.see(leader_report=run.report().model_copy(update={"progress": told})).status.progress
    assert (progress.step_seconds, progress.peak_memory_gib) == (4.4, 70.5)
    assert progress.mfu == (pytest.approx(30_000 * 51.47e9 / (8 * peak), abs=1e-3) if peak else None)
