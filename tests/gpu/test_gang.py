"""Faults in one of several ranks, whose peers are then waiting for it in a collective."""

import time
from contextlib import closing

import pytest

from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE
from kubetron.report import Cause, Outcome
from tests.gpu.ranks import GangOnOneDevice
from tests.support.damage import flip, place_of_values
from tests.training.harness import PATIENCE_SECONDS, read_metrics
from tests.training.miniatures import split
from tests.training.test_parity import BF16, OVERLAP

STRUCK_STEP = 5
SAVING = {
    "model": {"hiddenDropout": 0.1},
    "training": {"steps": 8},
    "checkpoint": {"everySteps": 2, "keepLast": "all", "async": True},
    "recovery": {"stallSeconds": 30},
}
# No sum has more than two terms, so its order cannot change a bit.
LAYOUTS = {
    "dp2-overlap-bf16": (2, OVERLAP, BF16),
    "tp2-sp-pp2": (4, split(tensor=2, sequence=True, pipeline=2)),
}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture
def unbroken(layout, baseline):
    ranks, *changes = layout
    return baseline(SAVING, *changes, ranks=ranks).metrics


@pytest.fixture
def gang(layout, tmp_path):
    ranks, *changes = layout
    with closing(GangOnOneDevice(tmp_path, ranks, SAVING, *changes)) as made:
        yield made


def strike(gang, fault):
    return gang.start_all({1: {"kind": fault, "step": STRUCK_STEP}})


def finish(gang, pods, unbroken):
    """Returns the restarts of a run that must end as the unbroken one did."""
    began = time.monotonic()
    assert set(gang.finish(*pods, seconds=PATIENCE_SECONDS)) == {0}
    restarts = gang.result.restarts
    causes = {str(cause): count for cause, count in restarts.by_cause.items()}
    print(f"\nrestart {causes}: {restarts.lost_steps} steps lost, done in {time.monotonic() - began:.0f} s")
    assert (gang.result.outcome, read_metrics(gang.folder)) == (Outcome.SUCCEEDED, unbroken)
    return restarts


def stop(gang):
    """Evicts the second pod. Returns the others, and the checkpoint that all ranks saved for it."""
    pods = strike(gang, "evict")
    assert gang.finish(pods.pop(1), seconds=PATIENCE_SECONDS) == [INTERRUPTED_EXIT_CODE]
    saved = gang.report().checkpoint
    assert saved.step >= STRUCK_STEP
    return pods, gang.folder / saved.path


@pytest.mark.parametrize(("fault", "cause"), [("kill", Cause.WORKER_KILLED), ("freeze", Cause.STALLED)])
def test_a_struck_rank_is_named_and_no_number_changes(fault, cause, unbroken, gang):
    restarts = finish(gang, strike(gang, fault), unbroken)
    assert (restarts.by_cause, restarts.last.rank) == ({cause: 1}, 1)


def test_a_stopped_gang_resumes_with_no_step_lost(unbroken, gang):
    pods, _ = stop(gang)
    restarts = finish(gang, [*pods, gang.start(1)], unbroken)
    assert (restarts.by_cause, restarts.lost_steps) == ({}, 0)


def test_damage_to_one_ranks_file_sends_all_back_to_the_checkpoint_before(unbroken, gang):
    pods, checkpoint = stop(gang)
    flip(*place_of_values(checkpoint, "optimizer.state.exp_avg.", "__1_"))
    assert finish(gang, [*pods, gang.start(1)], unbroken).by_cause == {Cause.DAMAGED_CHECKPOINT: 1}
