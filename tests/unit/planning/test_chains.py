"""What a recipe inherits from its parent, where the two must agree, and the paths of initFrom.checkpoint."""

import json

import pytest

from kubetron.planning.chains.links import cycle_problem
from kubetron.planning.chains.parent import unlaunched_parent
from kubetron.planning.chains.sources import KnownClaims
from kubetron.planning.prepare import prepare_launch
from kubetron.recipe import presets
from kubetron.recipe.defaults import History
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import find_basis
from tests.support.recipes import OWNER, launch_of, problems_of, recipe_of, tiny

TEXT = {"format": "text", "sources": [{"sample": "pydoc"}]}
BYTES = TEXT | {"tokenizer": {"type": "bytes"}}
MOUNT = {"claimName": "base-checkpoints", "mountPath": "/claims/base-checkpoints", "readOnly": True}


def parent_of(spec, its_parent=None, name="base", profile=None):
    owner = Owner(name=name, namespace="team", uid="")
    return unlaunched_parent(owner, spec, profile or {}, its_parent, f"{name}-checkpoints")


def child_spec(**sections):
    return merge({"initFrom": {"recipe": "base"}, "training": {"steps": 3000}}, sections)


def child(parent, profile=None, **sections):
    parent = parent_of(parent, profile=profile) if isinstance(parent, dict) else parent
    spec = child_spec(**sections)
    return prepare_launch(OWNER, spec, parent.keep_in(find_basis(spec, profile or {})))


def refusal(parent, **sections):
    with pytest.raises(RecipeError) as raised:
        child(parent, **sections)
    return str(raised.value)


def with_files(path, **sections):
    return tiny(data=TEXT | {"tokenizer": {"type": "huggingface", "path": path}}, **sections)


def test_a_child_inherits_the_settings_and_not_the_schedule_or_the_outputs():
    spec = tiny(
        resources={"devicesPerNode": 2},
        parallelism={"tensor": 2},
        optimizer={"beta2": 0.9},
        data=BYTES,
        schedule={"warmupSteps": 2},
        export={"format": "huggingface"},
        env=[{"name": "A", "value": "private"}],
    )
    profile = {"defaults": {"resources": {"device": "H100", "devicesPerNode": 8}}}
    launch, theirs = child(spec, profile, data=TEXT, optimizer={"lr": 0.5}), recipe_of(spec, profile)
    ours = launch.recipe
    assert (ours.model, ours.resources, ours.parallelism) == (
        theirs.model,
        theirs.resources,
        theirs.parallelism,
    )
    assert (ours.optimizer.beta2, ours.optimizer.lr, ours.data.tokenizer.type) == (0.9, 0.5, "bytes")
    assert (ours.schedule.warmup_steps, ours.export.format, ours.storage.path) == (0, "none", "team/first")
    assert "private" not in launch.serialize()
    assert launch.warnings == []


def test_the_launch_has_a_plain_checkpoint_and_no_field_that_is_new_to_a_trainer():
    launch = child(parent_of(tiny()).model_copy(update={"step": 4}), after="other")
    stored = json.loads(launch.serialize())
    assert stored["recipe"]["initFrom"] == {
        "checkpoint": "/claims/base-checkpoints/team/base",
        "step": 4,
        "load": "weights",
        "strict": True,
    }
    assert (stored["recipe"]["volumes"], "after" in stored["recipe"]) == ([MOUNT], False)
    assert stored["basis"].keys() == {"preset", "variants", "profile"}


def test_an_object_store_is_inherited_whole_or_not_at_all():
    parent = tiny(objectStore=(store := {"secretName": "keys", "endpoint": "https://minio:9000"}))
    assert child(parent).recipe.object_store.to_json() == store
    assert child(parent, objectStore={"secretName": "other"}).recipe.object_store.endpoint is None


def test_a_parent_on_the_same_claim_needs_no_mount_and_may_be_named_export():
    shared = {"claimName": "runs"}
    recipe = child(tiny(storage=shared | {"path": "a/b/export"}), storage=shared).recipe
    assert (recipe.init_from.checkpoint, recipe.volumes) == ("/runs/a/b/export", [])


