import json

import pytest

from kubetron.generate.__main__ import generated_files
from kubetron.generate.crds import profile_definition, recipe_definition
from tests.support.recipes import ROOT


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
