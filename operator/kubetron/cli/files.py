"""Reads the files that users would give to `kubectl apply`."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kubetron.cli.envelope import envelope_problems, name_in
from kubetron.cli.errors import UsageError
from kubetron.cli.overrides import combine_overrides
from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.limits import MAX_FILE_BYTES
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import one_line, suggest
from kubetron.recipe.schema.runtime import NAMESPACE
from kubetron.recipe.schema.spec import DEFAULT_PROFILE, GROUP, PROFILE_KIND, RECIPE_KIND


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
            raise _refusal(recipe.source, f"spec.profile: TrainingProfile {name!r} is not given; {fix}")
        return self.profiles.get(name, {})


def read(paths: list[str], overrides: list[str], namespace: str | None = None) -> Documents:
    """Objects of other kinds, such as a claim beside the recipe, are passed over."""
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
    if len(data) > MAX_FILE_BYTES:
        raise _refusal(source, f"it is larger than {MAX_FILE_BYTES >> 20} MiB; give a file of recipes")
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
    if problem := next(envelope_problems(document), None):
        raise _refusal(source, problem)
    metadata, spec = document["metadata"], document.get("spec") or {}
    if kind == PROFILE_KIND:
        if found.profiles.setdefault(name := name_in(metadata), spec) != spec:
            raise _refusal(source, f"there are two different {PROFILE_KIND}s named {name!r}; keep one")
        return
    written = metadata.get("namespace")
    if namespace and written and namespace != written:
        raise _refusal(source, f"metadata.namespace: it is {written}, not {namespace}; leave out --namespace")
    owner = Owner(name=name_in(metadata), namespace=written or namespace or "default", uid="")
    found.recipes.append(RecipeDocument(source, owner, merge(spec, changes), metadata.get("labels") or {}))


def _refusal(source: str, problem: str) -> UsageError:
    return UsageError(one_line(f"{source}: {problem}"))
