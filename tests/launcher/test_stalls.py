"""A rank that hangs is found by its steps, and one that is only slow at something else is left alone."""

import pytest

from kubetron.report import Cause, Outcome
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("act", "words", "function"),
    [
        ("spin", "step 4 has not ended", "spin_and_log"),
        ("sleep unguarded", "is stuck", "sleep_unguarded"),
        ("hold the lock", "is stuck", "hold_the_lock"),
        ("freeze", "is frozen", "freeze"),
    ],
)
def test_a_rank_that_makes_no_step_is_named_with_its_stack(gang, act, words, function):
    gang.spec["recovery"] = {"stallSeconds": 2}
    result = gang.run({"1/1": act, "1/0": "train"})
    fault = result.restarts.last
    assert (result.outcome, result.restarts.by_cause) == (Outcome.SUCCEEDED, {Cause.STALLED: 1})
    assert (fault.rank, fault.node) == (1, "node1")
    assert words in fault.message
    assert f" in {function}" in fault.message
    stacks = (gang.folder / "generations/1/traceback.txt").read_text()
    assert stacks.index("Rank 1 on node1") < stacks.index("Rank 0 on node0")


def test_a_slow_download_load_save_or_export_is_no_stall_even_for_the_ranks_that_wait(gang):
    gang.spec["recovery"] = {"stallSeconds": 2, "maxRestarts": 0}
    assert gang.run({"1/0": "dawdle", "1/1": "wait"}).outcome is Outcome.SUCCEEDED


def test_a_save_has_a_deadline_of_its_own(gang, monkeypatch):
    monkeypatch.setenv("SAVE_SECONDS", "600")
    gang.spec["resources"]["nodes"], gang.spec["recovery"] = 1, {"deadlines": {"save": 1}}
    fault = gang.run({"1/0": "save slowly"}).restarts.last
    assert fault.cause is Cause.STALLED
    assert "(recovery.deadlines.save)" in fault.message


def test_an_evicted_pod_waits_for_a_save_of_45_seconds(gang, monkeypatch):
    """torchrun kills its workers after 30, whatever the grace period."""
    monkeypatch.setenv("SAVE_SECONDS", "45")
    gang.spec["recovery"] = {"stallSeconds": 20, "maxRestarts": 0}
    leader, evicted = gang.start_all({"1/*": "train, then save slowly"})
    gang.worker(1, 0), gang.worker(1, 1)
    wait_for(lambda: gang.report().progress)  # until the leader hears of training, there is nothing to save
    evicted.terminate()
    assert wait_for(lambda: evicted.exitcode, seconds=120) == 143
    report = gang.report()
    assert (report.checkpoint.step, report.restarts.count, report.absent) == (1, 0, [])
    assert leader.is_alive()


def test_with_no_operator_a_gang_that_stays_incomplete_fails_and_a_late_node_learns_of_it(gang):
    gang.spec["recovery"] = {"gangSeconds": 1}
    assert gang.finish(gang.start(0, is_pod=False)) == [1]
    assert "only 1 of 2 nodes have joined" in gang.result.restarts.last.message
    assert gang.finish(gang.start(1, is_pod=False)) == [1]


def test_active_deadline_seconds_stops_a_local_run_and_fails_it(gang):
    gang.spec["resources"]["nodes"], gang.spec["activeDeadlineSeconds"] = 1, 2
    gang.script = {"*/*": "train"}
    assert gang.finish(gang.start(0, is_pod=False)) == [1]
    restarts = gang.result.restarts
    assert (restarts.count, restarts.last.cause) == (0, Cause.DEADLINE_EXCEEDED)