@pytest.mark.parametrize("name", presets.names())
def test_the_child_of_any_preset_has_its_model_and_layout(name):
    theirs = recipe_of(spec := {"preset": name, "data": {"format": "mock"}})
    ours = child(spec).recipe
    for section in ("model", "resources", "parallelism", "optimizer", "communication"):
        assert getattr(ours, section) == getattr(theirs, section)


def test_a_model_that_departs_from_its_familys_defaults_is_inherited_whole():
    spec = tiny(model={"family": "bert", "tiedEmbeddings": False})
    assert child(spec).recipe.model == recipe_of(spec).model


def test_fine_tuning_takes_the_parents_preset_with_its_model_and_tokenizer():
    tokenizer = {"type": "huggingface", "path": "team/tokens"}
    spec = {
        "preset": "deepseek_v3",
        "model": {"rope": {"base": 50000}},
        "data": TEXT | {"tokenizer": tokenizer},
    }
    recipe = child(spec, task="finetune").recipe
    assert (recipe.preset, recipe.peft.method, recipe.init_from.huggingface) == ("deepseek_v3", "lora", None)
    assert (recipe.model.rope.base, recipe.model.mtp.layers) == (50000, 0)
    assert recipe.data.tokenizer.path == "team/tokens"


def test_a_longer_context_is_handed_on_to_the_next_stage():
    long = parent_of(child_spec(model={"rope": {"base": 90000}}), parent_of(tiny()), "long")
    assert child(long).recipe.model.rope.base == 90000
    assert "set it to {base: 90000" in refusal(long, model={"rope": {"base": 10000}})


@pytest.mark.parametrize(
    ("path", "sections", "seen_at", "mounts"),
    [
        ("org/model", {}, "org/model", []),
        ("./tokens", {}, "/claims/base-checkpoints/tokens", []),
        (
            "/data/t",
            {"volumes": [{"claimName": c, "mountPath": f"/{c}"} for c in ("data", "x")]},
            "/data/t",
            ["/data"],
        ),
        ("./model", {"initFrom": {"huggingface": "./model"}}, "./model", []),  # each run copies it on
    ],
)
def test_an_inherited_tokenizer_is_where_the_child_can_read_it(path, sections, seen_at, mounts):
    parent = parent_of(with_files(path, **sections))
    launch = child(parent, data=TEXT)
    assert (launch.recipe.data.tokenizer.path, launch.warnings) == (seen_at, [])
    assert [(each.mount_path, each.read_only) for each in launch.recipe.volumes] == [
        (mount, True) for mount in [*mounts, MOUNT["mountPath"]]
    ]
    grandchild = child(parent_of(child_spec(data=TEXT), parent, "next"), data=TEXT).recipe
    assert grandchild.data.tokenizer.path == seen_at
    assert not seen_at.startswith("/") or any(seen_at.startswith(v.mount_path) for v in grandchild.volumes)


@pytest.mark.parametrize(
    ("parent", "sections", "words"),
    [
        (tiny(), {"model": {"layers": 2}}, "base trains another model: layers is 4 there and 2 here"),
        (tiny(), {"preset": "llama32_1b"}, "base trains another model"),
        (tiny(data=BYTES), {}, "spec.data: it names nothing to train on"),
        (with_files("org/model"), {"data": BYTES}, "bytes has another vocabulary"),
        (tiny(), {"initFrom": {"step": 5}}, "base ends at step 4"),
        (tiny(), {"initFrom": {"load": "all"}, "training": {"steps": 4}}, "goes on after step 4 of base"),
        (tiny(), {"resources": {"nodes": 2}}, "give base storage.accessMode: ReadWriteMany"),
        (
            tiny(peft={"method": "lora"}, initFrom={"huggingface": "a/b"}),
            {},
            "pvc/base-checkpoints:team/base/export",
        ),
    ],
)
def test_what_the_trainer_would_refuse_is_refused_at_once(parent, sections, words):
    assert words in refusal(parent, **sections)


