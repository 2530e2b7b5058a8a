"""Rules for the run's claim and the paths on it.

The run needs a folder of its own that every pod can write. A claim that a profile names is often one file
system for all namespaces, with a folder for each, and a recipe must then keep to its own.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from kubetron.huggingface.hub import is_path
from kubetron.recipe.merge import NEW_CLAIM_FIELDS, merge
from kubetron.recipe.pod_contract import CACHE_FOLDER, STORAGE_MOUNT
from kubetron.recipe.problems import Problem
from kubetron.recipe.resolve import Basis
from kubetron.recipe.schema.data_paths import folder_of_glob
from kubetron.recipe.schema.runtime import NAMESPACE, normal_path
from kubetron.recipe.schema.spec import Profile, Recipe
from kubetron.recipe.schema.urls import has_credentials, is_url, split_url, why_unusable
from kubetron.rules.base import Problems, rule

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 1024  # which leaves room for the files below it
MOVE_TO_A_SHARED_CLAIM = (
    "make a ReadWriteMany claim, and set storage.claimName to it in place of size, storageClassName and"
    " accessMode; the run's folder is then copied there"
)


type NamedPaths = Iterator[tuple[str, PurePosixPath]]


@rule
def claim_is_named_or_made(recipe: Recipe) -> Problems:
    if recipe.storage.claim_name:
        for field in sorted(NEW_CLAIM_FIELDS & recipe.storage.to_json().keys()):
            yield Problem(
                f"storage.{field}",
                "it is for a new claim, and claimName names an existing one",
                "remove one of them",
            )


@rule
def folder_stays_on_the_volume(recipe: Recipe) -> Problems:
    path = recipe.storage.path or ""
    if {"", ".", ".."} & set(path.removesuffix("/").split("/")) or not path.isprintable():
        yield Problem(
            "storage.path",
            f"{path!r} is not a folder below the volume's root",
            "use a path such as team/first",
        )
    elif len(path.encode()) > MAX_PATH_BYTES or max(map(len, path.encode().split(b"/"))) > MAX_NAME_BYTES:
        fix = f"use at most {MAX_PATH_BYTES:,} bytes, and {MAX_NAME_BYTES} between two slashes"
        yield Problem("storage.path", "it is too long for a file system", fix)


@rule
def every_node_can_mount_the_claim(recipe: Recipe) -> Problems:
    nodes = recipe.resources.nodes
    if recipe.storage.access_mode == "ReadWriteOnce" and nodes > 1:
        yield Problem(
            "storage.accessMode",
            f"a ReadWriteOnce claim cannot be mounted by {nodes} nodes",
            f"use ReadWriteMany, or if the claim is made already, {MOVE_TO_A_SHARED_CLAIM}",
        )


def paths_stay_in_the_namespace(
    recipe: Recipe, namespace: str, basis: Basis, launched: Recipe | None
) -> Problems:
    """Refuses paths in other namespaces' folders. A run that stays in its folder keeps the paths that it had.

    Unlike a `@rule`, this needs the recipe's namespace, and to know who named the claim.
    """
    path = recipe.storage.path or ""
    if launched and (launched.storage.claim_name, launched.storage.path) != (recipe.storage.claim_name, path):
        launched = None
    top, _, below = path.partition("/")
    if not launched and below.partition("/")[0] == CACHE_FOLDER:  # on any claim: two may be one file system
        message = f"{top}/{CACHE_FOLDER} holds a namespace's downloads"
        yield Problem("storage.path", message, "choose another folder")
    platform, claim = Profile.model_validate(merge({}, basis.profile)).defaults, recipe.storage.claim_name
    if not claim or claim != platform.storage.claim_name:
        return
    whose = f"the profile's claim {claim} has a folder for each namespace, and this recipe is in {namespace}"
    if not launched and not re.match(f"{namespace}/[^/]", path):
        yield Problem("storage.path", whose, f"use {namespace}/{path.rstrip('/').rpartition('/')[2]}")
    added = [item for item in recipe.volumes if item.claim_name == claim and item not in platform.volumes]
    mounts = [normal_path(STORAGE_MOUNT), *(normal_path(item.mount_path) for item in added)]
    kept = {read for _, read in _read_paths(launched)} if launched else set()
    for field, read in _read_paths(recipe):
        if read not in kept and (mount := next((m for m in mounts if _is_foreign(read, m, namespace)), None)):
            fix = f"copy it below {mount / namespace}, or below {mount / '_shared'}, which all may read"
            yield Problem(field, f"{read} is not its own: {whose}", fix)


def read_from_own_volume(recipe: Recipe) -> list[str]:
    """The paths and globs that the recipe reads from the run's own volume, relative to that."""
    others = [normal_path(volume.mount_path) for volume in recipe.volumes]
    paths = (path for _, path in _read_paths(recipe) if not any(map(path.is_relative_to, others)))
    below = (path for path in paths if normal_path(STORAGE_MOUNT) in path.parents)
    return list(dict.fromkeys(str(path.relative_to(STORAGE_MOUNT)) for path in below))


