"""Which runs stop for one of higher priority, and who gets their nodes."""

from dataclasses import replace
from itertools import combinations
from random import Random

import pytest

from kubetron.controller.queue.quotas import QuotaLedger
from kubetron.controller.queue.types import RunTiming
from kubetron.controller.queue.victims import PreemptionCandidate, choose_victims
from kubetron.objects.status import Reason
from tests.unit.controller.queues import Queue, foreign_pod, queue_entry, reasons
from tests.unit.controller.test_quotas import GPUS, quota, run

IN_ONE_RACK = {"scheduling": {"keepWithin": {"all": "rack"}}}
IN_RACK_B = {"podTemplate": {"spec": {"nodeSelector": {"rack": "b"}}}}


def filled(*places, idle="", **runs):
    """A queue with a run on each list of nodes, named after its first. `runs` has their other fields."""
    queue = Queue(" ".join([*places, idle]))
    return queue, [
        queue.start(queue_entry(nodes[:2], len(nodes.split()), age=9, **runs.get(nodes[:2], {})), nodes)
        for nodes in places
    ]


def urgent(nodes, name="urgent", **fields):
    return queue_entry(name, nodes, **{"priority": 5} | fields)


def test_the_victim_saves_first_and_keeps_its_place_and_its_nodes_go_to_nobody_else():
    queue, (victim, other) = filled("a1 a2", "b1", b1={"priority": 5})
    first, later = urgent(2), queue_entry("later", 2)
    for _ in range(2):
        results = queue.run_cycle(victim, other, first, later)
        assert (queue.preempted, results["urgent"].nodes) == ({"a1"}, ())
    assert results["a1"].wait_reason.reason is Reason.PREEMPTED
    assert "urgent" not in results["a1"].wait_reason.message
    patient = urgent(2, "patient", priority=9, may_preempt=False)
    results = queue.run_cycle(queue.vacate(victim), other, first, later, patient)
    assert results["urgent"].nodes == ("a1", "a2")
    assert [results[uid].place.position for uid in ("patient", "a1", "later")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("places", "idle", "wanted", "runs", "victims"),
    [
        (["a1", "b1 b2"], "", urgent(1), {}, {"a1"}),
        (["a1", "a2", "b1 b2"], "", urgent(2), {}, {"b1"}),
        (["a1", "a2", "b1 b2 b3 b4 b5 b6"], "", urgent(2), {}, {"a1", "a2"}),
        (["a1", "b1 b2"], "c1", urgent(2), {}, {"a1"}),
        (["a1", "a2", "b1 b2"], "", urgent(2), {"b1": {"priority": 1}}, {"a1", "a2"}),
        (["a1", "a2"], "", urgent(1), {"a1": {"timing": RunTiming(is_training=False)}}, {"a1"}),
        (["a1", "b1 b2"], "", urgent(1), {"a1": {"timing": RunTiming(is_exporting=True)}}, {"b1"}),
        (["a1", "a2", "b1"], "b2 c1", urgent(2, spec=IN_ONE_RACK), {}, {"b1"}),
        (["a1", "b1 b2"], "", urgent(1, spec=IN_RACK_B), {}, {"b1"}),
        (["a1", "a2"], "", urgent(1, may_preempt=False), {}, set()),
        (["a1", "a2"], "", urgent(1, priority=0, age=99), {}, set()),
        (["a1", "a2"], "", urgent(2), {"a2": {"priority": 5}}, set()),
        (["a1", "b1"], "", urgent(2, spec=IN_ONE_RACK), {}, set()),
    ],
)
def test_the_fewest_and_cheapest_victims_stop_and_only_if_the_run_then_fits(
    places, idle, wanted, runs, victims
):
    queue, running = filled(*places, idle=idle, **runs)
    queue.run_cycle(*running, wanted)
    assert queue.preempted == victims
    assert ("urgent" in queue.reservations) == bool(victims)


def test_nobody_stops_where_another_pod_would_still_be_in_the_way():
    queue = Queue("a1")
    running = queue.start(queue_entry("half", 1, gpus=4), "a1")
    queue.foreign_pods = [foreign_pod("a1", 4, is_lasting=False)]
    assert reasons(queue.run_cycle(running, urgent(1))) == {"half": None, "urgent": Reason.WAITING_FOR_NODES}


