"""A pod that takes no GPU and works on a run's claim, with the trainer's image, user and nodes."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from kubetron.manifests import names
from kubetron.manifests.limit_ranges import given_bounds
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, Owner
from kubetron.recipe.pod_contract import CONTAINER
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.quantities import ONE, quantity_text, thousandths
from kubetron.recipe.resolve import Basis, resolve, without_limits
from kubetron.recipe.schema.spec import GROUP, Recipe

FIELDS_ANNOTATION = f"{GROUP}/recipe-fields"
FILES_LABEL = f"{GROUP}/files"  # of the pods that only copy or look at files, and soon leave
UNUSED_LABEL = f"{GROUP}/may-be-empty"  # of a claim that is not known to hold anything
# What lets the trainer's pod in, gives its files their owner, and puts it where the volumes can be mounted.
INHERITED = (
    *("securityContext", "serviceAccountName", "automountServiceAccountToken", "imagePullSecrets"),
    *("nodeSelector", "tolerations", "priorityClassName", "enableServiceLinks"),
)
INHERITED_BY_CONTAINER = ("image", "imagePullPolicy", "securityContext")
# Labels and annotations that give a pod to another scheduler, or to the GPUs' network.
FOR_TRAINING_PODS = re.compile(
    r"kueue\.x-k8s\.io/|volcano\.sh/|scheduling\.(x-)?k8s\.io/|kai\.scheduler/|runai/|^pod-group-name$"
    r"|cni\.cncf\.io/networks|(networking|devices)\.gke\.io/"
)
RUN_LABELS = (*names.MANAGED_BY, names.RECIPE_LABEL, names.UID_LABEL, names.LAUNCH_LABEL)
SMALL = {"cpu": ("100m", "1"), "memory": ("128Mi", "1Gi")}  # requests and limits
ANY_TRAINING: Json = {
    "model": {"layers": 1, "hiddenSize": 64, "ffnHiddenSize": 64, "attentionHeads": 1, "vocabSize": 128},
    "training": {"steps": 1, "globalBatchSize": 1, "microBatchSize": 1, "sequenceLength": 16},
    "data": {"format": "mock"},
}


def claim_pod(trainer: Json, container: Json, volumes: list[Json], labels: dict[str, str]) -> Json:
    """The template of a pod with that container, and with what it inherits from the `trainer` template."""
    template = _inherited(trainer)
    own = (
        template["spec"]["containers"][0] | container | {"terminationMessagePolicy": "FallbackToLogsOnError"}
    )
    template["spec"] |= {"restartPolicy": "Never", "containers": [own], "volumes": volumes}
    # Without the run's own labels, or it would be taken for a trainer.
    labels = kept_metadata(trainer, "labels", but=RUN_LABELS) | labels
    return template | {"metadata": {"labels": labels, "annotations": kept_metadata(trainer, "annotations")}}


def kept_metadata(trainer: Json, part: str, but: Collection[str] = ()) -> Json:
    """Those of a trainer's labels or annotations that suit a pod with no GPU."""
    given = map_at(trainer, "metadata", part)
    return {key: value for key, value in given.items() if not (key in but or FOR_TRAINING_PODS.search(key))}


def recipe_annotation(recipe: Recipe) -> dict[str, str]:
    """The fields of a recipe that its claim keeps, so that its folder can be reached after it has gone."""
    fields: Json = {"image": recipe.image, "storage": {"path": recipe.storage.path}}
    if recipe.pod_template:
        fields["podTemplate"] = _inherited(recipe.pod_template)
    return {FIELDS_ANNOTATION: json.dumps(fields)}


def annotated_fields(claim: Json) -> Json:
    """Those fields, or none if the claim is not Kubetron's or an earlier release made it."""
    with suppress(KeyError, ValueError, TypeError):
        return dict(json.loads(claim["metadata"]["annotations"][FIELDS_ANNOTATION]))
    return {}


def mounts_claim(pod: Json, claim: str) -> bool:
    volumes = items_at(pod, "spec", "volumes")
    return any(map_at(volume, "persistentVolumeClaim").get("claimName") == claim for volume in volumes)


def is_for_one_node(claim: Json) -> bool:
    return {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(claim["spec"]["accessModes"])


def bare_launch(owner: Owner, fields: Json, profile: Json) -> Launch:
    """A launch with only those fields of a spec, to make such a pod from. Raises RecipeError."""
    basis = Basis(preset={}, profile=without_limits(profile))
    recipe = resolve(ANY_TRAINING | fields, basis, folder=owner.default_folder)
    return Launch.as_given(recipe).model_copy(update={"owner": owner})


def small_resources(limit_ranges: list[Json], quotas: list[Json]) -> Json:
    """The `resources` of a container that only moves files, within a namespace's bounds and quotas."""
    ranges = [each["spec"] for each in limit_ranges]
    requests, limits = {}, {}
    for name, (request, limit) in SMALL.items():
        least, most, ratios = (
            given_bounds(ranges, bound, name) for bound in ("min", "max", "maxLimitRequestRatio")
        )
        low = max([min([thousandths(request), *most]), *least])
        high = min(
            [
                thousandths(limit),
                *most,
                *_left(quotas, f"limits.{name}"),
                *(low * each // ONE for each in ratios),
            ]
        )
        high -= high % ONE if name == "memory" else 0
        requests[name], limits[name] = quantity_text(low), quantity_text(max(low, high))
    return {"requests": requests, "limits": limits}


def _left(quotas: list[Json], name: str) -> list[int]:
    statuses = (map_at(quota, "status") for quota in quotas)
    return [
        thousandths(status["hard"][name]) - thousandths(map_at(status, "used").get(name, "0"))
        for status in statuses
        if name in map_at(status, "hard")
    ]


def _inherited(template: Json) -> Json:
    spec = map_at(template, "spec")
    trainer = next((item for item in items_at(spec, "containers") if item.get("name") == CONTAINER), {})
    container = {"name": CONTAINER} | {key: trainer[key] for key in INHERITED_BY_CONTAINER if key in trainer}
    return {"spec": {key: spec[key] for key in INHERITED if key in spec} | {"containers": [container]}}
