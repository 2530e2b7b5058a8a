"""Rules for what a user adds to the pods: `podTemplate`, `env` and mounts.

They must leave Kubetron's own parts working. Kubetron also adds to the template's conditions on nodes, so a
mistake in one of those would be lost if it were not refused here.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from kubetron.recipe.base import Json
from kubetron.recipe.env import token_warnings
from kubetron.recipe.limits import MAX_NODE_CONDITIONS
from kubetron.recipe.pod_contract import (
    CONTAINER,
    LAUNCH_MOUNT,
    LAUNCH_VOLUME,
    NODE_ANNOTATION,
    STORAGE_MOUNT,
    STORAGE_VOLUME,
    WORKER_VARIABLES,
    WORKERS_VARIABLE,
)
from kubetron.recipe.pod_template import (
    DIRECTIVE,
    REQUIRED,
    is_list_of_maps,
    items_at,
    map_at,
    required_terms,
    system_priority_problems,
)
from kubetron.recipe.problems import Problem
from kubetron.recipe.quantities import ONE, thousandths
from kubetron.recipe.schema.runtime import normal_path
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.base import Problems, rule

SPEC = "podTemplate.spec"


@rule
def variables_are_the_users_to_set(recipe: Recipe) -> Problems:
    counts = Counter(variable.name for variable in recipe.env)
    for name, count in counts.items():
        if _is_kubetrons(name):
            yield Problem("env", f"{name} is set by Kubetron", "remove it")
        elif count > 1:
            yield Problem("env", f"{name} is set {count} times", "keep one")
    for variable in recipe.env:
        if variable.value is not None and variable.value_from is not None:
            yield Problem("env", f"{variable.name} has both value and valueFrom", "keep one")
        if "\0" in (variable.value or ""):
            yield Problem("env", f"{variable.name} holds a null character", "remove it")


@rule
def tokens_are_in_secrets(recipe: Recipe) -> Problems:
    yield from token_warnings(
        {"env": [item.to_json() for item in recipe.env], "podTemplate": recipe.pod_template}
    )


@rule
def mounts_do_not_collide(recipe: Recipe) -> Problems:
    counts = Counter(normal_path(volume.mount_path) for volume in recipe.volumes)
    for path, count in counts.items():
        if _is_kubetrons_mount(path):
            yield Problem("volumes", f"Kubetron uses {path} itself", "choose another mountPath")
        elif count > 1:
            yield Problem("volumes", f"{count} volumes are mounted at {path}", "give each its own mountPath")


@rule
def pod_template_is_a_pod_template(recipe: Recipe) -> Problems:
    template = recipe.pod_template
    for key, value in template.items():
        if key not in ("metadata", "spec"):
            yield Problem(
                f"podTemplate.{key}", "a pod template has only metadata and spec", "move it under one"
            )
        elif not isinstance(value, dict) or DIRECTIVE in value:
            yield Problem(
                f"podTemplate.{key}", "it cannot be merged with Kubetron's pod", "give a map of fields"
            )
    if isinstance(spec := template.get("spec"), dict):
        if "restartPolicy" in spec:
            yield Problem("podTemplate.spec.restartPolicy", "Kubetron does the restarts", "use spec.recovery")
        yield from _containers(spec.get("containers", []))


def _containers(containers: object) -> Problems:
    field = "podTemplate.spec.containers"
    if not is_list_of_maps(containers):
        yield Problem(field, "it is not a list of containers", f"write [{{name: {CONTAINER}, ...}}]")
        return
    for container in containers:
        name = container.get("name")
        if name != CONTAINER and "image" not in container:
            yield Problem(
                field, f"{name!r} has no image", f"name it {CONTAINER} to change Kubetron's container"
            )
        elif name == CONTAINER and DIRECTIVE in container:
            yield Problem(field, f"{CONTAINER} cannot be replaced or deleted", f"remove {DIRECTIVE}")


def nulls_remove_nothing(spec: Json) -> Problems:
    """Warnings for the nulls of a podTemplate as it was written, which in a patch would delete fields.

    They cannot do so here, since `kubectl apply` drops them.
    """
    for field in _null_fields(map_at(spec, "podTemplate"), "podTemplate"):
        if not field.endswith(".creationTimestamp"):  # kubectl writes that one
            fix = f"to remove the field from the pod, write {{{DIRECTIVE}: delete}}"
            yield Problem(field, "a null has no effect", fix, is_warning=True)


def _null_fields(value: object, path: str) -> Iterator[str]:
    if value is None:
        yield path
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _null_fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _null_fields(item, f"{path}[{index}]")


@rule
def labels_and_annotations_are_text(recipe: Recipe) -> Problems:
    for section, name in (("metadata", "labels"), ("metadata", "annotations"), ("spec", "nodeSelector")):
        field, values = f"podTemplate.{section}.{name}", map_at(recipe.pod_template, section).get(name)
        if not isinstance(values, dict | None):
            yield Problem(field, "it is not a map", "write it as {key: value}")
            continue
        for key, value in (values or {}).items():
            if not (isinstance(value, str | None) or value == {DIRECTIVE: "delete"}):
                yield Problem(f"{field}.{key}", "it is not text", "put it in quotes")


@rule
def pod_template_leaves_kubetrons_parts(recipe: Recipe) -> Problems:
    field, template = "podTemplate.spec", recipe.pod_template
    for volume in items_at(template, "spec", "volumes"):
        if volume.get("name") in (STORAGE_VOLUME, LAUNCH_VOLUME):
            yield Problem(f"{field}.volumes", f"{volume['name']} is Kubetron's", "choose another name")
    for container in items_at(template, "spec", "containers"):
        if container.get("name") != CONTAINER:
            continue
        taken = [name for item in items_at(container, "env") if _is_kubetrons(name := str(item.get("name")))]
        mounts = (str(item.get("mountPath")) for item in items_at(container, "volumeMounts"))
        for name in taken + [mount for mount in mounts if _is_kubetrons_mount(normal_path(mount))]:
            yield Problem(f"{field}.containers", f"{name} is Kubetron's", "remove it")


@rule
def pod_template_stays_in_its_run(recipe: Recipe) -> Problems:
    metadata = map_at(recipe.pod_template, "metadata")
    elsewhere = "a run uses only its own namespace", "remove it"
    if metadata.get("namespace"):
        yield Problem("podTemplate.metadata.namespace", *elsewhere)
    for index, volume in enumerate(items_at(recipe.pod_template, "spec", "volumes")):
        path = ("ephemeral", "volumeClaimTemplate", "spec", "dataSourceRef")
        if map_at(volume, *path).get("namespace"):
            yield Problem(f"podTemplate.spec.volumes[{index}].{'.'.join(path)}.namespace", *elsewhere)
    if NODE_ANNOTATION in map_at(metadata, "annotations"):  # it would hold that node against other runs
        yield Problem("podTemplate.metadata.annotations", f"{NODE_ANNOTATION} is Kubetron's", "remove it")


@rule
def priority_is_not_the_systems(recipe: Recipe) -> Problems:
    yield from system_priority_problems(recipe.pod_template)


def _is_kubetrons(variable: str) -> bool:
    return variable in WORKER_VARIABLES or (variable.startswith("KUBETRON_") and variable != WORKERS_VARIABLE)


def _is_kubetrons_mount(path: PurePosixPath) -> bool:
    return path.is_relative_to(STORAGE_MOUNT) or path.is_relative_to(LAUNCH_MOUNT)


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
