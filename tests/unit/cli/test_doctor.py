"""How `kubetron doctor` judges measurements, and what it asks of a cluster."""

import pytest
from typer.testing import CliRunner

from kubetron.cli.app import app
from kubetron.cli.doctor import report, visit
from kubetron.cli.doctor.cluster import ClusterRequest
from kubetron.cli.doctor.verdicts import judge
from kubetron.cli.doctor.visit import StageWatch, Visit
from kubetron.manifests.render import pod_spec
from kubetron.measurements import Measurements, as_line, from_lines
from kubetron.planning.prepare import prepare_launch
from kubetron.recipe.launch import Owner
from kubetron.recipe.resolve import find_basis
from kubetron.recipe.schema.runtime import Recovery, Resources
from kubetron.rules import check
from kubetron_trainer.doctor.trials import small_recipe, trials_for

NODES = ["a", "b", "c"]
CURVE = {"losses": [5.0, 4.0], "grad_norms": [2.0, 1.0]}
MACHINE = {
    "versions": {"torch": "2.13.0", "transformer-engine": "2.17.1"},
    "driver": "580.65",
    "least_driver": 580,
    "gpus": ["H100"] * 2,
    "usable_gpus": 2,
    "rdma_devices": ["uverbs0"],
    "shared_memory_bytes": 2**36,
}
RANK = {
    "flops": 7e14,
    "kernel_errors": {"attention": 1e-6, "norm": 1e-7},
    "rate_within": 3e11,
    "transport": "IB",
}
NO_GPU = {"driver": None, "gpus": [], "usable_gpus": 0}


