"""Each file in cases/ pairs a recipe that has one mistake with the beginning of its problem."""

from importlib import import_module
from pathlib import Path

import pytest

from kubetron.recipe.defaults import History
from kubetron.rules import RULES
from tests.support.recipes import launch_of, on, problems_of, recipe_of, tiny
from tests.unit.rules.cases.pod_scheduling import limited_to

SUBJECTS = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))
CASES = [case for name in SUBJECTS for case in import_module(f"tests.unit.rules.cases.{name}").CASES]


@pytest.mark.parametrize(("spec", "beginning"), CASES, ids=[beginning[:70] for _, beginning in CASES])
def test_one_mistake_gets_one_problem(spec, beginning):
    (problem,) = problems_of(spec)
    assert problem.startswith(beginning)


def test_every_rule_has_a_case(monkeypatch):
    fired = set()

    def check(recipe):
        found = {rule: list(rule(recipe)) for rule in RULES}
        fired.update(rule for rule, problems in found.items() if problems)
        return [problem for problems in found.values() for problem in problems]

    monkeypatch.setattr("kubetron.planning.prepare.check", check)
    for spec, _ in CASES:
        problems_of(spec)
    assert [rule.check.__name__ for rule in RULES if rule not in fired] == []


def test_all_problems_come_at_once():
    spec = on(2, training={"sequenceLength": 17}, tensor=3, context=2) | {"data": {"format": "text"}}
    fields = {problem.partition(":")[0].removeprefix("spec.") for problem in problems_of(spec)}
    assert fields == {
        "resources.nodes",
        "parallelism.tensor",
        "training.sequenceLength",
        "data.sources",
        "data.tokenizer.type",
    }


def test_an_option_for_speed_alone_may_be_edited():
    before, after = (
        tiny(model={"moe": {"experts": 4, "dispatcher": name}}) for name in ("alltoall", "allgather")
    )
    assert launch_of(after, history=History(recipe_of(before))).warnings == []


def test_fewer_key_value_heads_than_tensor_ranks_are_legal():
    assert recipe_of(on(4, {"kvHeads": 2}, tensor=4)).parallelism.tensor == 4


def test_devices_that_no_worker_would_use_draw_a_warning():
    assert launch_of(limited_to({"nvidia.com/gpu": "2"})).warnings == []
    (warning,) = launch_of(limited_to({"nvidia.com/gpu": 8})).warnings
    assert "6 devices would idle" in warning


def test_devices_may_come_from_a_resource_claim():
    assert launch_of(limited_to({"nvidia.com/gpu": 0}, claims=[{"name": "gpus"}])).warnings == []


def test_a_short_run_and_a_small_claim_draw_warnings():
    claim, warm_up = sorted(
        launch_of({"preset": "llama3_8b", "training": {"steps": 9}, "storage": {"size": "100G"}}).warnings,
        reverse=True,
    )
    assert claim.startswith("spec.storage.size: 100G holds 0 checkpoints of 104.7 GiB, and 13 are")
    assert warm_up.startswith("spec.schedule.warmupSteps: the run ends at step 9")


@pytest.mark.parametrize(
    ("edit", "field"),
    [
        ({"model": {"layers": 2}}, "model.layers"),
        ({"data": {"tokenizer": {"type": "bytes"}}}, "data.tokenizer.type"),
        ({"storage": {"path": "elsewhere"}}, "storage.path"),
        ({"scheduling": {"backend": "job"}}, "scheduling.backend"),
    ],
)
def test_some_edits_are_forbidden_after_launch(edit, field):
    (problem,) = problems_of(tiny(**edit), history=History(recipe_of(tiny())))
    assert problem.startswith(f"spec.{field}: it cannot change after ")


def test_keeping_more_than_the_claim_is_made_for_draws_a_warning():
    size = recipe_of({"preset": "llama3_8b"}).storage.size
    for keep, storage in [("all", {}), (20, {"size": size})]:
        spec = {"preset": "llama3_8b", "checkpoint": {"keepLast": keep}, "storage": storage}
        (warning,) = launch_of(spec).warnings
        assert warning.startswith("spec.storage.size: ")


def test_a_decay_that_is_kept_from_a_shorter_run_draws_a_warning():
    (warning,) = launch_of(tiny(training={"steps": 100}), history=History(decay_steps=4)).warnings
    assert warning.endswith("lowest rate from step 4; set it to 100 to stretch the decay")


def test_a_backend_must_be_installed():
    (problem,) = problems_of(tiny(scheduling={"backend": "jobset"}), backends=["job"])
    assert (
        problem
        == "spec.scheduling.backend: this cluster does not have jobset; install it, or use auto or job"
    )
