"""Real weights train on mock tokens only if the recipe says so."""

import pytest

from kubetron.recipe.defaults import History
from tests.support.recipes import TINY, launch_of, problems_of, recipe_of

NO_DATA = {name: section for name, section in TINY.items() if name != "data"}
MOCK = {"data": {"format": "mock"}}
SPECS = [
    NO_DATA | {"initFrom": {"checkpoint": "team/earlier"}},
    NO_DATA | {"initFrom": {"huggingface": "org/model"}, "data": {"tokenizer": {"type": "bytes"}}},
    NO_DATA | {"initFrom": {"huggingface": "org/model"}, "task": "finetune", "peft": {"method": "lora"}},
    {"preset": "llama3_8b", "initFrom": {"huggingface": "org/model"}},
]


@pytest.mark.parametrize("spec", SPECS)
def test_real_weights_need_data_or_mock_in_so_many_words(spec):
    (problem,) = problems_of(spec)
    assert problem.startswith("spec.data: it names nothing to train on")
    assert problem.endswith("data: {format: mock}")
    assert recipe_of(launch_of(spec | MOCK).as_resource()["spec"]).data.format == "mock"


@pytest.mark.parametrize("kind", ["launched", "stored"])
def test_a_run_that_began_on_mock_tokens_goes_on_and_no_other(kind):
    history = History(**{kind: recipe_of(SPECS[0] | MOCK)})
    assert recipe_of(SPECS[0], history=history).data.format == "mock"
    assert problems_of(SPECS[0], history=History(**{kind: recipe_of(NO_DATA)}))


def test_a_presets_fine_tuning_has_data_and_random_weights_need_none():
    assert recipe_of({"preset": "llama3_8b", "task": "finetune"}).data.format == "squad"
    assert recipe_of(NO_DATA).data.format == "mock"
