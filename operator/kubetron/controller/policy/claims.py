"""Whether a PersistentVolumeClaim, as the cluster has it, suits a run: its access modes and its size."""

from collections.abc import Iterator

from kubetron.manifests import names
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.problems import Problem
from kubetron.recipe.quantities import thousandths
from kubetron.rules.storage import MOVE_TO_A_SHARED_CLAIM

RESIZE_ERRORS = ("ControllerResizeError", "NodeResizeError")
MOVE_TO_A_LARGER_CLAIM = "make a larger claim and set storage.claimName to it, which copies the run's folder"


def is_bound(claim: Json) -> bool:
    return map_at(claim, "status").get("phase") == "Bound"


def is_made_for(launch: Launch, claim_name: str) -> bool:
    """Whether that is the claim which Kubetron makes for the run, or made for an earlier one of its name."""
    return launch.recipe.storage.claim_name is None and claim_name == names.claim_name(launch)


def mode_problem(
    launch: Launch, name: str, claim: Json, *, is_read_only: bool, is_new: bool
) -> Problem | None:
    """Why not all pods could mount the claim. `is_new` is for a recipe that is not stored yet."""
    modes, nodes = claim["spec"]["accessModes"], launch.recipe.resources.nodes
    usable = {"ReadWriteMany"}
    if is_read_only:
        usable.add("ReadOnlyMany")
    if nodes == 1:
        usable |= {"ReadWriteOnce", "ReadWriteOncePod"}
    if usable.intersection(modes):
        return None
    pods, verb = (
        "the pod" if nodes == 1 else f"pods on {nodes} nodes",
        "mount" if is_read_only else "write to",
    )
    left = ", which an earlier recipe of this name left," if is_new and is_made_for(launch, name) else ""
    message = f"claim {name}{left} is {' and '.join(modes)}, so {pods} cannot {verb} it"
    if name != names.claim_name(launch):
        is_volume = any(volume.claim_name == name for volume in launch.recipe.volumes)
        fix = f"use a claim that is {'ReadWriteMany or ReadOnlyMany' if is_read_only else 'ReadWriteMany'}"
        if (cache := launch.recipe.cache_volume) and cache.claim_name == name:
            return Problem("data.cache.claimName", message, fix)
        if "ReadOnlyMany" in modes:
            fix = "mount it with readOnly: true"
        return Problem("volumes" if is_volume else "podTemplate", message, fix)
    if not is_new:
        return Problem("storage", message, MOVE_TO_A_SHARED_CLAIM)
    fix = "set storage.claimName to a ReadWriteMany claim"
    if "ReadOnlyMany" not in modes:
        fix = (
            f"to start afresh, {fix}; to go on from checkpoints on this one, apply the recipe with"
            " resources.nodes: 1, and then set both fields in an edit, which copies the run's folder"
        )
    return Problem("storage", message, fix)


def waits_for_a_pod(storage_class: Json | None) -> bool:
    return storage_class is not None and storage_class.get("volumeBindingMode") == "WaitForFirstConsumer"


def is_outdated(launch: Launch, claim: Json, storage_class: Json | None) -> bool:
    """Whether the run's own claim, which has no volume yet, was made for other settings than the recipe's."""
    storage, modes, class_name = (
        launch.recipe.storage,
        claim["spec"]["accessModes"],
        claim["spec"].get("storageClassName"),
    )
    if storage.storage_class_name is None:
        if class_name and storage_class is None:
            return True
    elif storage.storage_class_name != class_name:
        return True
    if waits_for_a_pod(storage_class):
        return storage.access_mode == "ReadWriteMany" and storage.access_mode not in modes
    # It may be asking for more than any volume has.
    return storage.access_mode not in modes or thousandths(storage.size or "0") < thousandths(
        requested_size(claim)
    )


def requested_size(claim: Json) -> str:
    return str(claim["spec"]["resources"]["requests"]["storage"])


def is_too_small(claim: Json, size: str) -> bool:
    """A volume may be larger than its claim asked for, and then needs no growing."""
    has = map_at(claim, "status", "capacity").get("storage") or requested_size(claim)
    return thousandths(has) < thousandths(size)


def why_not_expandable(claim: Json, storage_class: Json | None) -> str | None:
    if not names.MANAGED_BY.items() <= map_at(claim, "metadata", "labels").items():
        return "Kubetron did not make it"
    if storage_class is None:
        return "it has no StorageClass that could expand it"
    if not storage_class.get("allowVolumeExpansion"):
        return f"StorageClass {storage_class['metadata']['name']} does not allow volume expansion"
    errors = (item for item in items_at(claim, "status", "conditions") if item["type"] in RESIZE_ERRORS)
    return next((f"{item['type']}: {item.get('message', '')}" for item in errors), None)


def cannot_grow(claim: Json, size: str, why: str) -> Problem:
    message = f"claim {claim['metadata']['name']} cannot grow to {size}: {why}"
    return Problem("storage.size", message, MOVE_TO_A_LARGER_CLAIM, is_warning=True)


def settings_without_effect(launch: Launch, claim: Json, *, sets_size: bool) -> Iterator[Problem]:
    """Warnings for what the recipe asks of its own claim, and a claim that has a volume cannot become."""
    storage, name, spec = launch.recipe.storage, claim["metadata"]["name"], claim["spec"]
    if sets_size and storage.size and thousandths(storage.size) < thousandths(size := requested_size(claim)):
        message = f"claim {name} has {size}, and a claim cannot shrink to {storage.size}"
        yield Problem("storage.size", message, f"it stays as it is, so set {size}", is_warning=True)
    if storage.access_mode == "ReadWriteMany" and storage.access_mode not in spec["accessModes"]:
        message = f"claim {name} exists, and stays {' and '.join(spec['accessModes'])}"
        yield Problem("storage.accessMode", message, MOVE_TO_A_SHARED_CLAIM, is_warning=True)
