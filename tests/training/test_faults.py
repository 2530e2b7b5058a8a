"""Kills in the middle of a save, writes that hang, stops during an evaluation, and slow ranks."""

import errno
import os
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from kubetron.report import Activity, Cause, SavedCheckpoint
from kubetron_trainer.storage import atomic, checkpoint_store, retention
from kubetron_trainer.storage.run_dir import RunDir
from tests.training.harness import RankError, run
from tests.training.miniatures import DEEP

EVERY_STEP = {"checkpoint": {"everySteps": 1, "keepLast": 1, "async": False}}


def die_at(point, ctx):
    """In the second save, or in the first pruning, which waits for the loss to vouch for that save."""
    from kubetron_trainer.checkpoints.save import ShardWriter

    owner, name, call = {
        "before the shards": (ShardWriter, "_write", 2),
        "before the index": (ShardWriter, "finish", 2),
        "before the marker": (atomic, "write_atomically", 2),
        "before pruning": (retention, "prune", 2),
        "while pruning": (checkpoint_store, "remove_files", 1),
    }[point]
    original, calls = getattr(owner, name), []

    def deadly(*args, **kwargs):
        calls.append(args)
        return os._exit(137) if len(calls) == call else original(*args, **kwargs)

    patch.object(owner, name, deadly).start()


@pytest.mark.parametrize(
    ("point", "step"),
    [
        ("before the shards", 1),
        ("before the index", 1),
        ("before the marker", 1),
        ("before pruning", 2),
        ("while pruning", 3),
    ],
)
def test_a_kill_at_any_point_of_a_save_needs_no_cleaning_up(point, step, baseline, tmp_path):
    with pytest.raises(EOFError):
        run(tmp_path, EVERY_STEP, before=partial(die_at, point))
    resumed = run(tmp_path, EVERY_STEP)
    assert resumed.told(SavedCheckpoint)[0].step == step
    assert resumed.metrics == baseline().metrics
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000004-gen-2"]


def fail_to_read_step_3(ctx):
    open_file = Path.open

    def failing(path, *args, **kwargs):
        if path.match("step-00000003-*/*.distcp"):
            raise OSError(errno.EIO, "Input/output error")
        return open_file(path, *args, **kwargs)

    patch.object(Path, "open", failing).start()


def test_a_volume_that_fails_is_no_damage_and_is_tried_twice(baseline, tmp_path):
    run(tmp_path, {"checkpoint": {"everySteps": 1}, "training": {"steps": 3}})
    for _ in range(2):
        assert RunDir(tmp_path).checkpoints.newest().step == 3
        with pytest.raises(RankError, match=r"cannot load .*Input/output error") as failure:
            run(tmp_path, before=fail_to_read_step_3)
        assert failure.value.cause == Cause.STORAGE_ERROR
    assert RunDir(tmp_path).checkpoints.damage_notes() == []
    resumed = run(tmp_path)
    assert resumed.told(SavedCheckpoint)[0].step == 2
    assert "has failed to load 2 times" in resumed.channels[0].warnings[0]
    assert resumed.metrics == baseline().metrics


def hang_in_the_first_write(ctx):
    from kubetron_trainer.checkpoints.save import CheckpointSaver, ShardWriter

    patch.object(CheckpointSaver, "is_overdue", property(lambda saver: saver.pending_step is None)).start()
    patch.object(ShardWriter, "_write", lambda *_: time.sleep(600)).start()


def test_a_write_that_hangs_beside_training_has_a_deadline(tmp_path):
    endless = {"training": {"steps": 10**6}, "recovery": {"deadlines": {"save": 1}}}
    with pytest.raises(RankError, match="step 1 has not been written in 1 s") as failure:
        run(tmp_path, endless, before=hang_in_the_first_write)
    assert failure.value.cause == Cause.STALLED


def take_every_evaluation_for_long(ctx):
    from kubetron_trainer.training import trainer

    patch.object(trainer, "SHORT_EVALUATION_SECONDS", 0).start()


def test_a_stop_during_a_long_evaluation_saves_at_once(tmp_path):
    evaluated = {"evaluation": {"everySteps": 2, "batches": 3}, "parallelism": {"pipeline": 2}}
    stopped = run(tmp_path / "run", evaluated, ranks=2, stop={1: 3}, before=take_every_evaluation_for_long)
    assert stopped.told(Activity)[-2:] == [Activity.EVALUATING, Activity.SAVING]
    assert (stopped.results, RunDir(stopped.folder).checkpoints.newest().step) == ([False, False], 2)
    resumed = run(tmp_path / "run", evaluated, ranks=2)
    unbroken = run(tmp_path / "unbroken", evaluated, ranks=2).metrics
    del unbroken[1]["validationLoss"]
    assert resumed.metrics == unbroken


def pace_attention(seconds, ctx):
    """On a clock that only attention moves, so that a busy machine changes nothing."""
    from types import SimpleNamespace

    from kubetron_trainer.training import stragglers

    clock, watch = [0.0], stragglers.StragglerDetector.__init__

    def attend(*_):
        clock[0] += seconds[ctx.rank]

    def watch_paced(self, comm, chunks, warn):
        watch(self, comm, chunks, warn)
        for name, module in chunks[0].named_modules():
            if name.endswith("core_attention"):
                module.register_forward_pre_hook(attend)

    patch.object(stragglers.StragglerDetector, "__init__", watch_paced).start()
    paced_time = SimpleNamespace(perf_counter=lambda: clock[0], monotonic=time.monotonic)
    patch.multiple(stragglers, time=paced_time, WINDOW_STEPS=1, WINDOW_SECONDS=0).start()
    os.environ["KUBETRON_NODE_NAME"] = f"node{ctx.rank}"


@pytest.mark.parametrize("layout", [{}, {"tensor": 2}, {"pipeline": 2}], ids=str)
def test_a_steadily_slower_rank_is_named_once(layout, tmp_path):
    slow = run(tmp_path, {"parallelism": layout}, ranks=2, before=partial(pace_attention, [1, 3]))
    (warning,) = slow.channels[0].warnings + slow.channels[1].warnings
    assert warning.startswith("rank 1 on node1 steadily takes 3.0 times as long")


def test_a_stage_with_more_layers_is_not_slow(tmp_path):
    uneven = {"parallelism": {"pipeline": 2, "pipelineLayout": "Et|tttL"}}
    finished = run(tmp_path, DEEP, uneven, ranks=2, before=partial(pace_attention, [1, 1]))
    assert [channel.warnings for channel in finished.channels] == [[], []]
