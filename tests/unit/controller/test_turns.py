"""Who is admitted, and where a broken gang goes."""

from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from kubetron.objects.status import Reason
from tests.unit.controller.gangs import GPU, Queue, node, stranger, ticket


def reasons(verdicts):
    return {uid: verdict.obstacle and verdict.obstacle.reason for uid, verdict in verdicts.items()}


def started(queue, first):
    queue.play(first)
    return replace(first, has_workload=True), queue.bind(first.owner.uid)


def test_of_two_runs_that_each_need_every_node_the_older_gets_all_and_the_other_none():
    queue, older, newer = Queue("a1 a2 b1"), ticket("z", 3, age=5), ticket("y", 3)
    verdicts = queue.play(newer, older)
    assert (sorted(verdicts["z"].nodes), verdicts["y"].nodes) == (["a1", "a2", "b1"], ())
    assert verdicts["y"].obstacle.message.startswith(
        "needs 3 nodes with 8 free nvidia.com/gpu, none has them"
    )
    assert queue.assignments.keys() == {"z"}
    queue.end("z")
    assert len(queue.play(newer)["y"].nodes) == 3


def test_priority_comes_before_age_but_takes_nothing_from_a_run_that_has_its_nodes():
    queue, old, urgent = Queue("a1 a2"), ticket("old", 2, age=60), ticket("urgent", 2, priority=1)
    assert reasons(queue.play(old, urgent)) == {"urgent": None, "old": Reason.WAITING_FOR_NODES}
    assert reasons(queue.play(urgent, ticket("royal", 2, priority=9)))["royal"] is Reason.WAITING_FOR_NODES


def test_free_devices_count_only_on_one_node():
    queue = Queue("a1 a2 a3")
    queue.strangers = [stranger("a1", 1, is_lasting=False), stranger("a2", 1, is_lasting=False)]
    assert "2 nodes with 8 free nvidia.com/gpu, 1 has" in queue.play(ticket("r", 2))["r"].obstacle.message


def test_small_runs_do_not_pass_a_large_one_that_waits_for_their_nodes():
    queue = Queue("a1 a2 a3")
    running, _ = started(queue, ticket("running", 1, age=9))
    large, small, without_gpus = ticket("large", 3, age=5), ticket("small", 1), ticket("cpu", 1, gpus=0)
    assert reasons(queue.play(running, large, small, without_gpus)) == {
        "running": None,
        "large": Reason.WAITING_FOR_NODES,
        "small": Reason.WAITING_IN_LINE,
        "cpu": None,
    }
    queue.end("running")
    assert reasons(queue.play(large, small)) == {"large": None, "small": Reason.WAITING_FOR_NODES}


def test_a_run_passes_one_that_waits_for_another_pool():
    queue = Queue("a1 a2 b1")
    in_a = {"podTemplate": {"spec": {"nodeSelector": {"rack": "a"}}}}
    running, _ = started(queue, ticket("running", 1, spec=in_a))
    assert queue.play(running, ticket("large", 2, age=5, spec=in_a), ticket("s", 1))["s"].nodes == ("b1",)


def test_a_run_that_can_never_fit_blocks_nobody():
    queue = Queue("a1 a2 a3")
    queue.strangers = [stranger("a1", 1)]
    verdicts = queue.play(ticket("huge", 9, age=9), ticket("whole", 3, age=5), ticket("small", 2))
    assert reasons(verdicts) == {"huge": Reason.CANNOT_FIT, "whole": Reason.CANNOT_FIT, "small": None}


def test_a_promise_holds_before_its_pods_exist_and_counts_once_when_they_do():
    queue, first, second = Queue("a1"), ticket("first", 1, gpus=4, age=1), ticket("second", 1, gpus=4)
    queue.play(first)
    assert queue.play(ticket("third", 1))["third"].nodes == ()
    queue.bind("first")
    assert queue.play(replace(first, has_workload=True), second)["second"].nodes == ("a1",)


def test_a_pod_whose_node_was_taken_or_cordoned_moves_alone_and_stays_in_its_rack():
    for spoil in ("take", "cordon"):
        queue = Queue("a1 a2 a3 a4 b1")
        run, before = started(queue, ticket("run", 3))
        lost = queue.seats["run"].pop(1)
        if spoil == "take":
            queue.strangers = [stranger(lost, 1)]
        else:
            queue.nodes[lost] = node(lost, is_cordoned=True)
        (spare,) = {"a1", "a2", "a3", "a4"} - set(before)
        assert queue.play(run)["run"].nodes == (before[0], spare, before[2])


def test_a_replaced_pod_returns_to_its_node_and_a_cordon_moves_no_pod_that_runs():
    queue = Queue("a1 a2 a3")
    run, before = started(queue, ticket("run", 2))
    del queue.seats["run"][0]
    queue.nodes[before[1]] = node(before[1], is_cordoned=True)
    assert queue.play(run)["run"].nodes == before


