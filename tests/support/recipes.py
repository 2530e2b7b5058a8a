"""Builders of recipes, for every tier."""

from pathlib import Path

import pytest

from kubetron.planning.prepare import prepare_launch
from kubetron.recipe import yaml_io
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import find_basis
from kubetron.recipe.schema.spec import API_VERSION, RECIPE_KIND

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "tiny-llama.yaml"
OWNER = Owner(name="first", namespace="team", uid="uid-1")

TINY = {
    "resources": {"device": "cpu"},
    "model": {"layers": 4, "hiddenSize": 32, "ffnHiddenSize": 64, "attentionHeads": 4, "vocabSize": 300},
    "training": {"steps": 4, "globalBatchSize": 8, "sequenceLength": 16, "precision": "fp32"},
    "data": {"format": "mock"},
}


def tiny(**sections):
    return merge(TINY, sections)


def parked(**sections):
    """Its pods are made, and never start."""
    nowhere = {"spec": {"nodeSelector": {"example.com/no-such": "node"}}}
    return tiny(
        **{"podTemplate": nowhere, "scheduling": {"backend": "job", "placer": "scheduler"}} | sections
    )


def on(devices, model=None, training=None, **parallelism):
    return tiny(
        resources={"devicesPerNode": devices}, parallelism=parallelism, model=model, training=training
    )


def at_path(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


def example_spec(**sections):
    return merge(yaml_io.load_all(EXAMPLE.read_bytes())[0]["spec"], sections)


def resource(spec, name="first"):
    return {"apiVersion": API_VERSION, "kind": RECIPE_KIND, "metadata": {"name": name}, "spec": spec}


def launch_of(spec, profile=None, owner=OWNER, **options):
    return prepare_launch(owner, spec, find_basis(spec, profile or {}), **options)


def recipe_of(spec, profile=None, **options):
    return launch_of(spec, profile, **options).recipe


def problems_of(spec, profile=None, **options):
    with pytest.raises(RecipeError) as raised:
        launch_of(spec, profile, **options)
    return [str(problem) for problem in raised.value.problems]
