"""A run's folder is one recipe's for as long as that recipe exists."""

import asyncio
import random
from dataclasses import replace
from datetime import timedelta
from itertools import combinations
from pathlib import PurePosixPath

import pytest

from kubetron.controller.kube.folders import REAPPLY_SECONDS
from kubetron.controller.observe.placement import SchedulerClient
from kubetron.controller.policy.observation import Action
from kubetron.controller.reconciler import Reconciler
from kubetron.report import Cause, Outcome
from tests.unit.controller.recipes import Operator

REAPPLY_TIME = timedelta(seconds=REAPPLY_SECONDS)


def at(path, claim="runs"):
    return {"storage": {"claimName": claim, "path": path}}


@pytest.fixture
def operator():
    return Operator(shared={"defaults": {"storage": {"claimName": "runs"}}})


def starts(operator, name):
    return operator.reconcile(name).action is Action.START


def as_before_folders_had_owners(operator, *names):
    for name in names:
        resource = operator.recipes[name]
        operator.recipes[name] = replace(resource, status=resource.status.model_copy(update={"folder": None}))
    operator.restart()


@pytest.mark.parametrize(
    "bring_about",
    [
        pytest.param(lambda operator: None, id="not yet seen"),
        pytest.param(lambda operator: operator.edit("one", suspend=True), id="never launched"),
        pytest.param(lambda operator: operator.train("one", 2), id="running"),
        pytest.param(lambda o: (o.train("one", 2, 2), o.edit("one", suspend=True)), id="suspended"),
        pytest.param(lambda o: o.train("one", 4, 4, outcome=Outcome.SUCCEEDED), id="finished"),
        pytest.param(lambda o: o.train("one", 2, cause=Cause.BAD_DATA, outcome=Outcome.FAILED), id="failed"),
        pytest.param(
            lambda o: (o.edit("one", suspend=True), o.edit("one", parallelism={"tensor": 3})), id="invalid"
        ),
    ],
)
def test_in_any_state_a_recipe_keeps_its_folder_until_it_is_deleted(operator, bring_about):
    operator.store("one", **at("team/x"))
    bring_about(operator)
    operator.now += timedelta(seconds=1)
    operator.restart()
    refusal = operator.ask("another", **at("team/x"))
    assert refusal.startswith("spec.storage.path: team/x on claim runs is the folder of recipe one; use")

    status = operator.edit("another", **at("team/x")).status
    assert (status.phase, status.launch, status.message) == ("Pending", None, refusal)
    assert (status.condition("Validated").reason, status.folder.owner) == ("FolderInUse", "one")

    operator.delete("one")
    assert operator.woken == [operator.recipes["another"].owner.uid]
    assert operator.cache.folders.seconds_held(operator.woken[0]) == REAPPLY_SECONDS
    operator.now += REAPPLY_TIME
    assert starts(operator, "another")
    assert operator.status("another").folder.owner == "another"


@pytest.mark.parametrize("is_seen", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (at("team/x"), at("team/x/"), "is the folder"),
        (at("team/x/"), at("team/x/checkpoints/y"), "lies in team/x, the folder"),
        (at("team/x/y"), at("team"), "holds team/x/y, the folder"),
        ({}, at("team/one", "one-checkpoints"), "is the folder"),
        (at("team/two", "two-checkpoints"), {}, "is the folder"),
        ({"profile": "shared"}, at("team/one"), "is the folder"),
        (at("team/two"), {"profile": "shared"}, "is the folder"),
        (at("team/x"), at("team/x2"), None),
        (at("team/x"), at("team/x", "other"), None),
        (at("team/x"), at("team/x") | {"namespace": "other"}, None),
        ({"storage": {"path": "x"}}, {"storage": {"path": "x"}}, None),
        ({"profile": "shared", "storage": {"size": "1Gi"}}, at("team/one"), None),
    ],
)
def test_which_folders_are_the_same(operator, first, second, words, is_seen):
    operator.store("one", **first)
    if is_seen:
        operator.reconcile("one")
    refusal = operator.ask("two", **second)
    assert f" {words} of recipe one;" in refusal if words else refusal is None


def test_one_made_again_takes_the_folder_over_even_if_the_deletion_was_missed(operator):
    before = operator.edit("one", **at("team/x")).status
    del operator.recipes["one"]
    assert operator.ask("one", **at("team/x")) is None
    again = operator.edit("one", **at("team/x"))
    assert (again.action, again.status.launch.hash != before.launch.hash) == (Action.START, True)


@pytest.mark.parametrize("path", ["team/x", "team/x/y", "team"])
def test_one_made_again_takes_the_folder_over_though_another_waits_for_it(operator, path):
    operator.edit("one", **at("team/x"))
    operator.edit("two", **at(path))
    operator.delete("one")
    operator.now += REAPPLY_TIME / 2
    assert not starts(operator, "two")
    assert operator.ask("two", **at("elsewhere")) is None
    assert operator.ask("one", **at("team/x")) is None
    assert operator.edit("one", **at("team/x")).action is Action.START
    operator.now += REAPPLY_TIME
    assert (starts(operator, "two"), operator.status("two").folder.owner) == (False, "one")


def test_a_recipe_that_is_invalid_keeps_nobody_out_and_cannot_push_in_once_mended(operator):
    operator.edit("one", parallelism={"tensor": 3}, **at("team/x"))
    assert operator.edit("two", **at("team/x")).action is Action.START
    assert operator.edit("one", parallelism={"tensor": 1}).status.folder.owner == "two"


