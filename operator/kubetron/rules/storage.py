"""The run needs a folder of its own that every pod can write."""

from kubetron.recipe.merge import NEW_CLAIM_FIELDS
from kubetron.recipe.problems import Problem
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules.rule import Problems, rule

LONGEST_NAME = 255
LONGEST_PATH = 1024  # which leaves room for the files below it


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
    elif len(path.encode()) > LONGEST_PATH or max(map(len, path.encode().split(b"/"))) > LONGEST_NAME:
        fix = f"use at most {LONGEST_PATH:,} bytes, and {LONGEST_NAME} between two slashes"
        yield Problem("storage.path", "it is too long for a file system", fix)


@rule
def every_node_can_mount_the_claim(recipe: Recipe) -> Problems:
    nodes = recipe.resources.nodes
    if recipe.storage.access_mode == "ReadWriteOnce" and nodes > 1:
        yield Problem(
            "storage.accessMode",
            f"a ReadWriteOnce claim cannot be mounted by {nodes} nodes",
            "use ReadWriteMany, in a new recipe if this one has launched",
        )
