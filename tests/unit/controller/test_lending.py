"""Idle nodes that are lent, and the place and the start that a waiting run is told."""

from dataclasses import replace

import pytest

from kubetron.controller.queue.types import RunTiming
from kubetron.objects.status import Reason
from tests.unit.controller.queues import Queue, ending_in, queue_entry, reasons
from tests.unit.controller.runs import START

LARGE, SMALL = queue_entry("large", 3, age=5), queue_entry("small", 1)


def lent(names="a1 a2 a3", large=LARGE):
    """One run holds a1 for an hour, the large one waits, and the small one has borrowed a2."""
    queue = Queue(names)
    holder = queue.start(queue_entry("holder", 1, age=9, timing=ending_in(60)), "a1")
    result = queue.run_cycle(holder, large, SMALL)["small"]
    assert (result.is_borrowing, queue.bind("small")) == (True, ("a2",))
    return queue, holder, replace(SMALL, has_workload=True)


def places(results):
    """The number of each waiting run, and the minutes until its start."""
    return {
        uid: (place.position, place.expected_start and (place.expected_start - START).total_seconds() / 60)
        for uid, result in results.items()
        if (place := result.place)
    }


@pytest.mark.parametrize("may_preempt", [True, False])
def test_a_borrower_leaves_as_soon_as_the_large_run_can_start_and_no_sooner(may_preempt):
    large = replace(LARGE, may_preempt=may_preempt)
    queue, holder, small = lent(large=large)
    assert reasons(queue.run_cycle(holder, large, small))["small"] is None
    queue.end("holder")
    results = queue.run_cycle(large, small, queue_entry("later", 1))
    assert "borrowed" in results["small"].wait_reason.message
    assert results["large"].nodes == results["later"].nodes == ()
    assert len(queue.run_cycle(large, queue.vacate(small))["large"].nodes) == 3


def test_a_borrower_keeps_nodes_that_nobody_ahead_waits_for_any_more():
    queue, holder, small = lent()
    assert not queue.run_cycle(holder, small)["small"].is_borrowing
    queue.end("holder")
    queue.run_cycle(LARGE, small)
    assert queue.preempted == set()


def test_an_edit_does_not_turn_a_loan_into_a_gift():
    queue, holder, small = lent()
    edited = replace(queue.vacate(small), launch_hash="edited")
    assert queue.run_cycle(holder, LARGE, edited)["small"].is_borrowing


def test_only_the_first_in_line_takes_nodes_back():
    queue, holder, small = lent()
    queue.run_cycle(holder, LARGE, queue_entry("middle", 2, age=3), small)
    assert queue.preempted == set()


@pytest.mark.parametrize(
    ("minutes", "timing", "is_lent"),
    [
        (3, RunTiming(), False),
        (5, RunTiming(), True),
        (3, RunTiming(seconds=150), True),
        (20, RunTiming(restart_seconds=900), False),
        (-5, RunTiming(), False),
        (-15, RunTiming(), True),
    ],
)
def test_nodes_are_lent_only_for_long_enough_to_be_of_use_or_while_their_holder_is_overdue(
    minutes, timing, is_lent
):
    queue = Queue("a1 a2 a3")
    holder = queue.start(queue_entry("holder", 1, timing=ending_in(minutes)), "a1")
    found = reasons(queue.run_cycle(holder, LARGE, replace(SMALL, timing=timing)))
    assert found["small"] is (None if is_lent else Reason.WAITING_IN_LINE)


def test_a_gang_that_loses_a_node_takes_one_that_was_lent():
    queue = Queue("a1 a2 a3")
    gang = queue.start(queue_entry("gang", 2), "a1 a2")
    small = queue.start(SMALL, "a3", is_borrowed=True)
    del queue.nodes[queue.bound_nodes["gang"].pop(1)]
    queue.run_cycle(gang, small)
    assert queue.run_cycle(gang, queue.vacate(small))["gang"].nodes == ("a1", "a3")


def test_a_gang_that_loses_a_node_stops_no_borrower_of_higher_priority():
    queue = Queue("a1 a2 a3")
    gang = queue.start(queue_entry("gang", 2), "a1 a2")
    urgent = queue.start(replace(SMALL, priority=5), "a3", is_borrowed=True)
    del queue.nodes[queue.bound_nodes["gang"].pop(1)]
    queue.run_cycle(gang, urgent)
    assert queue.preempted == set()


def test_behind_a_run_that_never_preempts_a_run_stops_only_borrowers():
    """Or the first would take the nodes from it, and the victim would have stopped for that one."""
    queue = Queue("a1 a2")
    low = queue.start(queue_entry("low", 2), "a1 a2")
    queue.run_cycle(low, queue_entry("first", 2, priority=9, may_preempt=False), replace(SMALL, priority=5))
    assert queue.preempted == set()


def test_each_run_is_told_its_place_and_its_start_by_the_time_left_of_those_ahead():
    queue = Queue("a1 a2 a3")
    holders = [
        queue.start(queue_entry(f"on-{name}", 1, age=9, timing=ending_in(minutes)), name)
        for name, minutes in (("a1", 10), ("a2", 30), ("a3", 100))
    ]
    waiting = [
        queue_entry("two", 2, age=4, timing=RunTiming(20 * 60)),
        queue_entry("halves", 2, gpus=4, age=3, timing=RunTiming(200 * 60)),
        queue_entry("three", 3, age=2),
        queue_entry("last", 1, age=1),
        queue_entry("huge", 9, age=8),
    ]
    assert places(queue.run_cycle(*holders, *waiting)) == {
        "two": (1, 30),
        "halves": (2, 50),
        "three": (3, 250),
        "last": (4, None),
    }


def test_a_start_heeds_keep_within_and_preemption_and_not_borrowers_or_another_pool():
    queue = Queue("a1 a2 b1 b2")
    ends = {"a1": 10, "a2": 90, "b1": 20, "b2": 40}
    holders = [queue.start(queue_entry(name, 1, timing=ending_in(end)), name) for name, end in ends.items()]
    together = queue_entry("run", 2, spec={"scheduling": {"keepWithin": {"all": "rack"}}}, age=1)
    assert places(queue.run_cycle(*holders, together)) == {"run": (1, 40)}

    in_a, in_b = (
        queue_entry(rack, 2, spec={"podTemplate": {"spec": {"nodeSelector": {"rack": rack}}}})
        for rack in "ab"
    )
    assert places(queue.run_cycle(*holders, in_a, in_b)) == {"a": (1, 90), "b": (1, 40)}

    holders[0] = replace(holders[0], priority=5)
    assert places(queue.run_cycle(*holders, replace(in_a, priority=5))) == {"a": (1, 10)}

    queue.reservations["a2"] = replace(queue.reservations["a2"], is_borrowed=True)
    assert places(queue.run_cycle(*holders, replace(in_a, since=together.since))) == {"a": (1, 10)}


def test_a_start_is_unknown_only_if_the_run_needs_nodes_whose_holder_has_no_known_end():
    queue = Queue("a1 a2")
    holders = [
        queue.start(queue_entry("known", 1, timing=ending_in(10)), "a1"),
        queue.start(queue_entry("unknown", 1), "a2"),
    ]
    assert places(queue.run_cycle(*holders, SMALL)) == {"small": (1, 10)}
    assert places(queue.run_cycle(*holders, queue_entry("both", 2))) == {"both": (1, None)}
