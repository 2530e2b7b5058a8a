"""Turns each way to name another run's files into the plain `initFrom` and the mount that a trainer takes.

Those are the ways in which a status prints them: a run's folder, one checkpoint's or an export's, each as a
pod sees it or as `pvc/CLAIM:PATH`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from kubetron.huggingface.hub import is_path
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import History
from kubetron.recipe.merge import merge
from kubetron.recipe.pod_contract import CHECKPOINTS_FOLDER, EXPORT_FOLDER, STORAGE_MOUNT
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.problems import Problem, RecipeError
from kubetron.recipe.resolve import Basis
from kubetron.recipe.schema.runtime import normal_path
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url

CLAIMS_MOUNT = "/claims"  # another run's claim is mounted below it, by its name
FIELD = "initFrom.checkpoint"

_ON_A_CLAIM = re.compile(r"pvc/([^/:]*):(.*)", re.DOTALL)
_CLAIM_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_ONE_CHECKPOINT = re.compile(rf"(.+/|){CHECKPOINTS_FOLDER}/step-([0-9]+)-gen-[0-9]+/*")
_AN_EXPORT = re.compile(rf"(.*/)?{EXPORT_FOLDER}/*")


@dataclass(frozen=True)
class KnownClaims:
    """What a cluster, or a file of recipes, says of the claims that a run's first weights may be on."""

    by_folder: Mapping[str, str] = field(default_factory=dict)
    """The claim of each other recipe's folder."""
    is_own_new: bool = False
    """Whether the run's own claim has yet to be made, so that nothing can be on it."""
    has_saved: bool = False
    """Whether the run has a checkpoint of its own, after which it can do without the other run's claim."""
    is_source_gone: bool = False


NO_KNOWN_CLAIMS = KnownClaims()


def location(claim: str, path: object) -> str:
    return f"pvc/{claim}:{path}"


def is_on_a_named_claim(name: str) -> bool:
    return _ON_A_CLAIM.fullmatch(name) is not None


def path_on_own_claim(name: str) -> PurePosixPath | None:
    """Where a path of `initFrom` is on the run's own volume, if it is there."""
    path = normal_path(STORAGE_MOUNT, name)
    is_there = path.is_relative_to(STORAGE_MOUNT) and not (is_url(name) or is_on_a_named_claim(name))
    return path.relative_to(STORAGE_MOUNT) if is_there else None


def source_claim(recipe: Recipe) -> str | None:
    """The claim that a resolved recipe mounts for the sake of its first weights."""
    claim = _claim_in(_source_of(recipe))
    return claim if any(volume.mount_path == f"{CLAIMS_MOUNT}/{claim}" for volume in recipe.volumes) else None


def with_plain_source(
    namespace: str, spec: Json, basis: Basis, history: History, claims: KnownClaims, *, is_a_run: bool
) -> Json:
    """The spec with an `initFrom` that every release of the trainer reads. Raises RecipeError.

    With `is_a_run`, `checkpoint` is known to be a run's folder, whatever its name.
    """
    origin, earlier = dict(map_at(spec, "initFrom")), history.launched or history.stored
    given = [key for key in ("checkpoint", "huggingface") if origin.get(key)]
    if len(given) != 1 or not isinstance(written := origin.pop(key := given[0]), str):
        return spec  # nothing to do, or for the schema and the rules to refuse
    name = written
    if earlier and getattr(earlier.init_from, key) == name and not _ONE_CHECKPOINT.fullmatch(name):
        return spec  # as the run has had it
    own_claim = merge(map_at(basis.profile, "defaults", "storage"), map_at(spec, "storage"), "storage").get(
        "claimName"
    )
    if found := _ON_A_CLAIM.fullmatch(name):
        claim, path = found[1], normal_path(found[2]).relative_to("/")
        if not _CLAIM_NAME.fullmatch(claim):
            fix = "write it as a status does, such as pvc/first-checkpoints:team/first"
            raise RecipeError([Problem(f"initFrom.{key}", f"{claim!r} is not the name of a claim", fix)])
        mount = STORAGE_MOUNT if claim == own_claim else f"{CLAIMS_MOUNT}/{claim}"
        name = _as_before(path, earlier, claim) or f"{mount}/{path}"
    elif key == "checkpoint" and (own_path := path_on_own_claim(name)):
        elsewhere = None if own_claim else _on_another_claim(own_path, spec, claims)
        name = _as_before(own_path, earlier) or elsewhere or name
    origin |= _by_kind(name, origin, namespace) if key == "checkpoint" and not is_a_run else {key: name}
    spec = spec | {"initFrom": origin}
    mounted = _claim_in(name) if name != written else None
    if mounted is None or not _needs_mount(mounted, spec, earlier, claims):
        return spec
    volume = {"claimName": mounted, "mountPath": f"{CLAIMS_MOUNT}/{mounted}", "readOnly": True}
    return merge({"volumes": [volume]}, spec)