def measured(machines=None, volume=None, ranks=None, trials=None, **fields):
    """Three sound nodes of two GPUs, with changes for a node, a rank or a trial; `*` is for all."""

    def changes(given, key):
        return (given or {}).get("*", {}) | (given or {}).get(key, {})

    sound = {
        "stage": "training",
        "joined": NODES,
        "on_gpu": True,
        "devices_per_node": 2,
        "machines": [MACHINE | {"node": node} | changes(machines, node) for node in NODES],
        "volume": [
            {"node": node, "write_rate": 1e9, "read_rate": 2e9} | changes(volume, node) for node in NODES
        ],
        "ranks": [
            RANK
            | {"rank": rank, "local_rank": rank % 2, "node": NODES[rank // 2], "rates_between": [4e10, 4e10]}
            | changes(ranks, rank)
            for rank in range(6)
        ],
        "trials": [
            CURVE
            | {"kind": each.kind, "name": each.name, "restarts": int(each.kind == "resume")}
            | changes(trials, each.name)
            for each in trials_for(6, has_transformer_engine=True)
        ],
    }
    return Measurements(**sound | fields)


def amiss(found):
    return {each.name: each for each in judge(Visit(measurements=found)) if each.status != "passed"}


def test_a_sound_cluster_passes_every_check():
    assert amiss(measured()) == {}


SLOW_LINK = {
    1: {"rates_between": [4e9, 4e10]},
    3: {"rates_between": [4e9, 4e9]},
    5: {"rates_between": [4e10, 4e9]},
}
TCP = {"transport": "Socket", "uses_tcp": True}


@pytest.mark.parametrize(
    ("changes", "name", "words", "nodes"),
    [
        ({"machines": {"b": {"usable_gpus": 1}}}, "driver and GPUs", "b: torch can use 1 of 2", ["b"]),
        ({"machines": {"c": NO_GPU}}, "driver and GPUs", "no driver", ["c"]),
        ({"machines": {"a": {"lockable_bytes": 2**23}}}, "locked memory", "a: 8 MiB", ["a"]),
        ({"machines": {"*": {"shared_memory_bytes": 2**26}}}, "/dev/shm", "a, b, c: 64 MiB", NODES),
        ({"volume": {"b": {"problems": {"flock": "no lock"}}}}, "volume flock", "b: no lock", ["b"]),
        ({"volume": {"b": {"problems": {"speed": "No space"}}}}, "volume speed", "No space", ["b"]),
        ({"ranks": {5: {"flops": 3e14}}}, "compute", "c: slow, 300 TFLOP/s at local rank 1", ["c"]),
        ({"ranks": {0: {"rate_within": 2e10}, 1: {"rate_within": 2e10}}}, "within nodes", "20 GB/s", ["a"]),
        ({"ranks": SLOW_LINK}, "between nodes", "b: slow, 4 GB/s at local rank 1", ["b"]),
        ({"ranks": {2: TCP}}, "NCCL transport", "b: TCP", ["b"]),
        ({"ranks": {4: {"kernel_errors": {"norm": 0.02}}}}, "kernels", "c: norm is off by 2.0e-02", ["c"]),
        ({"trials": {"tensor": {"grad_norms": [2.0, 1.01]}}}, "layouts", "tensor: 1.0e-02", []),
        ({"trials": {"context": {"losses": [5.0]}}}, "layouts", "context: 1 of 2 steps", []),
        ({"trials": {"pipeline": {"error": "Stalled: rank 3"}}}, "layouts", "pipeline: Stalled: rank 3", []),
        ({"trials": {"transformerEngine": {"losses": [5.0, 4.4]}}}, "Transformer Engine", "1.0e-01", []),
        ({"trials": {"resume": {"restarts": 0}}}, "resume", "restarted 0 times", []),
        ({"trials": {"resume": {"lost_steps": 2}}}, "resume", "did not go on from the checkpoint", []),
        ({"trials": {"resume": {"losses": [5.0, 4.1]}}}, "resume", "2.5e-02", []),
        ({"error": "the pod on b has gone"}, "completion", "while training: the pod on b", []),
    ],
)
def test_each_fault_fails_its_own_check_alone_and_says_what_to_change(changes, name, words, nodes):
    (verdict,) = amiss(measured(**changes)).values()
    assert (verdict.name, verdict.status, verdict.nodes) == (name, "failed", nodes)
    assert words in verdict.measured
    assert verdict.advice


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"machines": {"*": {"driver": "570.1"}}}, "driver and GPUs"),
        ({"machines": {"a": {"gpus": ["H200"] * 2}}}, "driver and GPUs"),
        ({"machines": {"*": {"versions": {}}}}, "Transformer Engine"),
        ({"machines": {"*": {"rdma_devices": []}}, "ranks": {"*": TCP}}, "NCCL transport"),
        ({"volume": {"c": {"write_rate": 2e7}}}, "volume speed"),
        ({"ranks": {"*": {"rate_within": 2e10}}}, "within nodes"),
        ({"ranks": {"*": {"rates_between": [1e9]}}}, "between nodes"),
    ],
)
def test_what_only_slows_every_run_is_a_warning(changes, name):
    assert {key: verdict.status for key, verdict in amiss(measured(**changes)).items()} == {name: "warning"}


@pytest.mark.parametrize(
    ("fields", "driver", "status"),
    [
        ({}, None, "skipped"),
        ({"is_local": True}, "580.65", "skipped"),
        ({}, "580.65", "failed"),  # the node has GPUs, and the pod did not get its own
        ({"device": "H100"}, None, "failed"),
    ],
)
def test_having_no_gpu_fails_only_where_one_should_be(fields, driver, status):
    found = amiss(measured(machines={"*": NO_GPU | {"driver": driver}}, on_gpu=False, **fields))
    left_out = {"NCCL transport": "skipped", "Transformer Engine": "skipped"}
    assert {name: each.status for name, each in found.items()} == {"driver and GPUs": status} | left_out


