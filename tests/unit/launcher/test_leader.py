"""The leader's decisions and counts, with no process and no network."""

import errno
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from kubetron.report import Activity, Cause, Fault, Outcome, Progress, SavedCheckpoint, now
from kubetron_trainer.contract import Heartbeat
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.leader import Leader
from kubetron_trainer.launcher.leader.rendezvous import JoinedAgent
from kubetron_trainer.launcher.protocol import Abort, Done, Join, Leaving, Liveness, Start, Stop, WorkerUpdate
from kubetron_trainer.storage import fence
from kubetron_trainer.storage.ownership import take_run_dir
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.recipes import OWNER, launch_of, tiny
from tests.unit.trainer.test_checkpoint_store import save


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Mock(return_value=1000.0)
    monkeypatch.setattr(time, "monotonic", clock)
    return clock


class Run:
    """A leader and two agents that have joined it. A step takes two seconds."""

    def __init__(self, folder, owner=OWNER, step=None, was_silent=False, **spec):
        launch = launch_of(tiny(resources={"nodes": 2}, **spec), owner=owner)
        self.config = replace(
            LauncherConfig.standalone(launch, folder), agent_count=2, node="node0", is_pod=True
        )
        take_run_dir(self.config.run_dir, launch)
        self.leader = Leader(self.config)
        self.leader.start()
        joins = [
            Join(
                identity=launch.identity,
                index=i,
                node=f"node{i}",
                pod_uid=self.config.pod_uid,
                started=0,
                step=step,
            )
            for i in (0, 1)
        ]
        self.agents = [
            JoinedAgent(Mock(), join.model_copy(update={"leader_fell_silent": was_silent})) for join in joins
        ]
        self.join()

    @property
    def report(self):
        return self.leader.report

    @property
    def last_message(self):
        return self.agents[0].send.call_args.args[0]

    def join(self):
        for agent in self.agents:
            self.leader.on_message(agent, agent.join)

    def train(self, first, last, saving=()):
        self.leader.on_message(self.agents[0], WorkerUpdate(activity=Activity.TRAINING))
        for step in range(first, last + 1):
            heartbeat = Heartbeat(activity=Activity.TRAINING, step=step, trained_seconds=2 * step)
            self.leader.on_message(self.agents[0], WorkerUpdate(heartbeat=heartbeat))
            if step in saving:
                saved = SavedCheckpoint(step=step, path="", time=now(), trained_seconds=2 * step)
                self.leader.on_message(self.agents[0], WorkerUpdate(checkpoint=saved))

    def crash(self, cause=Cause.WORKER_KILLED, message="", index=1, **result):
        fault = Fault(cause=cause, message=message, rank=index, node=f"node{index}")
        self.leader.on_message(self.agents[index], Done(fault=fault, **result))
        self.leader.on_message(self.agents[1 - index], Done())


def test_steps_past_the_checkpoint_are_kept_until_a_fault_and_then_lost(tmp_path):
    run = Run(tmp_path)
    run.train(0, 7, saving=[4])
    assert run.report.kept_seconds == 14
    run.crash()
    assert run.report.kept_seconds == 8
    run.join()
    run.train(4, 6)
    assert (run.report.kept_seconds, run.report.restarts.lost_steps) == (12, 3)
    run.crash(Cause.OUT_OF_MEMORY)
    assert (run.report.kept_seconds, run.report.restarts.lost_steps) == (8, 5)


@pytest.mark.parametrize("cause", [Cause.DIVERGED, Cause.NON_FINITE_LOSS])
@pytest.mark.parametrize("healthy", [0, 2])
def test_a_run_that_has_diverged_reports_the_checkpoint_that_the_next_attempt_takes(cause, healthy, tmp_path):
    run = Run(tmp_path)
    run.train(0, 5, saving=[2, 4])
    if healthy:
        save(tmp_path, healthy)
    run.crash(cause)
    assert (run.report.outcome, run.report.restarts.lost_steps) == (Outcome.FAILED, 5 - healthy)
    assert (run.report.checkpoint.step if run.report.checkpoint else 0) == healthy


def test_going_back_past_a_damaged_checkpoint_loses_its_steps_too(tmp_path):
    run = Run(tmp_path)
    run.train(0, 5, saving=[2, 4])
    run.crash()
    run.join()
    run.train(2, 2)
    assert (run.report.kept_seconds, run.report.restarts.lost_steps) == (4, 3)


