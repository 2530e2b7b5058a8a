"""What a recipe uses of a claim, by its spec alone. It errs on the side of use."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from kubetron.objects.status import RunFolder
from kubetron.planning.chains.sources import path_on_own_claim
from kubetron.recipe.base import Json
from kubetron.recipe.pod_contract import STORAGE_MOUNT
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.schema.data_paths import folder_of_glob
from kubetron.recipe.schema.runtime import normal_path


def texts_in(value: object) -> Iterator[str]:
    """Every string among the values of some JSON."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def names_claim(value: object, claim: str) -> bool:
    """Whether a spec or a status has that claim's name in any field."""
    return any(text == claim or text.startswith(f"pvc/{claim}:") for text in texts_in(value))


def reads_folder(spec: Json, own_claim: str, folder: RunFolder) -> bool:
    """Whether a run's weights, tokenizer or data are in that folder, or around it."""
    origin = path_on_own_claim(map_at(spec, "initFrom").get("checkpoint") or "/")
    if origin and origin.is_relative_to(folder.path) and not map_at(spec, "storage").get("claimName"):
        return True  # the operator finds the claim of another recipe's folder
    mounts = [STORAGE_MOUNT] if own_claim == folder.claim_name else []
    mounts += [
        each["mountPath"] for each in items_at(spec, "volumes") if each["claimName"] == folder.claim_name
    ]
    places = [normal_path(mount, folder.path) for mount in mounts]
    for text in texts_in([map_at(spec, "initFrom"), map_at(spec, "data")]):
        prefix, _, path = text.partition(":")
        if prefix == f"pvc/{folder.claim_name}":
            if overlap(normal_path("/", path), normal_path("/", folder.path)):
                return True
        elif "/" in text or text == folder.path:
            read = folder_of_glob(normal_path(STORAGE_MOUNT, text))
            if any(overlap(read, place) for place in places):
                return True
    return False


def overlap(one: PurePosixPath, other: PurePosixPath) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)
