import gc
import json
import math
import sys
import threading
import time
from unittest.mock import patch

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kubetron.report import Activity, Cause
from kubetron_trainer.contract import Heartbeat
from kubetron_trainer.storage import checkpoint_store
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.worker import train
from tests.training.harness import EXPERTS, RankError, in_worker, read_metrics, run

DROPOUT = {"model": {"hiddenDropout": 0.1, "attentionDropout": 0.1}}


def evaluated(every_steps):
    return {"evaluation": {"everySteps": every_steps, "batches": 2}}


def test_logged_evaluated_and_last_steps_get_a_line_in_metrics_and_tensorboard(tmp_path):
    logging = {"training": {"steps": 7}, "logging": {"everySteps": 3, "tensorboard": True}}
    finished = run(tmp_path, logging, evaluated(4))
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [3, 4, 6, 7]
    assert list(lines[0]) == ["step", "loss", "gradNorm", "lr", "tokens", "stepSeconds", "tokensPerSecond"]
    assert [line["step"] for line in lines if "validationLoss" in line] == [4, 7]
    assert {3, 4, 6, 7} <= {news.step for news in finished.told()}

    last = finished.told()[-1]
    assert (last.loss, last.validation_loss) == (lines[-1]["loss"], lines[-1]["validationLoss"])
    assert last.tokens_per_second > 0
    assert last.step_seconds > 0
    assert 0.05 < last.peak_memory_gib < 4
    assert last.gpu is None
    assert last.eta
    assert finished.told(Activity) == [
        *(Activity.STARTING, Activity.PREPARING_DATA, Activity.LOADING),
        *(Activity.TRAINING, Activity.EVALUATING) * 2,
        Activity.SAVING,
    ]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {event.step: event.value for event in board.Scalars("loss")} == pytest.approx(
        {line["step"]: line["loss"] for line in lines}
    )


def be_impatient(ctx):
    from kubetron_trainer.training import progress

    patch.object(progress, "REPORT_INTERVAL_SECONDS", 0).start()


def test_progress_is_told_by_the_clock_between_logged_steps_and_only_by_rank_0(tmp_path):
    finished = run(tmp_path, {"logging": {"everySteps": 100}}, ranks=2, before=be_impatient)
    assert {news.step for news in finished.told()} == {0, 1, 2, 3, 4}
    assert {type(news) for news in finished.channels[1].news} == {Heartbeat}
    assert {heartbeat.step for heartbeat in finished.channels[1].news} == {None, 0, 1, 2, 3, 4}


def test_a_line_torn_by_a_crash_does_not_spoil_the_next(baseline, tmp_path):
    run(tmp_path, {"training": {"steps": 2}})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step":3,"lo' + "\0" * 10_000)
    assert run(tmp_path).metrics == baseline().metrics


def before_each_call(owner, name, hook):
    function = getattr(owner, name)

    def hooked(*args):
        hook(*args)
        return function(*args)

    patch.object(owner, name, hooked).start()


def train_on_a_slow_volume(ctx, channel):
    """No line is written until step 3 has begun. Gives the steps that were in the file at each commit."""
    from kubetron_trainer.training.engine import Engine
    from kubetron_trainer.training.loggers import MetricsWriter

    is_ahead, logged = threading.Event(), []

    def stall(*_):
        assert is_ahead.wait(30), "a step waited for a line"
        time.sleep(0.3)

    before_each_call(Engine, "train", lambda _, step, batch: step == 3 and is_ahead.set())
    before_each_call(MetricsWriter, "_write", stall)
    before_each_call(
        checkpoint_store.CheckpointStore, "commit", lambda *_: logged.append(steps_logged(ctx.run_dir.path))
    )
    train(ctx, channel)
    return logged


def steps_logged(folder):
    return [line["step"] for line in read_metrics(folder)]


