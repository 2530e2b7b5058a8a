"""What a podTemplate asks of its nodes. Kubetron adds to these fields, so a slip in one would be lost."""

from kubetron.recipe.base import Json
from kubetron.recipe.limits import MAX_NODE_CONDITIONS
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import (
    DIRECTIVE,
    REQUIRED,
    is_list_of_maps,
    items_at,
    map_at,
    required_terms,
)
from kubetron.recipe.problems import Problem
from kubetron.recipe.quantities import ONE, thousandths
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems, rule

SPEC = "podTemplate.spec"


@rule
def conditions_on_nodes_have_their_shape(recipe: Recipe) -> Problems:
    spec = map_at(recipe.pod_template, "spec")
    yield from _is_a_list(spec.get("tolerations"), f"{SPEC}.tolerations")
    field, section = SPEC, spec
    for key in ("affinity", "nodeAffinity", REQUIRED):
        if not isinstance(section.get(key, {}), dict | None):
            yield Problem(f"{field}.{key}", "it is not a map", "write its fields with no - before them")
        field, section = f"{field}.{key}", map_at(section, key)
    yield from _is_a_list(section.get("nodeSelectorTerms"), f"{field}.nodeSelectorTerms")
    for index, term in enumerate(required_terms(spec)):
        for key, conditions in term.items():
            yield from _is_a_list(conditions, f"{field}.nodeSelectorTerms[{index}].{key}")


def _is_a_list(value: object, field: str) -> Problems:
    if not (is_list_of_maps(value) or value is None or value == {DIRECTIVE: "delete"}):
        yield Problem(field, "it is not a list of maps", "begin each item with -")


@rule
def nodes_are_chosen_by_few_conditions(recipe: Recipe) -> Problems:
    spec = map_at(recipe.pod_template, "spec")
    count = len(items_at(spec, "tolerations")) + len(map_at(spec, "nodeSelector"))
    for term in required_terms(spec):
        count += max(1, len(items_at(term, "matchExpressions")) + len(items_at(term, "matchFields")))
    if count > MAX_NODE_CONDITIONS:
        message = f"{count:,} tolerations and conditions on nodes are above Kubetron's limit"
        fix = f"use at most {MAX_NODE_CONDITIONS}; one condition may list many values"
        yield Problem("podTemplate.spec", message, fix)


@rule
def resources_are_quantities_that_suit_the_workers(recipe: Recipe) -> Problems:
    for kind in ("initContainers", "containers"):
        for index, container in enumerate(items_at(recipe.pod_template, "spec", kind)):
            yield from _resources_of(container, recipe, f"{SPEC}.{kind}[{index}].resources")


def _resources_of(container: Json, recipe: Recipe, section: str) -> Problems:
    devices: dict[str, float] = {}
    for bound in ("requests", "limits"):
        for name, quantity in map_at(container, "resources", bound).items():
            if name == DIRECTIVE or isinstance(quantity, dict | None):
                continue
            field = f"{section}.{bound}.{name}"
            try:
                amount = thousandths(str(quantity))
            except ValueError as error:
                yield Problem(field, str(error), "write it as 8, 500m, 100G or 100Gi")
                continue
            if container.get("name") == CONTAINER and name == recipe.resources.resource_name:
                devices[field] = amount / ONE
    if len(set(devices.values())) > 1:
        yield Problem(section, "the request and the limit of a device must be equal", "give only the limit")
    elif devices:
        field, count = devices.popitem()
        if count or not items_at(container, "resources", "claims"):  # which bring devices of their own
            yield from _devices_suit(count, recipe, field)


def _devices_suit(devices: float, recipe: Recipe, field: str) -> Problems:
    workers, fix = recipe.resources.devices_per_node, "remove it, and set resources.devicesPerNode"
    if devices < workers:
        yield Problem(field, f"the pod has {workers} workers, and devices for only {devices:g}", fix)
    elif devices > workers:
        message = f"the pod has {workers} workers, so {devices - workers:g} devices would idle"
        yield Problem(field, message, fix, is_warning=True)
