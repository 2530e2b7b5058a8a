"""The field reference, as Markdown."""

from collections.abc import Iterator

from kubetron.generate.crds import profile_definition, recipe_definition, schema_in
from kubetron.recipe.base import Json

INTRODUCTION = """\
# Field reference

`make generate` writes this page from the schema; `kubectl explain ktr.spec` shows the same text.
A default holds where the preset and the profile are silent. [Recipes](recipes.md) explains how they merge.
"""


def field_reference() -> str:
    recipe, profile = (schema_in(crd)["properties"] for crd in (recipe_definition(), profile_definition()))
    defaults = profile["spec"]["properties"]["defaults"]
    shared = ", ".join(f"`{name}`" for name in defaults["properties"] if name != "resources")
    limits = {name: profile["spec"]["properties"][name] for name in ("namespaces", "allowed", "provisioning")}
    sections = [
        INTRODUCTION,
        _table("TrainingRecipe `spec`", recipe["spec"]),
        _table("TrainingRecipe `status`", recipe["status"]),
        _table(
            "TrainingProfile `spec.defaults`",
            {"properties": {"resources": defaults["properties"]["resources"]}},
        ),
        f"A profile may also set {shared}, as in a recipe.\n",
        _table("TrainingProfile `spec`", {"properties": limits}),
    ]
    return "\n".join(sections)


def _table(title: str, schema: Json) -> str:
    return "\n".join(
        [f"## {title}", "", "| Field | Type | Meaning |", "|---|---|---|", *_rows(schema, ""), ""]
    )


def _rows(schema: Json, prefix: str) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        meaning = field["description"].replace("|", "\\|")
        yield f"| `{prefix}{name}` | {_type(field)} | {meaning} |"
        yield from _rows(field, f"{prefix}{name}.")
        yield from _rows(field.get("items", {}), f"{prefix}{name}[].")


def _type(field: Json) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "items" in field:
        return f"list of {_type(field['items'])}"
    return str(field.get("type", "integer or string"))
