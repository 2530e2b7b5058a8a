import os
import resource
import signal
import socket

import psutil
import pytest

from kubetron.report import Cause, Outcome
from kubetron_trainer.launcher.agent import oom
from tests.launcher.gang import is_gone
from tests.support.recipes import tiny
from tests.support.waiting import wait_for


@pytest.mark.parametrize("device", ["cpu", "gpu"], ids=["forked", "spawned"])
def test_ranks_follow_the_pod_index_though_the_leader_comes_last(gang, device):
    gang.spec = tiny(resources={"nodes": 2, "devicesPerNode": 2, "device": device})
    assert gang.run({}).outcome is Outcome.SUCCEEDED
    seen = [gang.worker(1, rank) for rank in range(4)]
    assert [(w["RANK"], w["LOCAL_RANK"], w["WORLD_SIZE"]) for w in seen] == [
        (str(rank), str(rank % 2), "4") for rank in range(4)
    ]
    assert all(is_gone(worker["pid"]) for worker in seen)


@pytest.mark.parametrize(
    ("act", "cause", "words"),
    [
        ("raise", Cause.WORKER_ERROR, "ValueError: a bug"),
        ("die", Cause.WORKER_KILLED, "signal 9"),
        ("exit", Cause.WORKER_KILLED, "exited with code 0 before training had ended"),
    ],
)
def test_one_crash_restarts_every_rank_in_place_and_counts_once(gang, act, cause, words):
    result = gang.run({"1/1": act, "1/0": "train"})
    fault = result.restarts.last
    assert (result.outcome, result.restarts.count) == (Outcome.SUCCEEDED, 1)
    assert (fault.cause, fault.rank, fault.node) == (cause, 1, "node1")
    assert words in fault.message
    assert result.restarts.by_cause == {cause: 1}


def test_a_crash_in_native_code_leaves_its_stack(gang):
    gang.spec["resources"]["nodes"] = 1
    assert "signal 11" in gang.run({"1/0": "segfault"}).restarts.last.message
    assert "in string_at" in (gang.folder / "generations/1/traceback.txt").read_text()


def test_a_worker_that_always_exits_137_fails_the_run_at_its_budget(gang):
    gang.spec = tiny(recovery={"maxRestarts": 1})
    result = gang.run({"*/*": "exit 137"})
    assert (result.outcome, result.restarts.count) == (Outcome.FAILED, 1)
    assert "exited with code 137" in result.restarts.last.message


@pytest.mark.parametrize("device", ["cpu", "gpu"], ids=["forked", "spawned"])
def test_a_restart_takes_workers_that_were_started_ahead(gang, device):
    gang.spec = tiny(resources={"device": device})
    (pod,) = gang.start_all({"1/0": "train"})
    first = gang.worker(1, 0)["pid"]
    standby = wait_for(lambda: gang.named(pod, "standby-0"), interval=0.02)
    assert gang.named(pod, "rank-0") == first
    os.kill(first, signal.SIGKILL)
    assert gang.finish(pod) == [0]
    assert gang.worker(2, 0)["pid"] == standby


def test_sigterm_to_every_process_of_a_pod_is_still_a_clean_stop(gang):
    gang.spec = tiny()
    (pod,) = gang.start_all({"1/0": "train"})
    gang.worker(1, 0)
    for process in [*psutil.Process(pod.pid).children(recursive=True), pod]:
        process.terminate()
    assert gang.finish(pod) == [143]
    assert pod.termination_message().restarts.count == 0


def test_the_run_fails_at_its_budget_and_keeps_the_traceback(gang):
    gang.spec["recovery"] = {"maxRestarts": 2}
    result = gang.run({"*/1": "raise", "*/0": "train"})
    assert (result.outcome, result.restarts.count) == (Outcome.FAILED, 2)
    assert 'raise ValueError("a bug")' in (gang.folder / "generations/3/traceback.txt").read_text()


def test_a_new_checkpoint_renews_the_budget(gang):
    gang.spec["recovery"] = {"maxRestarts": 1}
    result = gang.run({"1/0": "save and raise", "2/0": "save and raise", "3/0": "save and raise"})
    assert (result.outcome, result.restarts.count) == (Outcome.SUCCEEDED, 3)


