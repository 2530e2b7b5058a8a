"""A step or an evaluation may take any time, so long as its micro-batches keep passing."""

from contextlib import closing
from itertools import groupby
from unittest.mock import patch

import pytest

from kubetron.recipe.merge import merge
from kubetron.report import Activity, Outcome, Progress
from kubetron_trainer.contract import Heartbeat
from tests.launcher.gang import Gang
from tests.training.harness import TINY, run

MICRO_BATCHES = 8
CHANGES = {
    "training": {"steps": 2, "globalBatchSize": MICRO_BATCHES, "microBatchSize": 1},
    "parallelism": {"pipeline": 2},
    "evaluation": {"everySteps": 0, "testBatches": 3},
}


def send_every_heartbeat(ctx):
    from kubetron_trainer.training import progress

    patch.multiple(progress, HEARTBEAT_INTERVAL_SECONDS=0, LONG_STEP_SECONDS=0).start()


def test_each_stage_tells_of_each_forward_and_backward_pass(tmp_path):
    done = run(tmp_path, CHANGES, ranks=2, before=send_every_heartbeat)
    for channel in done.channels:
        told = [(news.activity, news.step) for news in channel.news if isinstance(news, Heartbeat)]
        counts = {key: len(list(same)) for key, same in groupby(told)}
        assert counts[Activity.TRAINING, 1] == 1 + 3 * MICRO_BATCHES  # twice forward, and once backward
        assert counts[Activity.EVALUATING, 2] == 1 + 2 * 3 * MICRO_BATCHES
    within = [progress.step for progress in done.told(Progress) if progress.seconds_since_step is not None]
    assert within == [0] * 3 * MICRO_BATCHES + [1] * 3 * MICRO_BATCHES + [2] * 2 * 3 * MICRO_BATCHES


@pytest.mark.long
def test_a_step_and_a_test_that_outlast_their_deadlines_are_no_stall(tmp_path):
    recovery = {"stallSeconds": 4, "maxRestarts": 0, "deadlines": {"evaluation": 4}}
    with closing(Gang(tmp_path)) as gang:
        gang.module = "tests.training.slow_trainer"
        gang.spec = merge(TINY, CHANGES) | {"recovery": recovery, "resources": {"device": "cpu", "nodes": 2}}
        assert gang.run(0.4).outcome is Outcome.SUCCEEDED
