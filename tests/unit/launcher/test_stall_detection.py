import pytest

from kubetron.recipe.schema.runtime import Recovery
from kubetron.report import Activity
from kubetron_trainer.contract import Heartbeat
from kubetron_trainer.launcher.agent.stall_watchdog import RankWatchdog
from kubetron_trainer.launcher.leader.stall_detector import diagnose_stall
from kubetron_trainer.launcher.protocol import RankStack

WAITING, ELSEWHERE = {"is_waiting": True, "frames": ["reduce"]}, {"is_waiting": True, "frames": ["receive"]}
BUSY = {"frames": ["read"]}


@pytest.mark.parametrize(
    ("ranks", "suspect"),
    [
        ([WAITING, ELSEWHERE, BUSY, WAITING], 2),
        ([BUSY, WAITING, WAITING | {"is_frozen": True}], 2),
        ([WAITING, ELSEWHERE, WAITING], 1),
        ([BUSY], 0),
        ([WAITING, WAITING], None),
        ([WAITING, ELSEWHERE], None),
        ([BUSY, BUSY, WAITING], None),
    ],
)
def test_a_rank_is_blamed_for_a_stall_only_if_it_stands_out(ranks, suspect):
    stacks = [RankStack(rank=rank, node=f"n{rank}", lateness="", **how) for rank, how in enumerate(ranks)]
    fault = diagnose_stall(stacks).fault
    assert (fault.rank, fault.node) == (suspect, None if suspect is None else f"n{suspect}")


@pytest.mark.parametrize("activity", sorted(set(Activity) - {Activity.JOINING, Activity.TRAINING}))
def test_every_activity_has_a_deadline_apart_from_the_steps(activity):
    watchdog = RankWatchdog(Recovery(stallSeconds=1), now=0)
    watchdog.record_heartbeat(Heartbeat(activity=activity), now=0)
    assert (watchdog.is_overdue(600), watchdog.is_overdue(10**6)) == (False, True)


def test_the_first_step_may_take_as_long_as_the_start():
    watchdog = RankWatchdog(Recovery(), now=0)
    watchdog.record_heartbeat(Heartbeat(activity=Activity.TRAINING, step=400), now=0)
    assert not watchdog.is_overdue(1700)
    watchdog.record_heartbeat(Heartbeat(activity=Activity.TRAINING, step=401), now=1700)
    assert watchdog.lateness(2301) == "step 402 has not ended in 601 s (recovery.stallSeconds)"
    assert watchdog.is_overdue(2301)
