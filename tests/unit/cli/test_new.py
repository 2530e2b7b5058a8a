"""`kubetron new`."""

import json
import re

import pytest
from typer.testing import CliRunner

from kubetron.cli.app import app
from kubetron.cli.inputs.starters import problems_in
from kubetron.cli.options import UsageError
from kubetron.huggingface.config import write_config
from kubetron.recipe import presets, yaml_io
from tests.support.recipes import recipe_of, tiny


def new(*words):
    result = CliRunner().invoke(app, ["new", *map(str, words)], catch_exceptions=False)
    assert result.stderr == ""
    return result.stdout


def spec_in(text):
    return yaml_io.load_all(text)[0]["spec"]


def uncommented(text):
    return re.sub(r"(?m)^( +)# (?=[a-z]\w*:)", r"\1", text)


def folder_with(model, tmp_path, **changes):
    folder = tmp_path / "My Model: 7"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(write_config(model, 4096) | changes))
    return folder


@pytest.mark.parametrize("name", presets.names())
def test_each_presets_starter_is_valid(name):
    assert recipe_of(spec_in(new(name))).preset == name


@pytest.mark.parametrize("task", ["pretrain", "finetune"])
def test_a_starters_comments_are_valid_too(task):
    text = uncommented(new("llama3_8b", "--task", task))
    assert problems_in(text) == []
    assert spec_in(text).keys() >= {"resources", "training", "volumes", "huggingface", "export"}


def test_retros_starter_suggests_only_what_that_family_can_do():
    text = uncommented(new("retro"))
    assert (problems_in(text), spec_in(text)["data"]["format"]) == ([], "retro")


def test_set_rewrites_the_sections_that_it_touches_and_keeps_the_other_comments():
    changes = ["resources.nodes=2", "peft.rank=4", "data.format=squad", "env=[{name: A, value: '1e-4'}]"]
    text = new("llama3_8b", "--task=finetune", *(f"--set={change}" for change in changes))
    spec = spec_in(uncommented(text))
    assert (spec["resources"], spec["peft"]) == ({"nodes": 2}, {"method": "lora", "rank": 4})
    assert (spec["data"], spec["env"]) == ({"format": "squad"}, [{"name": "A", "value": "1e-4"}])
    assert "\n  # training: {" in text


def test_a_config_becomes_a_recipe_that_tunes_its_model(tmp_path):
    model = recipe_of(tiny(model={"qkNorm": True, "normEpsilon": 1e-6, "rope": {"base": 77}})).model
    folder = folder_with(model, tmp_path)
    recipe = recipe_of(spec_in(new("--from-hf", folder)))
    assert recipe.model == model
    assert recipe.init_from.huggingface == recipe.data.tokenizer.path == str(folder)
    assert (recipe.peft.method, recipe.export.format) == ("lora", "huggingface")


@pytest.mark.parametrize("name", ["llama31_405b", "qwen3_235b_a22b", "mixtral_8x7b", "deepseek_v3"])
def test_a_model_that_has_a_preset_takes_its_layout(name, tmp_path):
    expected = recipe_of({"preset": name, "task": "finetune"})
    recipe = recipe_of(spec_in(new("--from-hf", folder_with(recipe_of({"preset": name}).model, tmp_path))))
    assert (recipe.preset, recipe.resources) == (name, expected.resources)


def test_all_that_is_not_supported_is_named(tmp_path):
    folder = folder_with(recipe_of(tiny()).model, tmp_path, mlp_bias=True, hidden_act="relu")
    with pytest.raises(UsageError, match=r"does not support:\n  hidden_act: .*\n  mlp_bias: true"):
        new("--from-hf", folder)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give either PRESET"),
        (["llama3_8b", "--from-hf", "/a"], "give either PRESET"),
        (["lama3_8b"], "did you mean llama3_8b"),
        (["--from-hf", "/no/such/folder"], "give the folder that holds config.json"),
    ],
)
def test_a_wrong_use_is_explained(words, message):
    with pytest.raises(UsageError, match=message):
        new(*words)