def test_what_a_retry_cannot_mend_fails_at_once_and_is_never_run_again(gang):
    result = gang.run({"1/1": "bad data", "1/0": "train"})
    assert (result.outcome, result.restarts.count, result.restarts.last.cause) == (
        Outcome.FAILED,
        0,
        Cause.BAD_DATA,
    )
    assert gang.run({}) == result

    gang.spec["attempt"] = 1
    assert gang.run({}).outcome is Outcome.SUCCEEDED


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(
    ("number", "restarts"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)], ids=["evicted", "lost"]
)
def test_a_pod_that_goes_is_replaced_alone_and_is_free(gang, index, number, restarts):
    gang.spec["recovery"] = {"maxRestarts": 0}
    pods = gang.start_all({"1/*": "train"})
    workers = [gang.worker(1, rank) for rank in (0, 1)]
    os.kill(pods[index].pid, number)
    assert gang.finish(pods[index]) != [0]
    wait_for(lambda: all(is_gone(worker["pid"]) for worker in workers), interval=0.02)

    assert gang.finish(gang.start(index), pods[1 - index]) == [0, 0]
    assert (gang.result.outcome, gang.result.restarts.count) == (Outcome.SUCCEEDED, restarts)
    if restarts:
        assert (gang.result.restarts.last.cause, gang.result.restarts.last.node) == (
            Cause.POD_LOST,
            f"node{index}",
        )


@pytest.mark.parametrize("act", ["train", "prepare"])
def test_a_stopped_gang_exits_non_zero_with_no_result_and_reports_its_last_step(gang, act):
    pods = gang.start_all({"*/*": act})
    gang.worker(1, 0), gang.worker(1, 1)
    wait_for(lambda: gang.report().progress, interval=0.02)
    for pod in pods:
        pod.terminate()
    assert gang.finish(*pods) == [143, 143]
    report = pods[0].termination_message()
    assert (report.outcome, report.progress.step, report.restarts.last) == (None, 1, None)
    assert not (gang.folder / "result.json").exists()


def test_of_two_pods_with_one_index_the_later_wins(gang):
    leader, earlier = gang.start_all({"1/*": "train"})
    stale_worker = gang.worker(1, 1)
    assert gang.finish(gang.start(1), leader, earlier) == [0, 0, 143]
    assert is_gone(stale_worker["pid"])


def test_a_pod_of_another_launch_cannot_join(gang):
    gang.start(0)
    gang.spec["attempt"] = 1
    stranger = gang.start(1)
    gang.spec["attempt"] = 0
    assert gang.finish(gang.start(1)) == [0]
    assert stranger.exitcode is None


def test_a_leader_whose_next_generation_is_taken_exits_without_a_result(gang):
    leader, follower = gang.start_all({"1/*": "train"})
    gang.worker(1, 0), gang.worker(1, 1)
    (gang.folder / "generations/2").mkdir()
    follower.kill()
    assert gang.finish(leader) == [143]
    assert not (gang.folder / "result.json").exists()


def test_a_volume_that_cannot_be_written_fails_the_run_through_the_termination_message(gang):
    gang.folder.touch()
    leader = gang.start(0)
    assert gang.finish(leader) == [1]
    assert (leader.termination_message().outcome, leader.termination_message().restarts.last.cause) == (
        "Failed",
        Cause.STORAGE_ERROR,
    )


def test_any_ranks_warning_reaches_the_report_even_with_a_name_that_is_not_text(gang):
    assert gang.run({"1/1": "warn"}).warnings == ["caf\\udce9.txt"]


@pytest.mark.parametrize("workers", ["fork", "spawn"])
def test_no_worker_keeps_a_low_limit_on_open_files(gang, monkeypatch, workers):
    """Rank 0 holds a socket for each rank, and containerd's soft limit is 1,024."""
    monkeypatch.setenv("KUBETRON_WORKERS", workers)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        gang.run({})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert [gang.worker(1, rank)["open files"] for rank in (0, 1)] == [[hard, hard]] * 2


def test_a_worker_that_the_kernel_kills_for_memory_fails_the_run_at_once(gang, tmp_path, monkeypatch):
    monkeypatch.setattr(oom, "CGROUP_ROOT", tmp_path)
    (tmp_path / "memory.events").write_text("oom 1\noom_kill 1\n")
    (tmp_path / "memory.max").write_text(f"{2**28}\n")
    result = gang.run({"1/1": "die", "1/0": "train"})
    fault = result.restarts.last
    assert (result.outcome, fault.cause, fault.node) == (Outcome.FAILED, Cause.OUT_OF_MEMORY, "node1")
    assert "the memory limit of 256Mi" in fault.message


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_over_ipv6_a_follower_dials_the_store_at_its_leaders_address_and_nccl_is_told_the_family(gang):
    pods = [gang.start(0, address="::1"), gang.start(1, address="::1", leader_host="::1")]
    assert gang.finish(*pods) == [0, 0]
    assert [gang.worker(1, rank)["NCCL_SOCKET_FAMILY"] for rank in (0, 1)] == ["AF_INET6"] * 2
    assert gang.worker(1, 1)["MASTER_ADDR"] == "::1"