def test_steps_run_ahead_of_a_slow_volume_but_a_checkpoint_waits_for_its_lines(tmp_path):
    saving = {"checkpoint": {"everySteps": 3, "async": False}}
    assert run(tmp_path, saving, work=train_on_a_slow_volume).results == [[[1, 2, 3], [1, 2, 3, 4]]]


def test_a_stop_at_an_evaluated_step_has_its_line_before_the_save_and_its_loss_before_the_end(tmp_path):
    stopped = run(tmp_path, evaluated(3), stop={0: 3}, work=train_on_a_slow_volume)
    assert stopped.results == [[[1, 2, 3]]]
    assert "validationLoss" in stopped.metrics[-1]


def lose_the_volume_for_line_2(ctx):
    from kubetron_trainer.training.loggers import JsonLinesLogger

    def aim(logger, metrics):
        name = "gone/metrics.jsonl" if metrics.step == 2 else "metrics.jsonl"
        patch.object(logger, "_path", ctx.run_dir.path / name).start()

    before_each_call(JsonLinesLogger, "log", aim)


def be_replaced_before_line_2(ctx):
    from kubetron_trainer.training.loggers import MetricsWriter

    def replace(_, metrics):
        if metrics.step == 2:
            ctx.run_dir.fence.claim_first()

    before_each_call(MetricsWriter, "_write", replace)


@pytest.mark.parametrize("steps", [2, 100_000], ids=["at-the-end", "midway"])
@pytest.mark.parametrize(
    ("mishap", "words"),
    [(lose_the_volume_for_line_2, "cannot write"), (be_replaced_before_line_2, "SupersededError")],
)
def test_a_line_that_cannot_be_written_fails_the_run_and_nothing_follows_it(mishap, words, steps, tmp_path):
    with pytest.raises(RankError, match=words):
        run(tmp_path, {"training": {"steps": steps}}, before=mishap)
    assert steps_logged(tmp_path) == [1]
    assert RunDir(tmp_path).checkpoints.newest() is None


def train_and_count_reads(ctx, channel):
    """How often each step's tensors are read by the trainer's own code. On a GPU each read is a wait."""
    import torch

    reads = []

    def note(_):
        caller = sys._getframe(2).f_globals["__name__"]
        # The CPU adaptation only passes on Megatron's calls.
        if caller.startswith("kubetron_trainer.") and caller != "kubetron_trainer.compat.cpu":
            reads.append(channel.polls)

    for name in ("item", "tolist", "__float__", "__int__", "__bool__"):
        before_each_call(torch.Tensor, name, note)
    train(ctx, channel)
    return [reads.count(step) for step in (1, 2, 3)]


def test_a_step_reads_the_device_once_for_all_its_losses_and_flags(tmp_path):
    counted = run(tmp_path, EXPERTS, {"model": {"mtp": {"layers": 1}}}, work=train_and_count_reads)
    assert counted.results == [[1, 1, 1]]


def test_evaluation_does_not_disturb_training(baseline, tmp_path):
    watched = run(tmp_path, DROPOUT, evaluated(1))
    assert watched.column("loss") == baseline(DROPOUT).column("loss")


def test_evaluation_reads_the_same_samples_each_time_without_dropout(tmp_path):
    frozen = run(tmp_path, DROPOUT, evaluated(1), {"optimizer": {"lr": 1e-30}})
    assert len(set(frozen.column("validationLoss"))) == 1
    assert len(set(frozen.column("loss"))) == 4


def test_a_stop_at_an_evaluated_step_saves_first(tmp_path):
    stopped = run(tmp_path, evaluated(2), stop={0: 2})
    assert stopped.results == [False]
    assert stopped.told(Activity)[-2:] == [Activity.SAVING, Activity.EVALUATING]
    assert RunDir(tmp_path).checkpoints.newest().step == 2
    assert "validationLoss" in stopped.metrics[-1]


