"""Who is admitted, and where a broken gang goes."""

from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from kubetron.objects.status import Reason
from tests.unit.controller.queues import GPU, Queue, ending_in, foreign_pod, node, queue_entry, reasons


def started(queue, first):
    queue.run_cycle(first)
    return replace(first, has_workload=True), queue.bind(first.owner.uid)


def test_of_two_runs_that_each_need_every_node_the_older_gets_all_and_the_other_none():
    queue, older, newer = Queue("a1 a2 b1"), queue_entry("z", 3, age=5), queue_entry("y", 3)
    results = queue.run_cycle(newer, older)
    assert (sorted(results["z"].nodes), results["y"].nodes) == (["a1", "a2", "b1"], ())
    assert results["y"].wait_reason.message.startswith(
        "needs 3 nodes with 8 free nvidia.com/gpu, none has them"
    )
    assert queue.reservations.keys() == {"z"}
    queue.end("z")
    assert len(queue.run_cycle(newer)["y"].nodes) == 3


def test_priority_comes_before_age():
    queue, old, urgent = Queue("a1 a2"), queue_entry("old", 2, age=60), queue_entry("urgent", 2, priority=1)
    assert reasons(queue.run_cycle(old, urgent)) == {"urgent": None, "old": Reason.WAITING_FOR_NODES}


def test_free_devices_count_only_on_one_node():
    queue = Queue("a1 a2 a3")
    queue.foreign_pods = [foreign_pod("a1", 1, is_lasting=False), foreign_pod("a2", 1, is_lasting=False)]
    assert (
        "2 nodes with 8 free nvidia.com/gpu, 1 has"
        in queue.run_cycle(queue_entry("r", 2))["r"].wait_reason.message
    )


def test_small_runs_do_not_pass_a_large_one_that_needs_their_nodes_soon():
    queue = Queue("a1 a2 a3")
    running, _ = started(queue, queue_entry("running", 1, age=9, timing=ending_in(1)))
    large, small, without_gpus = (
        queue_entry("large", 3, age=5),
        queue_entry("small", 1),
        queue_entry("cpu", 1, gpus=0),
    )
    assert reasons(queue.run_cycle(running, large, small, without_gpus)) == {
        "running": None,
        "large": Reason.WAITING_FOR_NODES,
        "small": Reason.WAITING_IN_LINE,
        "cpu": None,
    }
    queue.end("running")
    assert reasons(queue.run_cycle(large, small)) == {"large": None, "small": Reason.WAITING_FOR_NODES}


def test_a_run_passes_one_that_waits_for_another_pool():
    queue = Queue("a1 a2 b1")
    in_a = {"podTemplate": {"spec": {"nodeSelector": {"rack": "a"}}}}
    running, _ = started(queue, queue_entry("running", 1, spec=in_a))
    assert queue.run_cycle(running, queue_entry("large", 2, age=5, spec=in_a), queue_entry("s", 1))[
        "s"
    ].nodes == ("b1",)


def test_a_run_that_can_never_fit_blocks_nobody():
    queue = Queue("a1 a2 a3")
    queue.foreign_pods = [foreign_pod("a1", 1)]
    results = queue.run_cycle(
        queue_entry("huge", 9, age=9), queue_entry("whole", 3, age=5), queue_entry("small", 2)
    )
    assert reasons(results) == {"huge": Reason.CANNOT_FIT, "whole": Reason.CANNOT_FIT, "small": None}


def test_a_reservation_holds_before_its_pods_exist_and_counts_once_when_they_do():
    queue, first, second = (
        Queue("a1"),
        queue_entry("first", 1, gpus=4, age=1),
        queue_entry("second", 1, gpus=4),
    )
    queue.run_cycle(first)
    assert queue.run_cycle(queue_entry("third", 1))["third"].nodes == ()
    queue.bind("first")
    assert queue.run_cycle(replace(first, has_workload=True), second)["second"].nodes == ("a1",)


def test_a_pod_whose_node_was_taken_or_cordoned_moves_alone_and_stays_in_its_rack():
    for spoil in ("take", "cordon"):
        queue = Queue("a1 a2 a3 a4 b1")
        run, before = started(queue, queue_entry("run", 3))
        lost = queue.bound_nodes["run"].pop(1)
        if spoil == "take":
            queue.foreign_pods = [foreign_pod(lost, 1)]
        else:
            queue.nodes[lost] = node(lost, is_cordoned=True)
        (spare,) = {"a1", "a2", "a3", "a4"} - set(before)
        assert queue.run_cycle(run)["run"].nodes == (before[0], spare, before[2])


def test_a_replaced_pod_returns_to_its_node_and_a_cordon_moves_no_pod_that_runs():
    queue = Queue("a1 a2 a3")
    run, before = started(queue, queue_entry("run", 2))
    del queue.bound_nodes["run"][0]
    queue.nodes[before[1]] = node(before[1], is_cordoned=True)
    assert queue.run_cycle(run)["run"].nodes == before


def test_a_broken_gang_gets_the_next_free_node_before_any_waiting_run():
    queue = Queue("a1 a2")
    run, before = started(queue, queue_entry("run", 2))
    del queue.nodes[queue.bound_nodes["run"].pop(0)]
    urgent = queue_entry("urgent", 1, priority=9, may_preempt=False)
    assert queue.run_cycle(run, urgent)["run"].wait_reason is not None
    queue.nodes["b1"] = node("b1")
    results = queue.run_cycle(run, urgent)
    assert (results["run"].nodes, results["urgent"].nodes) == (("b1", before[1]), ())