def test_one_that_waits_goes_on_in_another_folder_and_keeps_no_third_from_its_own(operator):
    operator.edit("one", **at("team/x"))
    assert not operator.edit("two", **at("team")).status.launch
    assert operator.edit("zero", **at("team/y")).action is Action.START
    assert operator.ask("two", **at("team/z")) is None
    assert operator.edit("two", **at("team/z")).action is Action.START


def test_of_those_stored_at_once_the_oldest_wins_and_then_the_first_by_name(operator):
    for name in "dc":
        operator.store(name, **at("team/x"))
    operator.now += timedelta(seconds=1)
    operator.store("a", **at("team/x"))
    assert [starts(operator, name) for name in "adc"] == [False, False, True]
    operator.delete("c")
    operator.now += REAPPLY_TIME
    assert [starts(operator, name) for name in "ad"] == [False, True]


def test_a_folder_that_has_just_been_given_is_not_given_again_before_the_status_says_so(operator):
    operator.store("b", **at("team/x"))
    asyncio.run(operator.launches.check_and_freeze(operator.recipes["b"]))
    assert operator.edit("a", **at("team/x")).status.folder.owner == "b"


@pytest.mark.parametrize("seed", range(5))
def test_whatever_happens_no_two_launches_overlap_and_none_waits_for_nothing(operator, seed):
    draw = random.Random(seed)

    def overlap(*pair):
        a, b = (PurePosixPath(operator.status(name).folder.path) for name in pair)
        return a.is_relative_to(b) or b.is_relative_to(a)

    async def reconcile_at_once(names):
        await asyncio.gather(*map(operator.reconciling, names))

    for _ in range(6):
        for name in draw.sample("abcde", 3):
            if name in operator.recipes:
                operator.delete(name)
            else:
                operator.store(name, **at(draw.choice(["t", "t/x", "t/x/1", "t/y", "u"])))
        operator.now += REAPPLY_TIME
        if draw.random() < 0.3:
            operator.restart()
        names = draw.sample(sorted(operator.recipes), len(operator.recipes))
        asyncio.run(reconcile_at_once(names))
        launched = [name for name in names if operator.status(name).launch]
        assert not any(overlap(*pair) for pair in combinations(launched, 2))
        assert all(any(overlap(name, other) for other in launched) for name in names)


def share_a_folder(operator, *, second="team/x"):
    """Two runs that an earlier release let into one folder. `two` saved last."""
    operator.store("one", **at("team/x"))
    operator.train("one", 1, 1)
    first = operator.recipes["one"]
    operator.cache.drop_recipe(first.owner.uid)
    operator.store("two", **at(second))
    operator.train("two", 2, 2)
    operator.put(first)


def test_after_an_upgrade_a_shared_folder_is_the_live_runs_and_the_other_cannot_resume(operator):
    share_a_folder(operator)
    operator.edit("one", suspend=True)
    as_before_folders_had_owners(operator, "one", "two")
    assert operator.reconcile("one").status.folder.owner == "two"
    decision = operator.train("two", 3)
    assert (decision.action, decision.status.holds("Validated")) == (Action.NONE, True)

    held = operator.edit("one", suspend=False)
    assert (held.action, held.status.condition("Scheduled").reason) == (Action.NONE, "FolderInUse")
    assert "under a new name" in held.status.message


def test_an_upgrade_stops_no_pod_even_of_a_run_that_does_not_get_the_folder(operator):
    share_a_folder(operator)
    as_before_folders_had_owners(operator, "one", "two")
    decision = operator.train("one", 1)
    assert (decision.action, decision.status.phase) == (Action.NONE, "Running")
    assert decision.status.condition("Validated").reason == "FolderInUse"


def test_after_an_upgrade_a_finished_run_whose_folder_another_went_on_in_keeps_its_status(operator):
    share_a_folder(operator)
    before = operator.train("one", 4, outcome=Outcome.SUCCEEDED).status
    as_before_folders_had_owners(operator, "one", "two")
    status = operator.reconcile("one").status
    assert (status.message, status.holds("Validated")) == (before.message, True)
    assert "folder of recipe two" in operator.ask("one", training={"steps": 9})


def test_after_an_upgrade_runs_that_lie_one_in_another_both_go_on(operator):
    share_a_folder(operator, second="team/x/tuned")
    as_before_folders_had_owners(operator, "one", "two")
    assert [starts(operator, name) for name in ("one", "two")] == [True, True]


def test_a_recipe_that_finds_its_work_done_says_so_once(operator):
    operator.edit("one")
    said = "no step is made: an earlier run has trained all 4 steps"
    assert operator.train("one", None, 4, continuation=said).status.continuation == said
    for _ in range(2):
        status = operator.train(
            "one", 4, 4, continuation=said, outcome=Outcome.SUCCEEDED, kept_seconds=0
        ).status
        assert (status.message.count("no step"), status.continuation) == (1, None)
        assert status.message.startswith("no step was made, since an earlier run has trained to step 4; ")


def test_the_reconciler_comes_back_when_a_deleted_owners_time_is_over(operator, monkeypatch):
    operator.edit("one", **at("team/x"))
    operator.edit("two", **at("team/x"))
    operator.delete("one")

    async def reconcile(_, resource):
        return (await operator.reconciling(resource.owner.name)).requeue_after

    monkeypatch.setattr(Reconciler, "_reconcile", reconcile)
    placement = SchedulerClient(operator.api, operator.cache, None)
    reconciler = Reconciler(operator.api, operator.cache, operator.launches, None, placement, 30)
    assert asyncio.run(reconciler(operator.recipes["two"].owner.uid)) == REAPPLY_SECONDS
