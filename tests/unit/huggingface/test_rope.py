"""How far a rope reaches, and the original context of Llama 3's scaling."""

import json

import pytest

from kubetron.huggingface.comparison import has_shorter_reach, rope_as_yaml, rope_changes
from kubetron.huggingface.config import read_config, write_config
from kubetron.recipe import yaml_io
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.model import Rope
from tests.support.recipes import launch_of, problems_of, recipe_of, tiny


def rope(base=10_000, kind="none", factor=8.0, original=None):
    scaling = {"type": kind, "factor": factor} | ({"originalContext": original} if original else {})
    return Rope.model_validate({"base": base, "scaling": scaling})


def scaled(**scaling):
    return tiny(model={"rope": {"scaling": {"type": "llama3"} | scaling}})


@pytest.mark.parametrize(
    ("shorter", "longer"),
    [
        (rope(), rope(10**6)),
        (rope(), rope(kind="llama3")),
        (rope(kind="yarn", factor=4.0), rope(kind="yarn", factor=40.0)),
        (rope(kind="llama3", original=2048), rope(kind="llama3", original=4096)),
        (rope(kind="llama3"), rope(10**6)),
        (rope(10**6), rope(500_000, "llama3")),
        (rope(kind="llama3", original=10**6), rope(20_000)),  # which scales no wave
    ],
)
def test_one_of_two_ropes_has_the_shorter_reach(shorter, longer):
    assert has_shorter_reach(longer, shorter)
    assert not has_shorter_reach(shorter, longer)
    assert not has_shorter_reach(longer, longer)


def test_a_factor_with_no_scaling_is_no_change():
    model = recipe_of(tiny()).model
    assert rope_changes(model, model.model_copy(update={"rope": rope(factor=2.0)})) == []


@pytest.mark.parametrize("wanted", [rope(10**6), rope(kind="llama3", factor=2.0, original=4096)])
def test_the_rope_that_a_refusal_gives_to_copy_overrides_a_presets(wanted):
    (fields,) = yaml_io.load_all(rope_as_yaml(wanted))
    assert recipe_of({"preset": "llama32_1b", "model": {"rope": fields}}).model.rope == wanted


@pytest.mark.parametrize(("written", "meant"), [(None, 8192), (8192, 8192), (4096, 4096), (64, 64)])
def test_the_original_context_outlasts_every_stored_form(written, meant):
    launch = launch_of(scaled(originalContext=written))
    config = write_config(launch.recipe.model, 16)
    assert config["rope_scaling"]["original_max_position_embeddings"] == meant
    assert launch.as_resource()["spec"]["model"]["rope"]["scaling"]["originalContext"] == meant
    assert read_config(config).unsupported == []
    again = launch_of(launch.as_resource()["spec"])
    assert again.warnings == []
    stored = Launch.parse(launch.serialize(Launch.parse(launch.serialize())))
    for model in (read_config(config).model, stored.recipe.model, again.recipe.model):
        assert model.rope.scaling.original_context == meant


def test_what_0_1_0_stored_means_what_it_trained():
    stored = {"type": "llama3", "factor": 8.0, "originalContext": 4096, "mscale": 1.0}
    launch = launch_of(scaled(**stored))
    assert launch.recipe.model.rope.scaling.original_context == 8192
    assert launch.warnings[0].endswith("set it to 8192, or remove mscale to train from 4096")
    assert launch.hash == launch_of(scaled()).hash != launch_of(scaled(originalContext=4096)).hash
    assert json.loads(launch.serialize())["recipe"]["model"]["rope"]["scaling"] == stored
    (problem,) = problems_of(scaled(originalContext=2048, mscale=1.0))
    assert problem.endswith("remove mscale to train from 2048")
