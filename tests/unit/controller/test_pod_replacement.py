"""Dead nodes, silent pods and nodes that keep faulting, on a virtual clock."""

from dataclasses import replace
from datetime import timedelta

from kubetron.controller.policy.observation import Action
from kubetron.controller.policy.pod_actions import DeletePod, UntrackPod
from kubetron.objects.pod import PodIssue
from kubetron.report import Absence, Activity
from tests.unit.controller.runs import START, Run


def missing(run, *indexes, seconds=60, **fields):
    absent = [Absence(index=index, seconds=seconds) for index in indexes]
    return run.report(activity=Activity.JOINING, absent=absent, **fields)


def forced(decision):
    return [
        action.pod.name
        for action in decision.pod_actions
        if isinstance(action, DeletePod) and action.grace_seconds == 0
    ]


def test_a_pod_on_a_dead_node_is_given_up_after_node_loss_seconds_and_the_node_is_named():
    run = Run().training()
    assert forced(run.see(59, unready_nodes={"n1": START}, leader_report=run.report())) == []
    decision = run.see(1, unready_nodes={"n1": START}, leader_report=run.report())
    assert forced(decision) == ["p1"]
    assert [(event.reason, "node n1" in event.message) for event in decision.events] == [("NodeLost", True)]
    assert [entry.name for entry in run.see(599).status.avoided_nodes] == ["n1"]
    assert run.see(1).status.avoided_nodes == []


def test_a_dead_node_does_not_hold_up_a_suspend():
    run = Run().training()
    run.edit(suspend=True)
    stuck = (replace(run.pods[1], is_deleting=True),)
    assert forced(run.see(60, pods=stuck, unready_nodes={"n1": START})) == ["p1"]


def test_a_control_plane_that_loses_most_nodes_stops_no_run_whose_launchers_hear_each_other():
    run = Run(4).training()
    outage = {"unready_nodes": {f"n{index}": START for index in range(4)}, "are_most_nodes_unready": True}
    assert forced(run.see(600, leader_report=run.report(activity=Activity.LOADING, joined=4), **outage)) == []
    assert len(forced(run.see(**outage))) == 4


def test_a_pod_that_outstays_its_grace_period_on_a_ready_node_is_given_up():
    run = Run().training()
    run.edit(suspend=True)
    stuck = (replace(run.pods[1], is_deleting=True, grace_ends_at=START + timedelta(seconds=600)),)
    assert [forced(run.see(after, pods=stuck)) for after in (659, 1)] == [[], ["p1"]]


def test_more_refused_nodes_than_the_status_lists_cause_no_further_writes():
    run, refused = Run(placer="kubetron"), PodIssue("Unschedulable", "no")
    pod = replace(run.pods[0], node=None, running_since=None, issue=refused)
    pods = tuple(replace(pod, index=index, pinned_to=f"n{index}") for index in range(128))
    assert run.see(30, pods=pods).status == run.see(2, pods=pods).status


def test_a_silent_pod_is_named_and_then_given_up_though_its_node_is_ready():
    run = Run(3).training()
    waiting = run.see(300, leader_report=missing(run, 2, seconds=20))
    assert (waiting.status.phase, "p2 on n2" in waiting.status.message) == ("Recovering", True)
    assert (forced(waiting), forced(run.see(40, leader_report=missing(run, 2)))) == ([], ["p2"])


def test_a_replacement_is_not_blamed_for_the_silence_before_it():
    run = Run().training()
    run.see(300)
    pods = (run.pods[0], replace(run.pods[1], running_since=run.now))
    assert forced(run.see(30, pods=pods, leader_report=missing(run, 1, seconds=100))) == []


def test_pod_0_is_given_up_on_the_word_of_a_follower():
    run = Run(3).training()
    assert forced(run.see(300, follower_report=missing(run, 0))) == ["p0"]


def test_a_silent_pod_takes_the_others_on_its_node_along():
    run = Run(3).training()
    pods = (*run.pods[:2], replace(run.pods[2], node="n0"))
    assert forced(run.see(300, pods=pods, follower_report=missing(run, 0))) == ["p0", "p2"]


def test_a_leader_that_hears_nobody_is_blamed_only_if_others_live():
    run = Run(3).training()
    alone = missing(run, 1, 2, joined=1)
    assert forced(run.see(300, leader_report=alone, follower_report=missing(run, 0))) == ["p0"]
    assert forced(run.see(leader_report=alone)) == ["p1", "p2"]


def test_only_a_pod_that_was_asked_to_go_skips_the_jobs_back_off():
    run = Run(3).training()
    tracked = [replace(pod, is_tracked=True) for pod in run.pods]
    pods = (
        replace(tracked[0], is_deleting=True),
        replace(tracked[1], has_ended=True, exit_code=1),
        tracked[2],
    )
    assert run.see(pods=pods).pod_actions == [UntrackPod(pods[0])]


def test_a_node_that_keeps_faulting_is_remembered_and_another_placer_relaunches_without_it():
    run = Run().training()
    run.see(leader_report=run.report(suspect_nodes=["n1"]))
    later = run.see(3600, leader_report=run.report(), excluded_nodes=("n1",))
    assert [(entry.name, entry.reason) for entry in later.status.avoided_nodes] == [("n1", "RepeatedFaults")]
    assert later.action is Action.STOP


def test_a_node_that_the_scheduler_turns_down_is_avoided_but_not_for_an_unbound_claim():
    for message, avoided in (("anti-affinity", ["n1"]), ("unbound immediate PersistentVolumeClaims", [])):
        run = Run(placer="kubetron")
        issue = PodIssue("Unschedulable", message)
        pods = (
            run.pods[0],
            replace(run.pods[1], node=None, running_since=None, pinned_to="n1", issue=issue),
        )
        assert run.see(19, pods=pods).status.avoided_nodes == []
        assert [entry.name for entry in run.see(1, pods=pods).status.avoided_nodes] == avoided
