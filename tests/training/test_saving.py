import os
import resource
import signal
import threading
import time
from unittest.mock import patch

import psutil
import pytest

from kubetron.report import Cause, SavedCheckpoint
from kubetron_trainer.checkpoints.index import CheckpointIndex
from kubetron_trainer.storage import checkpoint_store
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.worker import train
from tests.training.harness import EXPERTS, RankError, difference, read_metrics, run

EVERY_STEP = {"checkpoint": {"everySteps": 1}}
KEEP_ALL = {"checkpoint": {"keepLast": "all"}}
HALF = {"training": {"steps": 2}}


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def names(*steps, generation=1):
    return [f"step-{step:08d}-gen-{generation}" for step in steps]


@pytest.mark.parametrize("is_async", [True, False])
def test_each_save_is_told_and_only_the_last_are_kept(is_async, tmp_path):
    finished = run(tmp_path, EVERY_STEP, {"checkpoint": {"async": is_async}})
    assert [news.step for news in finished.told(SavedCheckpoint)] == [1, 2, 3, 4]
    assert saved(tmp_path) == names(3, 4)


def hurry_rank_1s_clock(ctx):
    from kubetron_trainer.checkpoints.save import CheckpointSaver

    if ctx.rank == 1:
        patch.object(CheckpointSaver, "is_overdue", True).start()


def test_all_ranks_save_when_the_clock_of_one_says_so(tmp_path):
    run(tmp_path, HALF, KEEP_ALL, ranks=2, before=hurry_rank_1s_clock)
    assert saved(tmp_path) == names(1, 2)


@pytest.mark.parametrize(("minutes", "steps"), [(1e-6, [1, 2]), (0, [2])])
def test_every_minutes_saves_by_the_clock_unless_it_is_off(minutes, steps, tmp_path):
    run(tmp_path, HALF, {"checkpoint": {"everyMinutes": minutes}})
    assert saved(tmp_path) == names(*steps)


def write_slowly(ctx):
    from kubetron_trainer.checkpoints.save import ShardWriter

    write = ShardWriter._write

    def after_a_wait(*args):
        time.sleep(1.5)
        write(*args)

    patch.object(ShardWriter, "_write", after_a_wait).start()


def test_a_save_holds_its_own_step_though_training_goes_on_beside_it(baseline, tmp_path):
    slow = run(tmp_path, {"checkpoint": {"everySteps": 2}}, stop={0: 3}, before=write_slowly)
    news = slow.channels[0].news
    assert news.index(slow.told(SavedCheckpoint)[0]) > news.index(slow.told()[3])
    assert saved(tmp_path) == names(2, 3)
    (RunDir(tmp_path).checkpoints.newest().path / checkpoint_store.MARKER).unlink()
    resumed = run(tmp_path)
    assert resumed.told(SavedCheckpoint)[0].step == 2
    assert resumed.metrics == baseline().metrics
    assert saved(tmp_path) == names(2) + names(4, generation=2)