def test_a_broken_gang_gets_the_next_free_node_before_any_waiting_run():
    queue = Queue("a1 a2")
    run, before = started(queue, ticket("run", 2))
    del queue.nodes[queue.seats["run"].pop(0)]
    urgent = ticket("urgent", 1, priority=9)
    assert queue.play(run, urgent)["run"].obstacle is not None
    queue.nodes["b1"] = node("b1")
    verdicts = queue.play(run, urgent)
    assert (verdicts["run"].nodes, verdicts["urgent"].nodes) == (("b1", before[1]), ())


def test_a_run_kept_within_a_rack_that_has_no_spare_moves_whole():
    queue = Queue("a1 a2 b1 b2")
    run, before = started(queue, ticket("run", 2, spec={"scheduling": {"keepWithin": {"all": "rack"}}}))
    del queue.nodes[queue.seats["run"].pop(0)]
    assert {name[0] for name in queue.play(run)["run"].nodes} == {"a", "b"} - {before[0][0]}


def test_a_pod_leaves_a_suspect_node_only_when_there_is_another():
    queue = Queue("a1 a2")
    run, before = started(queue, ticket("run", 2))
    run = replace(run, shunned=frozenset(before[:1]), suspects=frozenset(before[:1]))
    assert queue.play(run)["run"] == replace(queue.play(run)["run"], nodes=before, obstacle=None)
    queue.nodes["b1"] = node("b1")
    assert queue.play(run)["run"].nodes == ("b1", before[1])


def test_an_edit_keeps_a_run_its_place_unless_it_asks_for_more():
    for nodes, winner in ((2, "edited"), (3, "older")):
        queue = Queue("a1 a2 a3")
        queue.play(ticket("edited", 2))
        queue.play(ticket("edited", nodes, spec={"attempt": 1}), ticket("older", 3, age=5))
        assert queue.assignments.keys() == {winner}


def test_a_run_whose_record_was_lost_keeps_the_nodes_that_its_pods_are_on():
    queue = Queue("a1 a2 b1 b2")
    run = ticket("run", 2, has_workload=True)
    queue.play(run)
    queue.seats["run"] = {0: "b2", 1: "a1"}
    queue.assignments["run"] = replace(queue.assignments["run"], launch_hash="another")
    assert queue.play(run)["run"].nodes == ("b2", "a1")


def test_a_promise_to_pods_on_the_hosts_network_is_kept_when_other_nodes_come_free():
    queue, run = Queue("a1 a2 a3"), ticket("run", 2, spec={"podTemplate": {"spec": {"hostNetwork": True}}})
    before = queue.play(run)["run"].nodes
    queue.nodes |= {name: node(name) for name in ("b1", "b2")}
    assert queue.play(run)["run"].nodes == before


def test_a_waiting_run_holds_back_no_kind_of_gpu_of_which_there_are_too_few_for_it():
    queue, on_gpus = Queue(""), {"resources": {"device": "gpu"}}
    queue.nodes = {name: node(name, **{"nvidia.com/gpu.product": name[0]}) for name in ("a1", "a2", "b1")}
    running, _ = started(queue, ticket("running", 2, spec=on_gpus))
    verdicts = queue.play(running, ticket("large", 2, age=5, spec=on_gpus), ticket("small", 1, spec=on_gpus))
    assert verdicts["small"].nodes == ("b1",)


def test_a_run_that_breaks_the_solver_stops_no_other():
    broken = replace(ticket("broken", 1, age=5), demand=None)
    assert reasons(Queue("a1").play(broken, ticket("good", 1))) == {"broken": Reason.CANNOT_FIT, "good": None}


TICKETS = [ticket(f"r{i}", 1 + i % 4, gpus=(8, 4, 2)[i % 3], age=i, priority=i % 2) for i in range(8)]
STEPS = st.tuples(st.sampled_from(["submit", "bind", "lose", "end"]), st.sampled_from(TICKETS))


@settings(max_examples=40)
@given(st.lists(STEPS, min_size=10, max_size=30))
def test_no_device_is_ever_promised_twice_and_no_run_is_half_admitted(steps):
    queue, posted = Queue("a1 a2 a3 b1 b2"), {}
    for step, chosen in steps:
        uid = chosen.owner.uid
        if uid not in queue.assignments:
            posted.setdefault(uid, chosen)
        elif step == "bind":
            posted[uid] = replace(chosen, has_workload=True)
            queue.bind(uid)
        elif step == "lose" and queue.seats.get(uid):
            _, lost = queue.seats[uid].popitem()
            posted[uid] = replace(posted[uid], shunned=frozenset([lost]))
        elif step == "end":
            queue.end(uid)
            del posted[uid]
        queue.play(*posted.values())
        promised = Counter()
        for uid, assignment in queue.assignments.items():
            assert len(assignment.nodes) == posted[uid].demand.pods
            for name in assignment.nodes:
                promised[name] += assignment.requests[GPU]
        assert max(promised.values(), default=0) <= 8000
