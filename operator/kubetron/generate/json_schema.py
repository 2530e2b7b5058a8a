"""The JSON Schema that editors check and complete a file with."""

from kubetron.generate.crds import profile_definition, recipe_definition, schema_in
from kubetron.recipe.base import Json
from kubetron.recipe.presets import names
from kubetron.recipe.schema.spec import API_VERSION, PROFILE_KIND, RECIPE_KIND


def editor_schema() -> Json:
    """The schema of a file of recipes and profiles. Objects of other kinds may share the file, and pass."""
    recipe, profile = (
        _convert(schema_in(definition)["properties"]["spec"])
        for definition in (recipe_definition(), profile_definition())
    )
    recipe["properties"]["preset"]["enum"] = [*names(), None]
    kind = {"type": "string", "examples": [RECIPE_KIND, PROFILE_KIND]}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"Kubetron's {RECIPE_KIND} and {PROFILE_KIND}",
        "$comment": "Generated from the schema by `make generate`.",
        "type": "object",
        "required": ["apiVersion", "kind"],
        "properties": {"apiVersion": {"type": "string", "examples": [API_VERSION]}, "kind": kind},
        "allOf": [_of_kind(RECIPE_KIND, recipe), _of_kind(PROFILE_KIND, profile)],
    }


def _of_kind(kind: str, spec: Json) -> Json:
    metadata = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 253}}}
    envelope = {"apiVersion": {"const": API_VERSION}, "kind": {}, "metadata": metadata}
    return {
        "if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]},
        "then": {
            "required": ["metadata"],
            "properties": envelope | {"spec": spec, "status": {}},
            "additionalProperties": False,
        },
    }


def _convert(node: Json, *, is_field: bool = False) -> Json:
    """From Kubernetes' dialect, in which unknown fields are refused and a null leaves a field out."""
    schema = {key: value for key, value in node.items() if not key.startswith("x-kubernetes")}
    types = [node["type"]] if "type" in node else ["integer", "string"]
    schema["type"] = [*types, "null"] if is_field else node.get("type", types)
    if "enum" in node and is_field:
        schema["enum"] = [*node["enum"], None]
    for bound in ("Minimum", "Maximum"):
        if node.get(f"exclusive{bound}"):
            schema[f"exclusive{bound}"] = schema.pop(bound.lower())
    for keyword in ("items", "additionalProperties"):
        if keyword in node:
            schema[keyword] = _convert(node[keyword])
    if "properties" in node:
        fields = {name: _convert(field, is_field=True) for name, field in node["properties"].items()}
        schema |= {"properties": fields, "additionalProperties": False}
    return schema
