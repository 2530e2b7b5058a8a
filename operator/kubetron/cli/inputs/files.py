"""Reads the files that users would give to `kubectl apply`.

What surrounds an object's spec is checked as the API server would check it.
"""

import re
import reprlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kubetron.cli.inputs.overrides import combine_overrides
from kubetron.cli.options import UsageError
from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.limits import MAX_FILE_BYTES
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import closest, one_line, suggest
from kubetron.recipe.schema.runtime import LABEL_KEY, NAMESPACE
from kubetron.recipe.schema.spec import API_VERSION, DEFAULT_PROFILE, GROUP, PROFILE_KIND, RECIPE_KIND

LABEL_VALUE = r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?"
NAME_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
WRITTEN_METADATA = ("name", "generateName", "namespace", "labels", "annotations")
SAVED_METADATA = (
    *("uid", "resourceVersion", "generation", "selfLink", "managedFields", "ownerReferences", "finalizers"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)


@dataclass(frozen=True)
class RecipeDocument:
    """A TrainingRecipe as its file has it, with the changes of `--set`."""

    source: str
    owner: Owner
    spec: Json
    labels: dict[str, str]
    annotations: dict[str, str]


@dataclass(frozen=True)
class Documents:
    """The recipes in the given files, and the specs of their profiles by name."""

    recipes: list[RecipeDocument]
    profiles: dict[str, Json]

    def profile_of(self, recipe: RecipeDocument) -> Json:
        name = str(recipe.spec.get("profile") or DEFAULT_PROFILE)
        if name not in self.profiles and name != DEFAULT_PROFILE:
            fix = f"add it to the file: kubectl get trainingprofile {name} -o yaml"
            raise _refusal(recipe.source, f"spec.profile: TrainingProfile {name!r} is not given; {fix}")
        return self.profiles.get(name, {})


def read(paths: list[str], overrides: list[str], namespace: str | None = None) -> Documents:
    """Reads recipes and profiles. Objects of other kinds, such as a claim, are passed over."""
    if namespace and not re.fullmatch(NAMESPACE, namespace):
        raise _refusal("--namespace", f"{namespace!r} is not a legal name; use lower-case letters, digits, -")
    found = Documents([], {})
    changes = combine_overrides(overrides)
    for path in paths:
        source = source_name(path)
        documents = _objects(source, _load(source, path))
        for document in documents:
            _add(found, source, document, changes, namespace)
        if not any(document["kind"] in (RECIPE_KIND, PROFILE_KIND) for document in documents):
            raise UsageError(f"{source}: there is no {RECIPE_KIND} in it; see examples/ for the form")
    if changes and not found.recipes:
        raise _refusal("--set", f"it changes a {RECIPE_KIND}, and none is given; edit a profile in its file")
    return found


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_bytes(path: str, fix: str, most: int = -1) -> bytes:
    try:
        if path != "-":
            with Path(path).open("rb") as file:
                return file.read(most)
        if sys.stdin is None:
            raise UsageError(f"standard input is closed; {fix}")
        return sys.stdin.buffer.read(most)
    except OSError as error:
        raise UsageError(f"{source_name(path)}: {error.strerror}; {fix}") from None


def _load(source: str, path: str) -> list[Any]:
    data = read_bytes(path, "give a recipe file, or - for standard input", MAX_FILE_BYTES + 1)
    try:
        return yaml_io.load_all(data)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise _refusal(source + (f", line {mark.line + 1}" if mark else ""), yaml_io.explain(error)) from None


def _objects(source: str, documents: list[Any]) -> list[Json]:
    objects: list[Json] = []
    for document in documents:
        if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
            raise _refusal(source, f"a document has no kind; begin it with `kind: {RECIPE_KIND}`")
        is_list = document["kind"].endswith("List") and isinstance(document.get("items"), list)
        objects += _objects(source, document["items"]) if is_list else [document]
    return objects


def _add(found: Documents, source: str, document: Json, changes: Json, namespace: str | None) -> None:
    kind = document["kind"]
    if kind not in (RECIPE_KIND, PROFILE_KIND):
        if str(document.get("apiVersion")).startswith(GROUP):
            raise _refusal(source, f"kind: there is no {kind}; {suggest(kind, [RECIPE_KIND, PROFILE_KIND])}")
        return
    if problem := next(_envelope_problems(document), None):
        raise _refusal(source, problem)
    metadata, spec = document["metadata"], document.get("spec") or {}
    if kind == PROFILE_KIND:
        if found.profiles.setdefault(name := _name_in(metadata), spec) != spec:
            raise _refusal(source, f"there are two different {PROFILE_KIND}s named {name!r}; keep one")
        return
    written = metadata.get("namespace")
    if namespace and written and namespace != written:
        raise _refusal(source, f"metadata.namespace: it is {written}, not {namespace}; leave out --namespace")
    owner = Owner(name=_name_in(metadata), namespace=written or namespace or "default", uid="")
    labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
    found.recipes.append(RecipeDocument(source, owner, merge(spec, changes), labels, annotations))


def _refusal(source: str, problem: str) -> UsageError:
    return UsageError(one_line(f"{source}: {problem}"))


def _name_in(metadata: Json) -> Any:
    """`kubectl create` would put five random letters after a generateName."""
    prefix = metadata.get("generateName")
    return metadata.get("name") or (f"{prefix[:58]}xxxxx" if prefix and isinstance(prefix, str) else None)


def _envelope_problems(document: Json) -> Iterator[str]:
    """What is wrong outside the spec, each with its field and a fix."""
    for field in (field for field in document if field not in TOP_LEVEL_FIELDS):
        guess = closest(field, TOP_LEVEL_FIELDS)
        fix = f"did you mean {guess}?" if guess else "indent it under spec, or remove it"
        yield f"{field}: there is no such field here; {fix}"
    if document.get("apiVersion") != API_VERSION:
        yield f"apiVersion: {reprlib.repr(document.get('apiVersion'))} is not known; use {API_VERSION}"
    if not isinstance(document.get("spec"), dict | None):
        yield "spec: it is not a map of fields; see examples/ for the form"
    if isinstance(metadata := document.get("metadata"), dict):
        yield from _identity_problems(metadata)
        yield from _tag_problems("labels", metadata.get("labels"))
        yield from _tag_problems("annotations", metadata.get("annotations"))
    else:
        yield "metadata.name: it is required; write metadata: {name: first}"


def _identity_problems(metadata: Json) -> Iterator[str]:
    for field in (field for field in metadata if field not in WRITTEN_METADATA + SAVED_METADATA):
        yield f"metadata.{field}: there is no such field; {suggest(field, WRITTEN_METADATA)}"
    name, namespace = _name_in(metadata), metadata.get("namespace")
    if isinstance(name, int | float):
        yield f"metadata.name: {name} is not read as text; put it in quotes"
    elif not (_matches(rf"{NAME_PART}(\.{NAME_PART})*", name) and len(name) <= 253):
        fix = "use up to 253 lower-case letters, digits, hyphens and dots"
        yield f"metadata.name: {name!r} is not a legal name; {fix}"
    if namespace not in (None, "") and not _matches(NAMESPACE, namespace):
        fix = "use up to 63 lower-case letters, digits and hyphens"
        yield f"metadata.namespace: {namespace!r} is not a legal name; {fix}"


def _tag_problems(field: str, tags: Any) -> Iterator[str]:
    if not isinstance(tags, dict | None):
        yield f"metadata.{field}: it is not a map; write it as {{key: value}}"
        return
    for key, value in (tags or {}).items():
        if not _matches(LABEL_KEY, key if field == "labels" else key.lower()):
            yield f"metadata.{field}: {key!r} is not a legal key; write it as prefix/name"
        elif field == "labels" and not _matches(LABEL_VALUE, value):
            fix = "use up to 63 letters, digits, hyphens, dots and underscores, in quotes"
            yield f"metadata.labels.{key}: {value!r} is not a legal value; {fix}"
        elif not isinstance(value, str | None):
            yield f"metadata.{field}.{key}: {reprlib.repr(value)} is not read as text; put it in quotes"


def _matches(pattern: str, value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None
