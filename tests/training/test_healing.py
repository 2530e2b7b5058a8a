"""Real launchers around the real trainer: whatever befalls a run, it ends with an unbroken one's losses."""

import socket
from contextlib import closing

import pytest

from kubetron.recipe.merge import merge
from kubetron.report import Outcome
from tests.launcher.gang import Gang
from tests.training.harness import PATIENCE_SECONDS, TINY, read_metrics, run

CHANGES = {
    "model": {"hiddenDropout": 0.1},
    "training": {"steps": 12},
    "parallelism": {"pipeline": 2},
    "checkpoint": {"everySteps": 2, "async": False},
    "recovery": {"stallSeconds": 15},
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"), CHANGES, ranks=2).metrics


@pytest.fixture
def gang(tmp_path):
    with closing(Gang(tmp_path)) as made:
        made.module, made.spec = "tests.training.faulty_trainer", merge(TINY, CHANGES)
        yield made


def test_a_kill_two_hangs_and_an_eviction_change_no_loss(gang, unbroken):
    gang.spec["resources"] = {"device": "cpu", "nodes": 2}
    faults = {"kill": 4, "spin": 6, "freeze": 8, "evict": 9}
    script = {number: {"kind": kind, "step": step} for number, (kind, step) in enumerate(faults.items(), 1)}
    leader, evicted = gang.start_all(script)
    assert gang.finish(evicted, seconds=PATIENCE_SECONDS) == [143]
    assert (gang.report().outcome, gang.report().checkpoint.step >= 9) == (None, True)
    assert gang.finish(leader, gang.start(1, node="spare"), seconds=PATIENCE_SECONDS) == [0, 0]

    result = gang.result
    assert (result.outcome, read_metrics(gang.folder)) == (Outcome.SUCCEEDED, unbroken)
    assert (result.restarts.by_cause, result.restarts.lost_steps) == ({"WorkerKilled": 1, "Stalled": 2}, 3)
    assert (result.restarts.last.rank, result.suspect_nodes) == (1, ["node1"])
    assert result.kept_seconds == result.checkpoint.trained_seconds > 0
    stall = gang.folder / "generations/2"
    assert "in spin_and_log" in (stall / "traceback.txt").read_text().partition("\n\n")[0]
    assert sorted(path.name for path in (stall / "flight-recorder").iterdir()) == ["rank_0", "rank_1"]


def test_spawned_workers_heal_as_forked_ones_do(gang, unbroken, monkeypatch):
    monkeypatch.setenv("KUBETRON_WORKERS", "spawn")
    gang.spec["resources"] = {"device": "cpu", "devicesPerNode": 2}
    gang.spec["recovery"] = {}
    (pod,) = gang.start_all({1: {"kind": "kill", "step": 4}})
    assert gang.finish(pod, seconds=PATIENCE_SECONDS) == [0]
    assert (gang.result.restarts.count, read_metrics(gang.folder)) == (1, unbroken)


@pytest.mark.long
@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_pods_that_meet_over_ipv6_train_as_any_others(gang, unbroken):
    gang.spec["resources"] = {"device": "cpu", "nodes": 2}
    pods = [gang.start(0, address="::1"), gang.start(1, address="::1", leader_host="::1")]
    assert gang.finish(*pods, seconds=PATIENCE_SECONDS) == [0, 0]
    assert (gang.result.restarts.count, read_metrics(gang.folder)) == (0, unbroken)
