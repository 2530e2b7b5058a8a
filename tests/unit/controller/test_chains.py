"""Recipes that wait for others, and what becomes of them when those change."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from kubetron.cli.cluster.client import NotFoundError
from kubetron.cli.files.deletion import Deletion
from kubetron.cli.options import UsageError
from kubetron.controller.policy.observation import Action
from kubetron.manifests import kinds
from kubetron.objects.claim_use import reads_folder
from kubetron.objects.status import Reason, StatusReason
from kubetron.report import Cause, Outcome
from tests.unit.controller.claims import claim
from tests.unit.controller.recipes import Operator
from tests.unit.controller.test_stages import EXPORT, Staged, pod_of


class Chain(Operator):
    """An operator whose API server also has the recipes and their claims."""

    def __init__(self):
        super().__init__()
        self.claims, get = {"base-checkpoints": "ReadWriteOnce"}, self.api.get

        async def with_recipes(kind, namespace, name):
            if kind == kinds.PVC:
                return (
                    name in self.claims and {"metadata": {}, "spec": {"accessModes": [self.claims[name]]}}
                ) or None
            if kind != kinds.RECIPE:
                return await get(kind, namespace, name)
            if (found := self.recipes.get(name)) is None:
                return None
            more = {"generation": found.generation, "creationTimestamp": found.created.isoformat()}
            return {
                "metadata": found.owner.to_json() | more,
                "spec": found.spec,
                "status": found.status.to_json(),
            }

        self.api.get = with_recipes

    def restart(self):
        super().restart()
        self.cache.chains.on_change = self.woken.append

    def child(self, name="tune", parent="base", **spec):
        self.put(replace(self.changed(name), spec={"initFrom": {"recipe": parent}, "training": {"steps": 9}}))
        return self.edit(name, scheduling={"placer": "scheduler"}, **spec)

    def finish(self, name="base", step=4):
        return self.train(name, step, saved=step, outcome=Outcome.SUCCEEDED)

    def reason(self, name="tune"):
        return self.reconcile(name).status.condition("Running").reason

    def recipe(self, name="tune"):
        self.reconcile(name)
        return self.launches.frozen(self.recipes[name].owner.uid).recipe

    def is_woken(self, name="tune"):
        woken, self.woken[:] = self.recipes[name].owner.uid in self.woken, []
        return woken


@pytest.fixture
def chain():
    """`base` has succeeded, and `tune` is launched and has no pods yet."""
    operator = Chain()
    operator.edit("base")
    operator.finish()
    operator.child()
    return operator


def test_a_child_waits_for_its_parent_to_exist_and_to_succeed_through_a_failure():
    chain = Chain()
    status = chain.child().status
    assert (status.phase, status.condition("Validated").status, chain.reason()) == (
        "Pending",
        "Unknown",
        "ParentNotFound",
    )
    chain.is_woken()
    chain.store("base")
    assert (chain.is_woken(), chain.reason()) == (True, "WaitingForParent")
    assert (chain.status("tune").holds("Validated"), chain.status("tune").launch) == (True, None)

    chain.train("base", 1, cause=Cause.WORKER_ERROR, outcome=Outcome.FAILED)
    assert (chain.is_woken(), chain.reason()) == (True, "ParentFailed")
    assert "recipe base, which this one waits for, has failed (WorkerError)" in chain.status("tune").message
    chain.edit("base", attempt=1)
    assert chain.reason() == "WaitingForParent"
    chain.is_woken()
    chain.finish()
    assert (chain.is_woken(), chain.reconcile("tune").action) == (True, Action.START)
    assert chain.recipe().init_from.step == 4


def test_a_grandchild_is_checked_as_soon_as_the_first_recipe_appears():
    chain = Chain()
    chain.child("last", "tune", model={"layers": 2})
    chain.child()
    assert chain.reason("last") == "WaitingForParent"
    chain.is_woken()
    chain.store("base")
    assert (chain.is_woken("last"), chain.reason("last")) == (True, "InvalidRecipe")
    assert "tune trains another model: layers is 4 there and 2 here" in chain.status("last").message


def test_a_grandchild_hears_that_the_first_recipe_has_failed():
    chain = Chain()
    chain.store("base")
    chain.child()
    chain.child("last", "tune")
    chain.train("base", 1, cause=Cause.WORKER_ERROR, outcome=Outcome.FAILED)
    chain.is_woken()  # it may be looked at before its parent is
    assert (chain.reason(), chain.is_woken("last")) == ("ParentFailed", True)
    assert "has failed" in chain.reconcile("last").status.message


def test_after_only_waits_and_is_no_part_of_a_launch():
    chain = Chain()
    assert chain.edit("tune", after="base").status.holds("Validated")
    assert chain.reason() == "ParentNotFound"
    chain.edit("base")
    chain.finish()
    before = chain.train("tune", 1).status.launch.hash
    chain.store("tune", after="missing")
    assert (chain.train("tune", 2).status.phase, chain.status("tune").launch.hash) == ("Running", before)


def test_a_cycle_is_refused_also_when_an_edit_closes_it(chain):
    assert "base waits for tune, which waits for base" in chain.ask("base", after="tune")
    assert "one waits for one" in chain.ask("one", initFrom={"recipe": "one"})


def test_a_child_with_no_pods_follows_a_parent_that_is_reopened(chain):
    chain.store("base", training={"steps": 8}, storage={"claimName": "larger"})
    assert (chain.reason(), chain.reconcile("tune").action) == ("WaitingForParent", Action.NONE)
    chain.reconcile("base")
    chain.put(
        replace(chain.recipes["base"], status=chain.status("base").model_copy(update={"moving_from": None}))
    )
    chain.finish(step=8)
    origin = chain.recipe().init_from
    assert (origin.checkpoint, origin.step) == ("/claims/larger/team/base", 8)
    assert [volume.claim_name for volume in chain.recipe().volumes] == ["larger"]


def test_a_child_with_no_pods_outlives_its_parent_and_follows_a_new_one_of_that_name(chain):
    chain.delete("base")
    assert chain.edit("tune", training={"steps": 10}).action is Action.START
    chain.edit("base", model={"layers": 2})
    assert chain.reason() == "WaitingForParent"
    chain.finish()
    assert (chain.recipe().model.layers, chain.reconcile("tune").action) == (2, Action.START)


@pytest.mark.parametrize("step", [None, 1])
def test_nothing_that_happens_to_the_parent_reaches_a_child_that_has_begun(chain, step):
    before = chain.train("tune", step).status.launch.hash
    for change in (
        lambda: chain.edit("base", training={"steps": 8}),
        lambda: chain.finish(step=8),
        lambda: chain.delete("base"),
        lambda: chain.edit("base", model={"layers": 2}),
        chain.restart,
    ):
        change()
        decision = chain.train("tune", step)
        assert (decision.action, decision.status.launch.hash, decision.status.phase) == (
            Action.NONE,
            before,
            "Running",
        )
    chain.store("tune", training={"steps": 20})
    chain.train("tune", 2, saved=2)
    recipe = chain.recipe()
    assert (recipe.training.steps, recipe.model.layers, recipe.init_from.step) == (20, 4, 4)
    assert "goes on from its own weights" in chain.ask("tune", initFrom={"recipe": "other"})


def test_the_ttl_waits_for_a_child_until_it_has_begun(chain):
    chain.store("base", ttlSecondsAfterFinished=1)
    chain.now += timedelta(hours=1)
    assert not chain.reconcile("base").is_expired
    chain.is_woken()
    chain.train("tune", 1)
    assert (chain.is_woken("base"), chain.reconcile("base").is_expired) == (True, True)


def test_a_child_that_has_saved_does_without_a_claim_that_has_gone_once_it_needs_a_pod(chain):
    chain.train("tune", 2, saved=2)
    chain.claims.clear()
    assert chain.train("tune", 3).action is Action.NONE
    chain.reconcile("tune")  # its pods are lost
    assert (chain.recipe().volumes, chain.recipe().init_from.step) == ([], 4)
    assert chain.status("tune").holds("Validated")


def test_an_edit_is_not_held_back_for_good_by_a_parents_claim_that_has_gone(chain):
    before = chain.train("tune", 2, saved=2).status.launch.hash
    chain.claims.clear()
    chain.obstacle = StatusReason(Reason.CLAIM_UNSUITABLE, "there is no claim base-checkpoints")
    chain.store("tune", training={"steps": 20})
    assert chain.train("tune", 3).status.launch.hash == before
    wanted = asyncio.run(chain.launches.check(chain.recipes["tune"], chain.gate)).wanted
    assert (wanted.recipe.training.steps, wanted.recipe.volumes) == (20, [])


def test_a_childs_export_does_without_a_parents_claim_that_has_gone(monkeypatch):
    mock = {"format": "mock", "sources": None, "tokenizer": None}
    run = Staged(monkeypatch, initFrom={"checkpoint": "pvc/base:team/base"}, data=mock, export=EXPORT)
    run.objects["PersistentVolumeClaim", "base"] = claim("base", "ReadWriteMany")
    run.settle().end("prepare").train()
    del run.objects["PersistentVolumeClaim", "base"]
    claims = [each.get("persistentVolumeClaim") for each in pod_of(run.finish().job("export"))["volumes"]]
    assert [each["claimName"] for each in claims if each] == ["disk"]
    assert run.end("export", export="/runs/export").status.phase == "Succeeded"


def test_more_nodes_need_a_shared_parent_only_until_the_child_has_saved(chain):
    grown = {"resources": {"nodes": 2}, "storage": {"claimName": "shared"}}
    assert "copy pvc/base-checkpoints:team/base to a ReadWriteMany claim" in chain.ask("tune", **grown)
    chain.train("tune", 2, saved=2)
    chain.edit("tune", **grown)
    assert (chain.recipe().resources.nodes, chain.recipe().volumes) == (2, [])


def test_a_path_on_a_new_claim_must_be_another_recipes_folder(chain):
    assert "new and empty" in chain.ask("next", initFrom={"checkpoint": "team/gone"})
    assert chain.ask("next", initFrom={"checkpoint": "team/gone"}, suspend=True) is None
    chain.edit("next", initFrom={"checkpoint": "team/base"})
    assert chain.recipe("next").init_from.checkpoint == "/claims/base-checkpoints/team/base"
    assert reads_folder(chain.recipes["next"].spec, "next-checkpoints", chain.status("base").folder)


class Namespace:
    """A chain's recipes and launches, as `kubetron delete` reads them. It has no claims."""

    namespace = "team"

    def __init__(self, chain):
        self.chain = chain

    def items(self, kind, **selectors):
        names = self.chain.recipes if kind == kinds.RECIPE else []
        return [asyncio.run(self.chain.api.get(kind, "team", name)) for name in names]

    def get(self, kind, name):
        if kind == kinds.PVC:
            raise NotFoundError(name)
        return self.chain.api.config_maps["team", name]

    def profile(self, name):
        return {}


