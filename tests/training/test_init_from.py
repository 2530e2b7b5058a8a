"""Starting from another run's checkpoint, and what must not change under a run."""

import shutil

import pytest

from kubetron.recipe import yaml_io
from kubetron.report import Cause
from tests.training.harness import RankError, difference, recipe_of, run

EVALUATED = {"evaluation": {"everySteps": 1, "batches": 1}}
FROZEN = {"training": {"steps": 1}, "schedule": {"warmupSteps": 5}}  # step 1 has rate 0


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    trained = run(tmp_path_factory.mktemp("parent"), EVALUATED, {"checkpoint": {"everySteps": 2}})
    (trained.folder / "recipe.yaml").write_text(
        yaml_io.dump_all([{"spec": recipe_of().to_json()}])
    )  # as the launcher does
    return trained


def starting_from(parent, **options):
    return {"initFrom": {"checkpoint": str(parent.folder), **options}}


@pytest.mark.parametrize("layout", [{"tensor": 2}, {"fsdp": True}])
def test_the_weights_alone_start_a_new_run_at_another_layout(parent, layout, tmp_path):
    before = contents(parent.folder)
    child = run(tmp_path, EVALUATED, FROZEN, starting_from(parent), {"parallelism": layout}, ranks=2)
    assert child.column("step") == [1]
    assert child.metrics[0]["validationLoss"] == pytest.approx(parent.metrics[-1]["validationLoss"], abs=1e-5)
    assert child.channels[0].warnings == []
    assert contents(parent.folder) == before


def test_adams_copy_of_bf16_weights_is_loaded_too(parent, tmp_path):
    child = run(tmp_path, EVALUATED, FROZEN, starting_from(parent), {"training": {"precision": "bf16"}})
    assert child.metrics[0]["validationLoss"] == pytest.approx(parent.metrics[-1]["validationLoss"], abs=0.02)


def test_loading_all_goes_on_as_the_other_run_did_and_then_from_its_own_checkpoint(parent, tmp_path):
    source = shutil.copytree(parent.folder, tmp_path / "source")
    origin = {"initFrom": {"checkpoint": str(source), "step": 2, "load": "all"}}
    run(tmp_path / "child", EVALUATED, origin, stop={0: 1})
    shutil.rmtree(source)
    child = run(tmp_path / "child", EVALUATED, origin)
    assert child.metrics == parent.metrics[2:]
    assert child.channels[0].warnings == []


@pytest.mark.parametrize(
    ("options", "changes", "words"),
    [
        ({"step": 3}, {}, "no checkpoint of step 3; use 2 or 4"),
        ({"checkpoint": "/no/such/run"}, {}, "/no/such/run has no whole checkpoint"),
        ({"load": "all"}, {}, "raise training.steps"),
        (
            {},
            {"model": {"attentionHeads": 2, "kvHeads": 1, "headDim": 16}},
            "attentionHeads is 4 there and 2 here",
        ),
    ],
)
def test_an_origin_that_does_not_fit_is_refused(parent, options, changes, words, tmp_path):
    with pytest.raises(RankError, match=words) as raised:
        run(tmp_path, starting_from(parent, **options), changes)
    assert raised.value.cause is Cause.BAD_CONFIGURATION


def test_a_lenient_start_names_what_it_did_not_load(parent, tmp_path):
    wider = {"model": {"ffnHiddenSize": 64}}
    child = run(tmp_path / "child", FROZEN, wider, starting_from(parent, strict=False))
    (warning,) = child.channels[0].warnings
    assert warning.endswith(
        "start afresh: decoder.layers.mlp.linear_fc1.weight, decoder.layers.mlp.linear_fc2.weight"
    )
    assert difference(child, run(tmp_path / "fresh", FROZEN, wider)) > 1e-3


def test_a_tokenizer_whose_files_have_changed_is_refused_on_resume(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    (tmp_path / "text.txt").write_text("a b b " * 200)
    tokenizer = {"type": "wordpiece", "path": str(tmp_path / "vocab.txt")}
    data = {
        "data": {"format": "text", "sources": [{"path": str(tmp_path / "text.txt")}], "tokenizer": tokenizer}
    }
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    run(tmp_path / "run", data, stop={0: 1})
    (tmp_path / "vocab.txt").write_text("\n".join([*words[:5], "b", "a"]))
    with pytest.raises(RankError, match="another vocabulary"):
        run(tmp_path / "run", data)


def test_the_best_on_one_validation_set_is_not_pruned_for_a_loss_on_another(tmp_path):
    best = {"checkpoint": {"keepBest": 1, "keepLast": 1}}
    run(tmp_path, best, EVALUATED, {"training": {"steps": 1}})
    resumed = run(tmp_path, best, {"evaluation": {"everySteps": 1, "batches": 2}})
    assert min(resumed.column("validationLoss")[1:]) < resumed.metrics[0]["validationLoss"]
    assert (tmp_path / "checkpoints" / "step-00000001-gen-1").exists()
    assert "do not compare" in resumed.channels[0].warnings[0]
