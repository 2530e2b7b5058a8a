import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubetron.manifests.render import render
from kubetron.recipe import layout_string
from kubetron.recipe.launch import Launch
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from tests.support.recipes import launch_of, problems_of, recipe_of, tiny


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
        (tiny(env=[{"name": "A", "value": 1}]), "spec.env[0].value: 1 is not read as text; put it in quotes"),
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


def test_a_launch_reads_back_as_it_was_written():
    launch = launch_of({"preset": "llama31_405b", "env": [{"name": "A", "value": "naïve $(B) 1e-4"}]})
    assert Launch.parse(launch.serialize()).to_json() == launch.to_json()


def test_suspending_does_not_change_the_hash_and_an_attempt_does():
    assert launch_of(tiny()).hash == launch_of(tiny(suspend=True)).hash != launch_of(tiny(attempt=1)).hash


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "spec", "x"]), inner)
    ),
    max_leaves=5,
)


def paths_in(values, prefix=""):
    for name, value in values.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from paths_in(value, f"{prefix}{name}.")


POD = {"spec": {"containers": []}, "metadata": {"labels": {}}}
PATHS = ["preset", *paths_in(recipe_of(tiny(podTemplate=POD)).to_json())]


@given(st.sampled_from(PATHS), JSON)
def test_any_value_in_any_field_is_rendered_or_refused_in_words(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    try:
        outcome = render(launch_of(merge(tiny(), value)))
    except RecipeError as error:
        outcome = [problem for problem in error.problems if problem.field and problem.fix]
    assert outcome


@given(st.lists(st.text("tm", max_size=4), min_size=1, max_size=12))
def test_an_abbreviated_layout_expands_to_the_same_stages(stages):
    assert layout_string.expand(layout_string.abbreviate(stages)) == stages


def test_a_layout_that_would_fill_the_memory_is_refused_at_once():
    with pytest.raises(ValueError, match="expands to more than"):
        layout_string.expand("(t*999999999|)*999")