def test_without_strict_another_model_is_a_warning():
    (warning,) = child(tiny(), model={"layers": 2}, initFrom={"strict": False}).warnings
    assert "layers is 4 there and 2 here" in warning


@pytest.mark.parametrize(
    ("step", "keep", "warns"), [(90, 2, False), (80, 2, True), (80, 3, False), (85, "all", True)]
)
def test_a_step_that_the_parent_will_not_have_is_a_warning(step, keep, warns):
    spec = tiny(training={"steps": 100}, checkpoint={"everySteps": 10, "keepLast": keep})
    assert bool(child(spec, initFrom={"step": step}).warnings) == warns


def test_two_sources_are_refused():
    spec = tiny() | {"initFrom": {"recipe": "base", "checkpoint": "x"}}
    assert problems_of(spec) == ["spec.initFrom: it names both recipe and checkpoint; remove one"]


def test_a_cycle_is_named_from_the_recipe_that_is_in_it():
    specs = {
        "a": {"after": "b"},
        "b": {"initFrom": {"recipe": "a"}},
        "c": {"after": "a"},
        "d": {"after": "d"},
    }
    assert "a waits for b, which waits for a;" in str(cycle_problem("a", specs))
    assert "d waits for d;" in str(cycle_problem("d", specs))
    assert (cycle_problem("b", specs).field, cycle_problem("c", specs)) == ("initFrom.recipe", None)


@pytest.mark.parametrize("folder", ["pvc/base-checkpoints:team/base", "/runs/team/base", "team/base"])
@pytest.mark.parametrize(
    ("below", "field", "rest", "step"),
    [
        ("", "checkpoint", "", 0),
        ("/checkpoints/step-00000040-gen-2/", "checkpoint", "", 40),
        ("/export", "huggingface", "/export", 0),
    ],
)
def test_any_path_of_a_status_is_found_and_stays_found_once_its_recipe_has_gone(
    folder, below, field, rest, step
):
    spec = tiny(initFrom={"checkpoint": folder + below})
    recipe = recipe_of(spec, claims=KnownClaims({"team/base": "base-checkpoints"}, is_own_new=True))
    origin = {
        field: f"/claims/base-checkpoints/team/base{rest}",
        "step": step,
        "load": "weights",
        "strict": True,
    }
    assert (recipe.init_from.to_json(), recipe.to_json()["volumes"]) == (origin, [MOUNT])
    assert recipe_of(spec, history=History(recipe)) == recipe


@pytest.mark.parametrize(
    "path", ["team/base", "/runs/team/export", "/data/run", "s3://runs/base", "/claims/x/y"]
)
def test_other_paths_are_left_as_they_are(path):
    recipe = recipe_of(tiny(initFrom={"checkpoint": path}))
    assert (recipe.init_from.checkpoint, recipe.volumes) == (path, [])


@pytest.mark.parametrize(
    ("origin", "words"),
    [
        ({"checkpoint": "team/base"}, "which is new and empty; use initFrom: {recipe: NAME}"),
        ({"checkpoint": "pvc/No_Name:x"}, "'No_Name' is not the name of a claim"),
        ({"checkpoint": "pvc/a:x/checkpoints/step-00000004-gen-1", "step": 5}, "the checkpoint of step 4"),
    ],
)
def test_a_path_that_cannot_be_is_refused(origin, words):
    (problem,) = problems_of(tiny(initFrom=origin), claims=KnownClaims(is_own_new=True))
    assert words in problem


def test_a_named_claim_gives_no_way_into_another_namespaces_folder():
    profile = {"defaults": {"storage": {"claimName": "runs"}}}
    assert launch_of(tiny(initFrom={"checkpoint": "pvc/runs:team/base"}), profile)
    (problem,) = problems_of(tiny(initFrom={"checkpoint": "pvc/runs:team/../other/base"}), profile)
    assert "/runs/other/base is not its own" in problem