def test_a_stop_at_the_last_step_is_a_finished_run(tmp_path):
    assert run(tmp_path, stop={0: 4}).results == [True]


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ({"type": "constant"}, [0, 1, 1, 1, 1, 1, 1]),
        ({"type": "linear"}, [0, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ({"type": "wsd", "cooldownSteps": 2}, [0, 1, 1, 1, 0.6, 0.2, 0.2]),
        ({"type": "cosine"}, [0, *(0.6 + 0.4 * math.cos(math.pi * done / 4) for done in range(5)), 0.2]),
    ],
    ids=["constant", "linear", "wsd", "cosine"],
)
def test_each_step_logs_the_rate_that_its_schedule_gave_it(schedule, shares, tmp_path):
    common = {"warmupSteps": 1, "decaySteps": 5, "minLrRatio": 0.2}
    finished = run(tmp_path, {"training": {"steps": 7}, "schedule": common | schedule})
    assert finished.column("lr") == pytest.approx([0.01 * share for share in shares])


def test_auxiliary_losses_are_logged_and_evaluation_adds_nothing_to_them(baseline, tmp_path):
    predicting = {"model": {"mtp": {"layers": 1}}}
    watched = run(tmp_path, EXPERTS, predicting, evaluated(1), {"logging": {"tensorboard": True}})
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("auxLoss", "mtpLoss"):
        assert watched.column(name) == baseline(EXPERTS, predicting).column(name)
        assert [event.value for event in board.Scalars(name)] == pytest.approx(watched.column(name))


def train_and_note_collections(ctx, channel):
    """The steps in which Python collected, from the first step's end on."""
    steps = []
    gc.callbacks.append(lambda phase, _: phase == "start" and channel.polls and steps.append(channel.polls))
    train(ctx, channel)
    return steps


def test_garbage_is_collected_at_the_steps_asked_for_and_at_no_other(tmp_path):
    assert run(tmp_path, {"training": {"gcEverySteps": 2}}, work=train_and_note_collections).results == [
        [2, 4]
    ]


def test_padding_stays_out_of_the_softmax(tmp_path):
    uniform = run(tmp_path, {"model": {"initStd": 1e-6}, "training": {"steps": 1}})
    assert uniform.column("loss") == pytest.approx([math.log(200)], abs=1e-5)


def test_a_worker_that_was_not_preloaded_trains_the_same_and_prints_only_its_own_lines(
    baseline, tmp_path, capfd
):
    run(tmp_path, {"training": {"steps": 2}})
    capfd.readouterr()
    resumed = run(tmp_path, {"logging": {"tensorboard": True}}, start_method="spawn")
    printed = capfd.readouterr()
    assert [line.split()[0] for line in printed.out.splitlines()] == ["training", "step", "step", "saved"]
    assert printed.err == ""
    assert resumed.metrics == baseline().metrics


def threads_of_the_fork_server():
    return psutil.Process().parent().num_threads()


def test_preloading_starts_no_thread():
    assert in_worker(threads_of_the_fork_server) == 1


@pytest.mark.parametrize(
    ("changes", "cause", "words"),
    [
        ({"resources": {"device": "gpu"}}, Cause.NO_DEVICE, "torch finds 0"),
        ({"training": {"kernels": "transformerEngine"}}, Cause.BAD_CONFIGURATION, r"training\.kernels"),
        ({"parallelism": {"sequence": True}}, Cause.BAD_CONFIGURATION, "Megatron refuses"),
        ({"model": {"hiddenSize": 2**20, "vocabSize": 2**24}}, Cause.OUT_OF_MEMORY, "microBatchSize"),
        ({"optimizer": {"lr": 1e30}}, Cause.NON_FINITE_LOSS, r"optimizer\.lr"),
    ],
    ids=["no-gpu", "no-transformer-engine", "bad-model", "out-of-memory", "divergence"],
)
def test_a_known_failure_has_its_cause_and_a_fix(changes, cause, words, tmp_path):
    with pytest.raises(RankError, match=words) as failure:
        run(tmp_path, changes)
    assert failure.value.cause == cause
    assert RunDir(tmp_path).checkpoints.newest() is None