def test_totals_outlive_the_leader_and_an_edit_but_not_the_recipe(tmp_path):
    Run(tmp_path).train(0, 7, saving=[4])
    successor = Run(tmp_path, step=7)
    successor.train(4, 6, saving=[6])
    edited = Run(tmp_path, optimizer={"lr": 0.5})
    edited.train(6, 8, saving=[8])
    restarts = edited.report.restarts
    assert (restarts.by_cause, restarts.lost_steps, edited.report.kept_seconds) == ({"PodLost": 1}, 3, 16)

    recreated = Run(tmp_path, OWNER.model_copy(update={"uid": "uid-2"}))
    recreated.train(8, 9)
    assert (recreated.report.restarts.count, recreated.report.kept_seconds) == (0, 2)


def test_the_loss_curve_outlives_the_leader_and_forgets_lost_steps(tmp_path):
    def send_progress(run, step, loss):
        run.leader.on_message(run.agents[0], WorkerUpdate(progress=Progress(step=step, steps=9, loss=loss)))

    run = Run(tmp_path)
    for step in (2, 4, 6):
        send_progress(run, step, 10 - step)
    run.train(0, 7, saving=[4])
    successor = Run(tmp_path, step=7)
    send_progress(successor, 5, 5.5)
    assert successor.report.progress.loss_curve == "2:8 4:6 5:5.5"


def test_a_fault_log_from_before_causes_were_counted_is_carried_on(tmp_path):
    identity = launch_of(tiny(resources={"nodes": 2})).identity.model_dump_json()
    old = '"restarts": {"count": 2}, "charged": 2, "checkpointStep": 4'
    (tmp_path / "faults.json").write_text(f'{{"formatVersion": 1, "identity": {identity}, {old}}}')
    run = Run(tmp_path)
    run.crash()
    assert (run.report.restarts.count, run.leader.tracker.fault_log.charged) == (3, 3)


@pytest.mark.parametrize("budget", [0, 1])
def test_a_crash_just_before_the_notice_of_an_eviction_is_not_charged(tmp_path, budget):
    run = Run(tmp_path, recovery={"maxRestarts": budget})
    run.train(0, 1)
    run.crash(Cause.WORKER_ERROR, index=0)
    run.leader.on_message(run.agents[1], Leaving())
    assert (run.report.outcome, run.report.restarts.by_cause) == (None, {"Interrupted": 1})
    assert (run.leader.tracker.fault_log.charged, run.report.absent) == (0, [])


def test_a_crash_with_no_eviction_after_it_stands(tmp_path, clock):
    run = Run(tmp_path, recovery={"maxRestarts": 1})
    run.crash()
    run.join()
    run.train(0, 1)
    run.crash(index=0)
    clock.return_value += 3
    run.leader.tick()
    assert (run.report.outcome, run.report.restarts.by_cause) == (Outcome.FAILED, {"WorkerKilled": 1})


def test_a_node_that_faults_again_and_again_is_suspect_across_checkpoints(tmp_path):
    run = Run(tmp_path)
    for step, cause in enumerate([Cause.WORKER_KILLED, Cause.STALLED, Cause.WORKER_ERROR]):
        assert run.report.suspect_nodes == []
        run.train(step, step + 1, saving=[step + 1])
        run.crash(cause, "CUDA error: uncorrectable ECC error encountered")
        run.join()
    assert run.report.suspect_nodes == ["node1"]
    assert isinstance(run.last_message, Start)


def test_an_error_of_the_recipe_blames_no_node(tmp_path):
    run = Run(tmp_path, recovery={"maxRestarts": 9})
    for _ in range(5):
        run.crash(Cause.WORKER_ERROR, "CUDA error: device-side assert triggered", index=0)
        run.join()
    assert (run.report.restarts.count, run.report.suspect_nodes) == (5, [])


def test_the_last_restart_waits_a_while_for_a_suspect_nodes_pod_to_be_moved(tmp_path, clock):
    run = Run(tmp_path)
    for _ in range(3):
        run.crash()
        run.join()
    assert (run.report.activity, run.report.suspect_nodes) == (Activity.JOINING, ["node1"])
    clock.return_value += 31
    run.leader.tick()
    assert isinstance(run.last_message, Start)


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_missing_gpu_is_the_nodes_fault_only_in_a_run_that_has_trained(tmp_path, has_trained):
    run = Run(tmp_path)
    if has_trained:
        run.train(0, 1)
    run.crash(Cause.NO_DEVICE)
    expected = (None, ["node1"]) if has_trained else (Outcome.FAILED, [])
    assert (run.report.outcome, run.report.suspect_nodes) == expected


