import json

import pytest
from jsonschema import Draft7Validator

from kubetron.generate.__main__ import generated_files
from kubetron.generate.crds import profile_definition, recipe_definition
from kubetron.generate.json_schema import editor_schema
from kubetron.recipe import presets
from tests.support.recipes import ROOT, recipe_of, resource


@pytest.mark.parametrize(("path", "text"), generated_files().items(), ids=lambda value: str(value)[:50])
def test_the_file_has_not_drifted_from_the_schema(path, text):
    assert (ROOT / path).read_text() == text, "run `make generate`"


def fields(schema):
    for field in schema.get("properties", {}).values():
        yield field
        yield from fields(field.get("items", field))


@pytest.mark.parametrize("definition", [recipe_definition(), profile_definition()], ids=["recipe", "profile"])
def test_a_crd_is_small_and_describes_every_field_without_defaulting_it(definition):
    assert len(json.dumps(definition)) < 262_144
    parts = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    for field in [*fields(parts["spec"]), *fields(parts.get("status", {}))]:
        assert field["description"]
        assert "default" not in field


def test_an_editor_accepts_every_preset_written_out_and_other_kinds():
    Draft7Validator.check_schema(editor_schema())
    editor = Draft7Validator(editor_schema())
    for name in presets.names():
        editor.validate(resource(recipe_of({"preset": name}).to_json()))
    editor.validate(resource({"checkpoint": {"keepLast": "all", "resume": None}, "data": None}))
    editor.validate({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": {"accessModes": []}})


@pytest.mark.parametrize(
    "spec",
    [
        {"preset": "llama3-8b"},
        {"model": {"hidden_size": 8}},
        {"model": {"layers": 2000}},
        {"optimizer": {"lr": 0}},
        {"training": {"precision": "bfloat16"}},
        {"env": [{"value": "1"}]},
    ],
    ids=str,
)
def test_an_editor_marks_a_mistake(spec):
    (error,) = Draft7Validator(editor_schema()).iter_errors(resource(spec))
    assert list(error.absolute_path)[:2] == ["spec", *spec]