def test_another_gpu_than_the_one_that_is_named_fails():
    gpus = {"*": {"gpus": ["NVIDIA H100 80GB HBM3"] * 2}}
    assert amiss(measured(machines=gpus, device="H100")) == {}
    found = amiss(measured(machines=gpus | {"b": {"gpus": ["NVIDIA L4"] * 2}}, device="H100"))[
        "driver and GPUs"
    ]
    assert (found.status, found.nodes) == ("failed", ["b"])
    assert "NVIDIA L4, where resources.device is H100" in found.measured


def test_pods_that_never_started_fail_and_pass_nothing():
    first, *rest = judge(Visit(start_error="ImagePullFailed: no such image"))
    assert (first.status, {each.status for each in rest}) == ("failed", {"skipped"})


def test_the_text_has_versions_advice_and_no_control_character():
    found = Visit(
        {"image": "trainer:1"}, measured(volume={"a": {"problems": {"mkdir": "\x1b[2J"}}}), leftovers="x"
    )
    text = report.as_text(found, judge(found), 61)
    assert all(
        words in text for words in ("trainer:1", "2.17.1", "580.65", "To change: use a POSIX", "clean-up")
    )
    assert "\x1b" not in text
    assert text.endswith("FAILED in 61 s: 2 failed, 18 passed")


def test_a_log_is_read_through_the_workers_lines_and_up_to_an_unfinished_one():
    lines = [as_line(stage="one", joined=["a"]), "step 1", "rank 2" + as_line(stage="two") + "loss"]
    assert from_lines([*lines, as_line(stage="three")[:-3]]) == Measurements(stage="two", joined=["a"])


def test_each_stage_has_its_own_time_and_one_that_hangs_is_given_up(monkeypatch):
    clock = [0]
    monkeypatch.setattr(visit.time, "monotonic", lambda: clock[0])
    watch = StageWatch()
    for clock[0], stage in [(50, "one"), (250, "two"), (450, "two")]:
        assert not watch.judge(Measurements(stage=stage)).is_over
    clock[0] = 500
    assert watch.judge(Measurements(stage="two")).error == "it has not ended in 240 s"


@pytest.mark.parametrize(("nodes", "devices"), [(1, 1), (1, 2), (3, 1), (3, 2), (2, 8), (5, 4), (256, 8)])
def test_the_doctors_recipe_and_every_trial_are_valid(nodes, devices):
    profile = {"defaults": {"resources": {"device": "H100", "devicesPerNode": devices}, "image": "ours:1"}}
    spec = ClusterRequest("default", nodes, [], None, 300, {}).recipe("doctor", {"nodes": nodes})["spec"]
    launch = prepare_launch(Owner(name="doctor", namespace="team", uid="1"), spec, find_basis(spec, profile))
    (container,) = pod_spec(launch)["containers"]
    assert (container["image"], container["command"][2]) == ("ours:1", "kubetron_trainer.doctor")
    resources = Resources.model_validate({"nodes": nodes, "devicesPerNode": devices})
    for trial in trials_for(nodes * devices, has_transformer_engine=True):
        problems = check(small_recipe(resources, Recovery(), trial.changes))
        assert [str(problem) for problem in problems if not problem.is_warning] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--local --nodes 2", "--nodes is for a cluster"),
        ("--local -n team", "--namespace is for a cluster"),
        ("--folder runs", "add --local"),
        ("--local --folder absent", "it is not a folder"),
        ("--set storage.path=team/first", "doctor chooses it"),  # which it would remove
        ("--set storage={path:\tteam/first}", "doctor chooses it"),
        ("--set model.layers=2", "a model of its own"),
        ("--node a,b --nodes 3", "more than the 2"),
        ("--local --set resources.device=tpu", "resources.device"),
    ],
)
def test_bad_options_are_refused_before_anything_is_made(words, message, monkeypatch):
    monkeypatch.setattr(visit, "treat_signals_as_ctrl_c", lambda: None)
    assert message in str(CliRunner().invoke(app, ["doctor", *words.split(" ")]).exception)