def test_a_run_kept_within_a_rack_that_has_no_spare_moves_whole():
    queue = Queue("a1 a2 b1 b2")
    run, before = started(queue, queue_entry("run", 2, spec={"scheduling": {"keepWithin": {"all": "rack"}}}))
    del queue.nodes[queue.bound_nodes["run"].pop(0)]
    assert {name[0] for name in queue.run_cycle(run)["run"].nodes} == {"a", "b"} - {before[0][0]}


def test_a_pod_leaves_a_suspect_node_only_when_there_is_another():
    queue = Queue("a1 a2")
    run, before = started(queue, queue_entry("run", 2))
    run = replace(run, avoided=frozenset(before[:1]), suspects=frozenset(before[:1]))
    assert queue.run_cycle(run)["run"] == replace(queue.run_cycle(run)["run"], nodes=before, wait_reason=None)
    queue.nodes["b1"] = node("b1")
    assert queue.run_cycle(run)["run"].nodes == ("b1", before[1])


def test_an_edit_keeps_a_run_its_place_unless_it_asks_for_more():
    for nodes, winner in ((2, "edited"), (3, "older")):
        queue = Queue("a1 a2 a3")
        queue.run_cycle(queue_entry("edited", 2))
        queue.run_cycle(queue_entry("edited", nodes, spec={"attempt": 1}), queue_entry("older", 3, age=5))
        assert queue.reservations.keys() == {winner}


def test_a_run_whose_record_was_lost_keeps_the_nodes_that_its_pods_are_on():
    queue = Queue("a1 a2 b1 b2")
    run = queue_entry("run", 2, has_workload=True)
    queue.run_cycle(run)
    queue.bound_nodes["run"] = {0: "b2", 1: "a1"}
    queue.reservations["run"] = replace(queue.reservations["run"], launch_hash="another")
    assert queue.run_cycle(run)["run"].nodes == ("b2", "a1")


def test_a_reservation_for_pods_on_the_hosts_network_is_kept_when_other_nodes_come_free():
    queue, run = (
        Queue("a1 a2 a3"),
        queue_entry("run", 2, spec={"podTemplate": {"spec": {"hostNetwork": True}}}),
    )
    before = queue.run_cycle(run)["run"].nodes
    queue.nodes |= {name: node(name) for name in ("b1", "b2")}
    assert queue.run_cycle(run)["run"].nodes == before


def test_a_waiting_run_holds_back_no_kind_of_gpu_of_which_there_are_too_few_for_it():
    queue, on_gpus = Queue(""), {"resources": {"device": "gpu"}}
    queue.nodes = {name: node(name, **{"nvidia.com/gpu.product": name[0]}) for name in ("a1", "a2", "b1")}
    running, _ = started(queue, queue_entry("running", 2, spec=on_gpus))
    results = queue.run_cycle(
        running, queue_entry("large", 2, age=5, spec=on_gpus), queue_entry("small", 1, spec=on_gpus)
    )
    assert results["small"].nodes == ("b1",)


def test_a_run_that_breaks_the_solver_stops_no_other():
    broken = replace(queue_entry("broken", 1, age=5), demand=None)
    assert reasons(Queue("a1").run_cycle(broken, queue_entry("good", 1))) == {
        "broken": Reason.CANNOT_FIT,
        "good": None,
    }


ENTRIES = [queue_entry(f"r{i}", 1 + i % 4, gpus=(8, 4, 2)[i % 3], age=i, priority=i % 3) for i in range(8)]
STEPS = st.tuples(
    st.sampled_from(["submit", "bind", "bind", "lose", "end"]), st.integers(0, len(ENTRIES) - 1)
)


@settings(max_examples=40)
@given(st.lists(STEPS, min_size=20, max_size=40))
def test_no_device_is_given_twice_no_run_is_half_admitted_and_a_second_cycle_stops_nobody(steps):
    queue, submitted, results = Queue("a1 a2 a3 b1 b2"), {}, {}
    for step, index in steps:
        chosen, uid = ENTRIES[index], f"r{index}"
        if uid in queue.preempted:
            submitted[uid] = queue.vacate(submitted[uid])
        elif uid not in results or results[uid].wait_reason:
            submitted.setdefault(uid, chosen)
        elif step == "bind":
            submitted[uid] = replace(chosen, has_workload=True)
            queue.bind(uid)
        elif step == "lose" and queue.bound_nodes.get(uid):
            _, lost = queue.bound_nodes[uid].popitem()
            submitted[uid] = replace(submitted[uid], avoided=frozenset([lost]))
        elif step == "end":
            queue.end(uid)
            del submitted[uid]
        results, victims = queue.run_cycle(*submitted.values()), queue.preempted
        reserved, in_use = Counter(), Counter()
        for uid, reservation in queue.reservations.items():
            assert len(reservation.nodes) == submitted[uid].demand.pods
            is_told = not results[uid].wait_reason
            for name in () if uid in victims else reservation.nodes:
                reserved[name] += reservation.requests[GPU]
            for name in reservation.nodes if is_told else queue.bound_nodes.get(uid, {}).values():
                in_use[name] += reservation.requests[GPU]
        assert max([*reserved.values(), *in_use.values()], default=0) <= 8000
        results = queue.run_cycle(*submitted.values())
        assert {uid for uid in queue.preempted if submitted[uid].has_workload} <= victims