def _source_of(recipe: Recipe) -> str:
    return recipe.init_from.checkpoint or recipe.init_from.huggingface or ""


def _claim_in(path: str) -> str | None:
    return path.split("/")[2] if path.startswith(f"{CLAIMS_MOUNT}/") else None


def _as_before(path: PurePosixPath, earlier: Recipe | None, claim: str | None = None) -> str | None:
    """`path` below the mount at which the run has read it so far, whatever has moved or gone since.

    `claim` is the one that the user has named.
    """
    source = _source_of(earlier) if earlier else ""
    mounted = _claim_in(source)
    if not source or (claim and mounted and claim != mounted) or not (claim or mounted):
        return None
    same = f"{CLAIMS_MOUNT}/{mounted}/{path}" if mounted else f"{STORAGE_MOUNT}/{path}"
    return same if PurePosixPath(same).is_relative_to(source) else None


def _on_another_claim(path: PurePosixPath, spec: Json, claims: KnownClaims) -> str | None:
    """Where a path is that names no claim, if it is in another recipe's folder."""
    for folder in map(str, (path, *path.parents)):
        if claim := claims.by_folder.get(folder):
            return f"{CLAIMS_MOUNT}/{claim}/{path}"
    if claims.is_own_new and not items_at(spec, "podTemplate", "spec", "initContainers"):
        message = f"{path} would be on this run's own claim, which is new and empty"
        fix = f"use initFrom: {{recipe: NAME}}, or name the claim that holds it, as {location('CLAIM', path)}"
        raise RecipeError([Problem(FIELD, message, fix)])
    return None


def _by_kind(name: str, origin: Json, namespace: str) -> Json:
    """The fields of `initFrom` for a run's folder, a checkpoint's or an export's."""
    if not is_url(name) and (found := _ONE_CHECKPOINT.fullmatch(name)):  # the trainer reads such a URL
        step, asked = int(found[2]), origin.get("step")
        if asked and asked != step:
            message = f"it is {asked}, and {FIELD} names the checkpoint of step {step}"
            raise RecipeError([Problem("initFrom.step", message, "remove it, or give the run's folder")])
        return {"checkpoint": found[1].rstrip("/") or ".", "step": step}
    if _AN_EXPORT.fullmatch(name) and PurePosixPath(name).parent.name != namespace:  # or a recipe's name
        return {"huggingface": name if is_path(name) or is_url(name) else f"./{name}"}
    return {"checkpoint": name}


def _needs_mount(claim: str, spec: Json, earlier: Recipe | None, claims: KnownClaims) -> bool:
    """To drop the mount restarts the pods, so a run keeps it until it is in the way."""
    if not (earlier and claims.has_saved):
        return True
    tokenizer = earlier.data.tokenizer.path or ""
    if _claim_in(tokenizer) == claim and tokenizer != earlier.init_from.huggingface:
        return True
    nodes = map_at(spec, "resources").get("nodes", earlier.resources.nodes)
    return source_claim(earlier) == claim and not claims.is_source_gone and nodes == earlier.resources.nodes