def test_of_runs_that_share_nodes_only_those_of_one_node_stop():
    queue = Queue("a1 a2")
    running = [queue.start(queue_entry(f"r{i}", 1, gpus=4, age=i), f"a{1 + i % 2}") for i in range(4)]
    queue.run_cycle(*running, urgent(1))
    assert queue.preempted in ({"r0", "r2"}, {"r1", "r3"})


def test_a_second_preemptor_takes_what_is_left_of_the_first_ones_victim():
    queue, running = filled("a1 a2", "b1 b2")
    queue.run_cycle(*running, urgent(1))
    victims = queue.preempted
    queue.run_cycle(*running, urgent(1), urgent(1, "second"))
    assert (len(victims), queue.preempted) == (1, victims)
    assert queue.reservations["second"].nodes != queue.reservations["urgent"].nodes


def test_nobody_stops_while_a_run_that_is_stopping_anyway_would_make_room():
    queue, (_, other) = filled("a1", "a2")
    queue.run_cycle(other, urgent(1), stopping=frozenset({"a1"}))
    assert queue.preempted == set()


def test_a_gang_that_has_lost_a_node_preempts_for_a_spare():
    queue, (gang, low) = filled("a1 a2", "a3", a1={"priority": 5})
    del queue.nodes[queue.bound_nodes["a1"].pop(1)]
    assert queue.run_cycle(gang, low)["a1"].wait_reason is not None
    assert queue.run_cycle(gang, queue.vacate(low))["a1"].nodes == ("a1", "a3")


def test_a_gang_with_no_spare_says_what_it_still_holds():
    queue, (gang,) = filled("a1 a2")
    del queue.nodes[queue.bound_nodes["a1"].pop(1)]
    why = queue.run_cycle(gang)["a1"].wait_reason
    assert "the others hold 8 devices for up to recovery.gangSeconds (900 s)" in why.message
    assert (why.reason, "placer" in why.message) == (Reason.CANNOT_FIT, False)


def test_a_run_over_its_quota_preempts_nobody_but_takes_back_the_quota_that_a_borrower_uses():
    def victims(*, is_borrowed):
        queue = Queue("a1 a2 a3")
        small = queue.start(queue_entry("small", 1), "a1", is_borrowed=is_borrowed)
        runs = {"small": run(pods_made=1), "urgent": run(pods=2)}
        quotas = QuotaLedger({"team": [quota({GPUS: 16}, {GPUS: 8})]}, runs)
        result = queue.run_cycle(small, urgent(2), quotas=quotas)["urgent"]
        return queue.preempted, result.nodes, result.wait_reason.reason

    assert victims(is_borrowed=False) == (set(), (), Reason.OVER_QUOTA)
    assert victims(is_borrowed=True) == ({"small"}, (), Reason.WAITING_FOR_NODES)


def test_a_victim_that_is_edited_while_it_saves_does_not_get_its_nodes_back():
    queue, (victim,) = filled("a1")
    queue.run_cycle(victim, urgent(1))
    results = queue.run_cycle(replace(queue.vacate(victim), launch_hash="edited"), urgent(1))
    assert (results["urgent"].nodes, results["a1"].nodes) == (("a1",), ())


@pytest.mark.parametrize("seed", range(5))
def test_the_victims_are_the_cheapest_of_all_sets_of_a_few_runs_and_none_of_many_can_be_spared(seed):
    random = Random(seed)
    for count in (3, 8, 60):
        sizes = {str(number): random.choice([1, 1, 2, 3, 8, 20]) for number in range(count)}
        wanted = random.randint(1, sum(sizes.values()) // 2)
        candidates = [PreemptionCandidate(uid, (), size + wanted, size) for uid, size in sizes.items()]

        def fits(uids, sizes=sizes, wanted=wanted):
            return sum(sizes[uid] for uid in uids) >= wanted

        victims = choose_victims(candidates, wanted, fits)
        assert fits(victims)
        assert not any(map(fits, combinations(victims, len(victims) - 1)))
        if count <= 8:
            sets = [uids for size in range(count + 1) for uids in combinations(sizes, size) if fits(uids)]
            cost = {each.uid: each.cost for each in candidates}.get
            assert sum(map(cost, victims)) == min(sum(map(cost, uids)) for uids in sets)