def test_the_folder_of_a_deleted_parent_is_not_removed_whatever_its_path():
    chain = Chain()
    chain.edit("base", storage={"path": "sweep/7"})
    chain.finish()
    chain.child()
    chain.delete("base")
    deletion = Deletion(Namespace(chain), None, "pvc/base-checkpoints:sweep/7", None, asks=False)
    with pytest.raises(UsageError, match="recipe tune reads its weights"):
        deletion.delete_with_storage()
    chain.finish("tune", 9)
    with pytest.raises(UsageError, match="there is no such recipe, and no folder"):
        deletion.delete_with_storage()


def test_a_folder_is_not_removed_while_a_child_hands_on_its_tokenizer():
    chain, tokenizer = Chain(), {"type": "huggingface", "path": "/runs/team/base/tokenizer"}
    chain.edit("base", data={"format": "text", "sources": [{"path": "a.txt"}], "tokenizer": tokenizer})
    chain.finish()
    chain.child(data={"format": "text", "sources": [{"path": "b.txt"}]})
    assert chain.finish("tune", 9).status.phase == "Succeeded"
    chain.delete("base")
    with pytest.raises(UsageError, match="recipe tune reads"):
        Deletion(
            Namespace(chain), None, "pvc/base-checkpoints:team/base", None, asks=False
        ).delete_with_storage()
