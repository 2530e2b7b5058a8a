"""What the API server asks of all that surrounds an object's spec."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from kubetron.recipe.base import Json
from kubetron.recipe.problems import closest, suggest
from kubetron.recipe.schema.runtime import LABEL_KEY, NAMESPACE
from kubetron.recipe.schema.spec import API_VERSION

LABEL_VALUE = r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?"
NAME_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
WRITTEN_METADATA = ("name", "generateName", "namespace", "labels", "annotations")
SAVED_METADATA = (
    *("uid", "resourceVersion", "generation", "selfLink", "managedFields", "ownerReferences", "finalizers"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)


def name_in(metadata: Json) -> Any:
    """`kubectl create` would put five random letters after a generateName."""
    prefix = metadata.get("generateName")
    return metadata.get("name") or (f"{prefix[:58]}xxxxx" if prefix and isinstance(prefix, str) else None)


def envelope_problems(document: Json) -> Iterator[str]:
    """Each has its field and a fix."""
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
    name, namespace = name_in(metadata), metadata.get("namespace")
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
