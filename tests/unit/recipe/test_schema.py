import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubetron.recipe import layout_string
from kubetron.recipe.launch import Launch
from tests.support.recipes import launch_of, problems_of, tiny


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"preset": "llama3-8b"}, "spec.preset: there is no preset 'llama3-8b'; did you mean llama3_8b?"),
        (
            tiny(model={"hidden_size": 8}),
            "spec.model.hidden_size: there is no such field; did you mean hiddenSize?",
        ),
        (
            tiny(training={"steps": "4"}),
            "spec.training.steps: '4' is not allowed; it should be a valid integer",
        ),
        (
            tiny(training={"steps": True}),
            "spec.training.steps: True is not allowed; it should be a valid integer",
        ),
        (
            tiny(optimizer={"lr": float("nan")}),
            "spec.optimizer.lr: nan is not allowed; it should be a finite number",
        ),
        (
            tiny(env=[{"name": "A", "value": 1}]),
            "spec.env[0].value: the value is not read as text; put it in quotes",
        ),
        (tiny(data=[]), "spec.data: [] is not allowed; it should be a map of fields"),
        (
            tiny(checkpoint={"keepLast": 0}),
            "spec.checkpoint.keepLast: 0 is not allowed; it should be greater than or equal to 1 or be 'all'",
        ),
        ({"training": tiny()["training"]}, "spec.model: it is required; set it, or name a preset"),
    ],
)
def test_a_schema_error_names_its_field_and_a_fix(spec, problem):
    assert problems_of(spec) == [problem]


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"trainning": {}}, "did you mean training?"),
        ({"trainning": None}, "did you mean training?"),
        ({"training": {"global_batch_size": 8}}, "did you mean globalBatchSize?"),
        ({"model": {"moe": {"top_k": 2}}}, "did you mean topK?"),
        ({"volumes": [{"claimName": "a", "mountPath": "/a", "readonly": None}]}, "did you mean readOnly?"),
        ({"training": {"lr": 0.1}}, "did you mean spec.optimizer.lr?"),
        ({"training.steps": 5}, "did you mean spec.training.steps?"),
        ({"resources": {"device": "h100"}}, "did you mean H100?"),
        ({"training": {"kernels": "transformer_engine"}}, "did you mean transformerEngine?"),
        ({"scheduling": {"backend": "PyTorchJob"}}, "did you mean pytorchjob?"),
        ({"checkpoint": {"keepLast": "All"}}, "did you mean all?"),
        ({"training": {"recompute": {"modules": ["core-attn"]}}}, "did you mean core_attn?"),
        ({"schedule": {"type": "step"}}, "it should be 'cosine', 'linear', 'constant' or 'wsd'"),
    ],
)
def test_a_misspelling_gets_a_suggestion(changes, fix):
    (problem,) = problems_of({"preset": "llama3_8b"} | changes)
    assert problem.endswith(f"; {fix}")


def test_a_null_anywhere_is_a_field_left_out():
    volume = {"claimName": "a", "mountPath": "/a"}
    nulls = {"checkpoint": None, "optimizer": {"lr": None}, "volumes": [volume | {"readOnly": None}]}
    assert launch_of(tiny() | nulls).hash == launch_of(tiny(volumes=[volume])).hash


def test_a_launch_reads_back_as_it_was_written():
    launch = launch_of({"preset": "llama31_405b", "env": [{"name": "A", "value": "naïve $(B) 1e-4"}]})
    assert Launch.parse(launch.serialize()).to_json() == launch.to_json()


def test_suspending_does_not_change_the_hash_and_an_attempt_does():
    assert launch_of(tiny()).hash == launch_of(tiny(suspend=True)).hash != launch_of(tiny(attempt=1)).hash


@given(st.lists(st.text("tm", max_size=4), min_size=1, max_size=12))
def test_an_abbreviated_layout_expands_to_the_same_stages(stages):
    assert layout_string.expand(layout_string.abbreviate(stages)) == stages


def test_a_layout_that_would_fill_the_memory_is_refused_at_once():
    with pytest.raises(ValueError, match="expands to more than"):
        layout_string.expand("(t*999999999|)*999")
