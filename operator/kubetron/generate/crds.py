"""The CustomResourceDefinitions."""

from kubetron.generate.openapi import structural_schema
from kubetron.manifests import kinds
from kubetron.objects.status import Status
from kubetron.recipe.base import Json
from kubetron.recipe.limits import MAXIMA
from kubetron.recipe.schema.spec import GROUP, VERSION, Profile, Recipe

AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}
RECIPE_COLUMNS: list[Json] = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Step", "type": "integer", "jsonPath": ".status.progress.step"},
    {"name": "Loss", "type": "number", "jsonPath": ".status.progress.loss"},
    {"name": "Restarts", "type": "integer", "jsonPath": ".status.restarts.count"},
    AGE,
    {"name": "GPUs", "type": "integer", "jsonPath": ".status.plan.gpus"},
    {"name": "Reason", "type": "string", "jsonPath": ".status.reason"},
    {"name": "Layout", "type": "string", "jsonPath": ".status.plan.layout", "priority": 1},
    {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1},
]


def recipe_definition() -> Json:
    """The CRD of TrainingRecipe."""
    status = structural_schema(Status)
    del status["description"]  # the class's docstring, which is not written for `kubectl explain`
    status["description"] = "What the operator has observed."
    schema = _resource_schema("One training run of a Megatron model.", spec=_spec_schema(), status=status)
    version = {
        "schema": {"openAPIV3Schema": schema | {"required": ["spec"]}},
        "subresources": {"status": {}},
        "additionalPrinterColumns": RECIPE_COLUMNS,
    }
    return _definition(kinds.RECIPE, "Namespaced", "ktr", version)


def profile_definition() -> Json:
    """The CRD of TrainingProfile."""
    schema = _resource_schema("A cluster's defaults for TrainingRecipes.", spec=structural_schema(Profile))
    return _definition(kinds.PROFILE, "Cluster", "ktp", {"schema": {"openAPIV3Schema": schema}})


def schema_in(definition: Json) -> Json:
    """The OpenAPI schema of a CRD's only version."""
    schema: Json = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    return schema


def _spec_schema() -> Json:
    """With Kubetron's limits, since the API server refuses by its own maximum before the webhook is asked."""
    spec = structural_schema(Recipe)
    for (path, *others), most in MAXIMA.items():
        if not others and (field := _field_at(spec, path)):
            field["maximum"] = most
    return spec


def _field_at(schema: Json, path: str) -> Json:
    for name in path.split("."):
        schema = schema.get("properties", {}).get(name, {})
    return schema


def _resource_schema(description: str, **parts: Json) -> Json:
    envelope = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    return {"type": "object", "description": description, "properties": envelope | parts}


def _definition(kind: kinds.Kind, scope: str, short_name: str, version: Json) -> Json:
    names = {
        "kind": kind.name,
        "listKind": f"{kind.name}List",
        "plural": kind.plural,
        "singular": kind.name.lower(),
        "shortNames": [short_name],
        "categories": ["kubetron"],
    }
    versions = [{"name": VERSION, "served": True, "storage": True} | version]
    return kinds.Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition").new(
        {"name": f"{kind.plural}.{GROUP}"},
        spec={"group": GROUP, "scope": scope, "names": names, "versions": versions},
    )