def train_under_sigterm(ctx, channel):
    """Returns the processes that saving has started."""
    from kubetron_trainer.checkpoints.save import ShardWriter

    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, lambda *_: setattr(channel, "stop_from_poll", 0))
    write = ShardWriter._write

    def after_a_signal(*args):
        os.killpg(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
        write(*args)

    patch.object(ShardWriter, "_write", after_a_signal).start()
    return train(ctx, channel), len(psutil.Process().children())


def test_a_save_survives_sigterm_to_the_workers_group_and_starts_no_process(tmp_path):
    stopped = run(tmp_path, EVERY_STEP, {"training": {"steps": 100}}, work=train_under_sigterm)
    assert stopped.results == [(False, 0)]
    assert RunDir(tmp_path).checkpoints.newest().step == stopped.column("step")[-1]


def test_a_truncated_shard_sends_the_run_back_to_the_checkpoint_before(baseline, tmp_path):
    run(tmp_path, EVERY_STEP, {"training": {"steps": 3}})
    (shard,) = RunDir(tmp_path).checkpoints.newest().path.glob("*.distcp")
    os.truncate(shard, shard.stat().st_size - 1)
    resumed = run(tmp_path)
    assert resumed.told(SavedCheckpoint)[0].step == 2
    assert str(shard) in resumed.channels[0].warnings[0]
    assert resumed.metrics == baseline().metrics
    assert saved(tmp_path) == names(2) + names(4, generation=2)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_again_from_nothing(tmp_path):
    run(tmp_path, HALF)
    (shard,) = RunDir(tmp_path).checkpoints.newest().path.glob("*.distcp")
    shard.unlink()
    with pytest.raises(RankError, match=f"every checkpoint is damaged.*{shard} is missing") as failure:
        run(tmp_path)
    assert failure.value.cause == Cause.STORAGE_ERROR
    assert saved(tmp_path) == names(2)


def test_a_whole_checkpoint_that_has_diverged_is_not_called_damaged(baseline, tmp_path):
    run(tmp_path, EVERY_STEP, HALF)
    diverged, damaged = (found.path for found in RunDir(tmp_path).checkpoints.intact())
    (diverged / checkpoint_store.DIVERGED).touch()
    (shard,) = damaged.glob("*.distcp")
    shard.unlink()
    told = f"has diverged or is damaged.*{shard} is missing.*ignore to go on from {diverged.name}"
    with pytest.raises(RankError, match=told):
        run(tmp_path)
    resumed = run(tmp_path, {"recovery": {"onDivergence": "ignore"}})
    assert resumed.told(SavedCheckpoint)[0].path == str(diverged)
    assert resumed.column("loss") == baseline().column("loss")


def limit_rank_1s_files(ctx):
    if ctx.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_failed_write_is_told_by_its_own_rank_and_spares_the_last_good_checkpoint(tmp_path):
    run(tmp_path, HALF)
    with pytest.raises(RankError, match=r"cannot write .*step-00000004.*File too large") as failure:
        run(tmp_path, {"checkpoint": {"keepLast": 1}}, ranks=2, before=limit_rank_1s_files)
    assert (failure.value.rank, failure.value.cause) == (1, Cause.STORAGE_ERROR)
    assert RunDir(tmp_path).checkpoints.newest().step == 2


def be_replaced_while_writing(ctx):
    from kubetron_trainer.checkpoints.save import ShardWriter

    write = ShardWriter._write

    def then_be_replaced(*args):
        write(*args)
        ctx.run_dir.fence.claim_first()

    patch.object(ShardWriter, "_write", then_be_replaced).start()


def test_a_writer_that_was_replaced_neither_commits_nor_prunes(tmp_path):
    run(tmp_path, HALF)
    with pytest.raises(RankError, match="SupersededError"):
        run(tmp_path, {"checkpoint": {"keepLast": 1}}, before=be_replaced_while_writing)
    assert RunDir(tmp_path).checkpoints.newest().step == 2


def spoil_step_3(ctx):
    """One gradient overflows on the last rank, while the loss stays finite."""
    from kubetron_trainer.training.engine import Engine

    write_slowly(ctx)
    step_once = Engine.train

    def spoiled(engine, step, batch):
        if step == 3 and ctx.rank == ctx.world_size - 1:
            engine.chunks[0].module.decoder.final_layernorm.weight.register_hook(lambda grad: grad / 0)
        return step_once(engine, step, batch)

    patch.object(Engine, "train", spoiled).start()


def test_a_step_that_is_not_finite_is_neither_logged_nor_saved_but_the_save_before_it_is(tmp_path):
    with pytest.raises(RankError, match=r"step 3 is not finite; lower optimizer\.lr") as failure:
        run(tmp_path, {"checkpoint": {"everySteps": 2}}, ranks=2, before=spoil_step_3)
    assert failure.value.cause == Cause.NON_FINITE_LOSS
    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2]
    assert saved(tmp_path) == names(2)
    assert RunDir(tmp_path).checkpoints.newest().step == 2


def prune_only_once_step_3_has_begun(ctx):
    from kubetron_trainer.storage import retention
    from kubetron_trainer.training.engine import Engine

    has_begun, prune, step_once = threading.Event(), retention.prune, Engine.train

    def late(*args):
        assert has_begun.wait(20), "training waits for the pruning"
        prune(*args)

    def announced(engine, step, batch):
        if step == 3:
            has_begun.set()
        return step_once(engine, step, batch)

    patch.object(retention, "prune", late).start()
    patch.object(Engine, "train", announced).start()


def test_training_goes_on_beside_pruning_and_the_run_ends_after_it(tmp_path):
    settings = {"checkpoint": {"everySteps": 2, "keepLast": 1, "async": False}}
    run(tmp_path, settings, before=prune_only_once_step_3_has_begun)
    assert saved(tmp_path) == names(4)


def move_adams_state_in_every_step(ctx):
    from kubetron_trainer.training.engine import Engine

    step_once = Engine.train

    def moving(engine, step, batch):
        for state in engine.optimizer.chained_optimizers[0].optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].clone()
        return step_once(engine, step, batch)

    patch.object(Engine, "train", moving).start()


def test_a_tensor_that_has_moved_since_the_plan_is_saved_from_its_new_place(baseline, tmp_path):
    run(tmp_path, HALF, before=move_adams_state_in_every_step)
    assert run(tmp_path).metrics == baseline().metrics


def train_and_list_chunks_read(ctx, channel):
    from kubetron_trainer.checkpoints.index import CheckpointIndex

    read, chunks = CheckpointIndex.read_chunks, []

    def listed(index, wanted, buffer):
        chunks.extend(wanted)
        return read(index, wanted, buffer)

    patch.object(CheckpointIndex, "read_chunks", listed).start()
    train(ctx, channel)
    return chunks


@pytest.mark.parametrize("is_distributed", [True, False])
def test_replicas_read_each_chunk_once_between_them(is_distributed, baseline, tmp_path):
    changes = EXPERTS, {"optimizer": {"distributed": is_distributed}}
    run(tmp_path, *changes, HALF, ranks=2)
    stored = list(CheckpointIndex(RunDir(tmp_path).checkpoints.newest()).chunks())
    resumed = run(tmp_path, *changes, ranks=2, work=train_and_list_chunks_read)
    first, second = resumed.results
    assert sorted(first + second) == sorted(stored)
    assert 0.8 < sum(c.archive.length for c in first) / sum(c.archive.length for c in second) < 1.25
    assert difference(resumed, baseline(EXPERTS)) < 1e-4
