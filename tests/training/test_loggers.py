"""The table of metrics loggers, and the line on the console."""

import json
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from kubetron.planning.hardware import model_named
from kubetron.planning.time import mfu
from kubetron_trainer.worker import train
from tests.training.harness import in_worker, recipe_of, run


def train_with_one_more_logger(ctx, channel):
    from kubetron_trainer.training.loggers import LOGGERS, MetricsLogger

    calls = []

    class Tracker(MetricsLogger):
        def __init__(self, ctx, first_step):
            calls.append(first_step)

        def log(self, metrics):
            calls.append(metrics.to_json())

        def close(self):
            calls.append("closed")

    with patch.dict(LOGGERS, tracker=Tracker):
        train(ctx, channel)
    return calls


def test_a_logger_in_the_table_gets_each_line_of_metrics_on_rank_0_alone(tmp_path):
    tested = {"evaluation": {"everySteps": 2, "batches": 1, "testBatches": 1}}
    on_rank_0, on_rank_1 = run(tmp_path, tested, ranks=2, work=train_with_one_more_logger).results
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 4]
    assert on_rank_0 == [1, *lines, "closed"]
    assert on_rank_1 == []


def print_steps(recipe, *steps):
    from kubetron_trainer.training.loggers import ConsoleLogger
    from kubetron_trainer.training.metrics import StepMetrics

    logger = ConsoleLogger(SimpleNamespace(recipe=recipe), 1)
    with redirect_stdout(StringIO()) as printed:
        for values in steps:
            logger.log(StepMetrics(**values))
    return printed.getvalue()


def test_the_console_shows_the_values_that_a_step_has():
    skipped = {"step": 7, "lr": 0.01, "loss_scale": 1024, "skipped": True, "step_seconds": 0.5}
    last = {"step": 100, "loss": 2.5, "grad_norm": 1, "validation_loss": 3, "test_loss": 4, "auxLoss": 1.0}
    assert in_worker(print_steps, recipe_of({"training": {"steps": 100}}), skipped, last) == (
        "step   7/100  lr 1.00e-02  loss scale 1024  skipped  0.50 s\n"
        "step 100/100  loss 2.5000  grad norm 1.000  validation loss 3.0000  test loss 4.0000\n"
    )


def line_on_a_gpu(name):
    from kubetron_trainer.training.metrics import StepMetrics, with_speed

    metrics = StepMetrics(step=1, step_tokens=32, peak_memory_gib=3.5)
    return with_speed(metrics, recipe_of(), 0.5, name).to_json()


def test_a_line_on_a_gpu_has_the_memory_and_the_mfu_of_the_tokens_that_are_not_padding():
    line = in_worker(line_on_a_gpu, "NVIDIA H100 80GB HBM3")
    assert (line["tokensPerSecond"], line["peakMemoryGiB"]) == (64, 3.5)
    assert line["mfu"] == pytest.approx(mfu(recipe_of(), model_named("NVIDIA H100 80GB HBM3"), 1.0))
    assert "mfu" not in in_worker(line_on_a_gpu, "another")