def test_an_agent_that_waited_long_for_the_one_that_has_just_finished_is_given_a_moment(tmp_path, clock):
    run = Run(tmp_path)
    run.leader.on_message(run.agents[0], Liveness(state="overdue"))
    run.leader.on_message(run.agents[1], Done(finished=True))
    assert isinstance(run.last_message, Start)
    clock.return_value += 6
    run.leader.tick()
    assert run.last_message == Abort(dump_stacks=True)


def test_a_storage_error_that_is_final_is_not_retried(tmp_path):
    run = Run(tmp_path)
    run.crash(Cause.STORAGE_ERROR, is_final=True)
    assert (run.report.outcome, run.report.restarts.count) == (Outcome.FAILED, 0)


@pytest.mark.parametrize(("was_silent", "node"), [(True, "node0"), (False, "node1")])
def test_a_replaced_leader_takes_the_blame_for_a_silence_only_if_it_was_silent_too(
    tmp_path, was_silent, node
):
    run = Run(tmp_path)
    run.leader.on_disconnect(run.agents[1], 0, fell_silent=True)
    run.leader.on_message(run.agents[0], Done())
    assert run.report.restarts.last.node == "node1"
    restarts = Run(tmp_path, was_silent=was_silent).report.restarts
    assert (restarts.by_cause, restarts.last.node) == ({"NodeLost": 1}, node)


def test_a_new_leader_reports_the_agents_of_the_old_one_that_do_not_come(tmp_path, clock):
    successor = Leader(Run(tmp_path).config)
    successor.start()
    assert successor.report.absent == []
    clock.return_value += 25
    assert [(absence.index, absence.seconds) for absence in successor.report.absent] == [(1, 25)]


def test_a_replaced_leader_cannot_end_the_run(tmp_path):
    stale = Run(tmp_path)
    Run(tmp_path)
    stale.leader.end_run(Fault(cause=Cause.STORAGE_ERROR, message=""))
    assert (stale.last_message.kind, (tmp_path / "result.json").exists()) == ("dismiss", False)


def test_an_outage_of_the_volume_is_waited_out(tmp_path, monkeypatch, clock):
    run = Run(tmp_path)
    with monkeypatch.context() as outage:
        outage.setattr(fence.Fence, "claim_after", Mock(side_effect=OSError(errno.EIO, "I/O error")))
        run.crash(Cause.STORAGE_ERROR)
        clock.return_value += 300
        run.leader.tick()
    run.leader.tick()
    assert (run.report.outcome, run.report.restarts.count, run.last_message.kind) == (None, 1, "rejoin")


def test_going_back_and_forth_between_checkpoints_does_not_renew_the_budget(tmp_path):
    run = Run(tmp_path)
    for step in (100, 50, 100, 50):
        run.leader.on_message(
            run.agents[0], WorkerUpdate(checkpoint=SavedCheckpoint(step=step, path="", time=now()))
        )
        run.crash(Cause.STORAGE_ERROR)
        run.join()
    assert run.report.outcome is Outcome.FAILED


def test_a_replaced_leader_no_longer_writes(tmp_path):
    stale = Run(tmp_path)
    Run(tmp_path)
    before = (tmp_path / "faults.json").read_text()
    stale.train(0, 3, saving=[3])
    stale.crash(Cause.BAD_DATA)
    assert stale.leader.is_superseded
    assert (tmp_path / "faults.json").read_text() == before
    assert not (tmp_path / "result.json").exists()


def test_at_the_deadline_the_workers_save_before_the_run_fails(tmp_path):
    run = Run(tmp_path)
    run.train(0, 2)
    run.leader.on_timeout(Fault(cause=Cause.DEADLINE_EXCEEDED, message=""))
    assert (run.last_message, run.report.outcome) == (Stop(), None)
    run.train(3, 3, saving=[3])
    for agent in run.agents:
        run.leader.on_message(agent, Done())
    assert (run.report.outcome, run.report.restarts.lost_steps) == (Outcome.FAILED, 0)


def test_the_save_that_filled_the_volume_is_cleared_away_so_that_the_run_can_go_on(tmp_path, monkeypatch):
    run = Run(tmp_path)
    unfinished, claim = RunDir(tmp_path).checkpoints.path_for(4, 1), fence.Fence.claim_after
    unfinished.mkdir(parents=True)

    def claim_if_there_is_room(*arguments):
        if unfinished.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return claim(*arguments)

    monkeypatch.setattr(fence.Fence, "claim_after", claim_if_there_is_room)
    run.crash(Cause.STORAGE_ERROR)
    assert (run.report.outcome, run.report.restarts.by_cause) == (None, {"StorageError": 1})
