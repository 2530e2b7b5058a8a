"""From a pydantic model to the structural schema that Kubernetes accepts."""

import json

from pydantic import BaseModel

from kubetron.recipe.base import Json

LIMITS = ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")
KEPT_KEYWORDS = ("type", "format", "enum", "pattern", *LIMITS)


def structural_schema(model: type[BaseModel]) -> Json:
    """The model's schema with its references inlined, and only the keywords that a CRD may have."""
    schema = model.model_json_schema(by_alias=True)
    # A nested class's docstring is for the reader of the code. Users read that of the field which holds it.
    definitions = schema.get("$defs", {})
    for definition in definitions.values():
        definition.pop("description", None)
    return _convert(schema, definitions, in_list=False)


def _convert(node: Json, definitions: Json, *, in_list: bool) -> Json:
    node = _flatten(node, definitions)
    schema = {
        key: value for key, value in node.items() if key in KEPT_KEYWORDS or key.startswith("x-kubernetes")
    }
    if description := _description(node):
        schema["description"] = description
    if "const" in node:
        schema["enum"] = [node["const"]]
    for bound in ("Minimum", "Maximum"):
        if f"exclusive{bound}" in node:
            schema |= {bound.lower(): node[f"exclusive{bound}"], f"exclusive{bound}": True}
    if "anyOf" in node:
        assert {member["type"] for member in node["anyOf"]} == {"integer", "string"}, node
        schema["x-kubernetes-int-or-string"] = True
    if "items" in node:
        schema["items"] = _convert(node["items"], definitions, in_list=True)
    if "properties" in node:
        properties = node["properties"].items()
        schema["properties"] = {
            name: _convert(child, definitions, in_list=in_list) for name, child in properties
        }
        # Elsewhere a preset or a profile may supply what is required.
        if in_list and node.get("required"):
            schema["required"] = node["required"]
    elif node.get("type") == "object":
        schema |= _map(node.get("additionalProperties"), definitions, in_list=in_list)
    return schema


def _map(values: object, definitions: Json, *, in_list: bool) -> Json:
    if isinstance(values, dict):
        return {"additionalProperties": _convert(values, definitions, in_list=in_list)}
    return {"x-kubernetes-preserve-unknown-fields": True}


def _flatten(node: Json, definitions: Json) -> Json:
    """Inlines references, and drops the null from optional values: kubectl never sends one."""
    rest = {key: value for key, value in node.items() if key not in ("$ref", "anyOf")}
    if "$ref" in node:
        return _flatten(definitions[node["$ref"].rpartition("/")[2]], definitions) | rest
    if "anyOf" not in node:
        return node
    members = [_flatten(member, definitions) for member in node["anyOf"] if member.get("type") != "null"]
    if all(member["type"] == "string" for member in members) and len(members) > 1:
        choices = [choice for member in members for choice in member.get("enum") or [member["const"]]]
        return {"type": "string", "enum": choices} | rest
    return (members[0] if len(members) == 1 else {"anyOf": members}) | rest


def _description(node: Json) -> str:
    """The field's docstring and its default, which the API server would otherwise fill in over a preset's."""
    text = " ".join(node.get("description", "").split())
    default = node.get("default")
    if default is None or isinstance(default, dict) or default in ("", []):
        return text
    return f"{text} Default: {default if isinstance(default, str) else json.dumps(default)}."
