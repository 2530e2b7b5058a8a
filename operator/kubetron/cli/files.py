"""Reads the files that users would give to `kubectl apply`."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kubetron.cli.errors import UsageError
from kubetron.cli.overrides import combine_overrides
from kubetron.recipe import yaml_io
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import suggest
from kubetron.recipe.section import Json
from kubetron.recipe.spec import API_VERSION, DEFAULT_PROFILE, GROUP, PROFILE_KIND, RECIPE_KIND
from kubetron.recipe.topology import LABEL_KEY

LABEL_VALUE = r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?"
DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")


@dataclass(frozen=True)
class RecipeDocument:
    source: str
    owner: Owner
    spec: Json
    labels: dict[str, str]


@dataclass(frozen=True)
class Documents:
    recipes: list[RecipeDocument]
    profiles: dict[str, Json]

    def profile_of(self, recipe: RecipeDocument) -> Json:
        name = str(recipe.spec.get("profile") or DEFAULT_PROFILE)
        if name not in self.profiles and name != DEFAULT_PROFILE:
            fix = f"add it to the file: kubectl get trainingprofile {name} -o yaml"
            raise UsageError(f"{recipe.source}: spec.profile: TrainingProfile {name!r} is not given; {fix}")
        return self.profiles.get(name, {})


def read(paths: list[str], overrides: list[str]) -> Documents:
    """Objects of other kinds, such as a claim beside the recipe, are passed over."""
    found = Documents([], {})
    changes = combine_overrides(overrides)
    for path in paths:
        source = source_name(path)
        count = len(found.recipes) + len(found.profiles)
        for document in _objects(source, _load(source, path)):
            _add(found, source, document, changes)
        if len(found.recipes) + len(found.profiles) == count:
            raise UsageError(f"{source}: there is no {RECIPE_KIND} in it; see examples/ for the form")
    return found


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_bytes(path: str, fix: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"{source_name(path)}: {error.strerror}; {fix}") from None


def _load(source: str, path: str) -> list[Any]:
    try:
        return yaml_io.load_all(read_bytes(path, "give a recipe file, or - for standard input"))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{source}{line}: {error.problem}; mend the YAML") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{source}: {' '.join(str(error).split())}; save it as YAML in UTF-8") from None


def _objects(source: str, documents: list[Any]) -> list[Json]:
    objects: list[Json] = []
    for document in documents:
        if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
            raise UsageError(f"{source}: a document has no kind; begin it with `kind: {RECIPE_KIND}`")
        is_list = document["kind"].endswith("List") and isinstance(document.get("items"), list)
        objects += _objects(source, document["items"]) if is_list else [document]
    return objects


def _add(found: Documents, source: str, document: Json, changes: Json) -> None:
    kind = document["kind"]
    if kind not in (RECIPE_KIND, PROFILE_KIND):
        if str(document.get("apiVersion")).startswith(GROUP):
            raise UsageError(
                f"{source}: kind: there is no {kind}; {suggest(kind, [RECIPE_KIND, PROFILE_KIND])}"
            )
        return
    _check_envelope(source, document)
    metadata, spec = document["metadata"], document.get("spec") or {}
    if kind == PROFILE_KIND:
        found.profiles[metadata["name"]] = spec
        return
    spec = merge(spec, changes)
    owner = Owner(name=metadata["name"], namespace=metadata.get("namespace") or "default", uid="")
    found.recipes.append(RecipeDocument(source, owner, spec, _labels(source, metadata)))


def _labels(source: str, metadata: Json) -> dict[str, str]:
    labels = metadata.get("labels") or {}
    if not isinstance(labels, dict):
        raise UsageError(f"{source}: metadata.labels: it is not a map; write it as {{key: value}}")
    for key, value in labels.items():
        if not (isinstance(key, str) and re.fullmatch(LABEL_KEY, key)):
            raise UsageError(
                f"{source}: metadata.labels: {key!r} is not a legal key; write it as prefix/name"
            )
        if not (isinstance(value, str) and re.fullmatch(LABEL_VALUE, value)):
            fix = "use up to 63 letters, digits, hyphens, dots and underscores, in quotes"
            raise UsageError(f"{source}: metadata.labels.{key}: {value!r} is not a legal value; {fix}")
    return labels


def _check_envelope(source: str, document: Json) -> None:
    if document.get("apiVersion") != API_VERSION:
        raise UsageError(
            f"{source}: apiVersion: {document.get('apiVersion')!r} is not known; use {API_VERSION}"
        )
    for field in document.keys() - TOP_LEVEL_FIELDS:
        raise UsageError(
            f"{source}: {field}: there is no such field here; indent it under spec, or remove it"
        )
    if not isinstance(document.get("spec") or {}, dict):
        raise UsageError(f"{source}: spec: it is not a map of fields; see examples/ for the form")
    metadata = document.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if not (
        isinstance(name, str) and len(name) <= 253 and re.fullmatch(rf"{DNS_LABEL}(\.{DNS_LABEL})*", name)
    ):
        fix = "use up to 253 lower-case letters, digits, hyphens and dots"
        raise UsageError(f"{source}: metadata.name: {name!r} is not a legal name; {fix}")
    namespace = document["metadata"].get("namespace") or "default"
    if not (isinstance(namespace, str) and re.fullmatch(DNS_LABEL, namespace)):
        fix = "use lower-case letters, digits and hyphens"
        raise UsageError(f"{source}: metadata.namespace: {namespace!r} is not a legal name; {fix}")