def _is_foreign(path: PurePosixPath, mount: PurePosixPath, namespace: str) -> bool:
    path = folder_of_glob(path)
    if mount.is_relative_to(path):  # a folder is read with all below it
        return True
    if not path.is_relative_to(mount):
        return False
    top = path.relative_to(mount).parts[0]
    return top != namespace and re.fullmatch(NAMESPACE, top) is not None


def _read_paths(recipe: Recipe) -> NamedPaths:
    origin = recipe.init_from
    if origin.checkpoint and not is_url(origin.checkpoint):
        yield "initFrom.checkpoint", normal_path(STORAGE_MOUNT, origin.checkpoint)
    for field, name in (
        ("initFrom.huggingface", origin.huggingface),
        ("data.tokenizer.path", recipe.data.tokenizer.path),
    ):
        if (
            name and not is_url(name) and (is_path(name) or name.count("/") > 1)
        ):  # a hub id has one slash at most
            yield field, normal_path(STORAGE_MOUNT, name)
    for name, value in recipe.data.to_json().items():
        if name != "tokenizer":
            yield from _paths_in(value, f"data.{name}")


def _paths_in(value: Any, field: str) -> NamedPaths:
    """A relative path of data reaches a volume only by way of the root."""
    if isinstance(value, str) and (value.startswith("/") or ".." in value.split("/")):
        yield field, normal_path(value)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _paths_in(item, f"{field}[{index}]")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _paths_in(item, f"{field}.{name}")


def urls_in(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Each field that holds a URL in place of a path, with that URL."""
    data, origin = recipe.data, recipe.init_from
    paths: dict[str, str | None] = {
        "data.blendFile": data.blend_file,
        "data.chatTemplate": data.chat_template,
        "data.tokenizer.path": None if data.tokenizer.path == origin.huggingface else data.tokenizer.path,
        "initFrom.huggingface": origin.huggingface,
        "initFrom.checkpoint": origin.checkpoint,
        "checkpoint.copyTo": recipe.checkpoint.copy_to,
    }
    for name, sources in (("sources", data.sources), *data.lists.items()):
        for index, source in enumerate(sources):
            field = f"data.{name}[{index}]"
            paths[f"{field}.path"] = source.path
            paths[f"{field}.knnMap"] = source.knn_map
            paths[f"{field}.retrievalSet"] = source.retrieval_set
    return ((field, path) for field, path in paths.items() if path and is_url(path))


@rule
def urls_are_usable(recipe: Recipe) -> Problems:
    urls, endpoint = dict(urls_in(recipe)), recipe.object_store and recipe.object_store.endpoint
    for field, url in urls.items():
        if why := why_unusable(url, takes_datasets=field.startswith("data.")):
            takes_an_id = field in ("initFrom.huggingface", "data.tokenizer.path")
            hint = ", or give a hub id alone, as in meta-llama/Llama-3.1-8B" if takes_an_id else ""
            yield Problem(field, why[0], why[1] + hint)
    schemes = {split_url(url)[0] for url in urls.values()}
    if endpoint and has_credentials(endpoint):
        fix = "give only the server's address, and the keys by objectStore.secretName"
        yield Problem("objectStore.endpoint", "it has a user, a password or a signature", fix)
    elif endpoint and schemes & {"gs", "az"} and "s3" not in schemes:
        fix = "for another server of gs:// or az://, set GOOGLE_BASE_URL or AZURE_STORAGE_ENDPOINT in env"
        yield Problem("objectStore.endpoint", "only s3:// URLs go there", fix, is_warning=True)


@rule
def copy_goes_to_a_store(recipe: Recipe) -> Problems:
    url, source = recipe.checkpoint.copy_to, recipe.init_from.checkpoint or ""
    if url is None:
        if recipe.checkpoint.keep_copies is not None:
            message = "with no checkpoint.copyTo, there are no copies to keep"
            yield Problem("checkpoint.keepCopies", message, "set that, or remove this", is_warning=True)
    elif not is_url(url):
        fix = "write s3://BUCKET/KEY, gs://BUCKET/KEY or az://CONTAINER/KEY"
        yield Problem("checkpoint.copyTo", "it is not the URL of a folder in an object store", fix)
    elif f"{source}/".startswith(f"{url.rstrip('/')}/checkpoints/") or source.rstrip("/") == url.rstrip("/"):
        fix = "give this run a URL of its own, or to go on with that run, remove initFrom"
        yield Problem("checkpoint.copyTo", "it is the copy that initFrom.checkpoint names", fix)
