"""Builds plain data from a YAML parser's events, within limits.

PyYAML's own builder recurses without a limit, cannot tell how far aliases expand, and differs from kubectl
on keys, tags and anchors. Its C parser is libyaml, of which kubectl's is a port.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from kubetron.recipe.limits import MAX_FILE_BYTES, MAX_FILE_DEPTH
from kubetron.recipe.section import Json
from kubetron.recipe.yaml_scalars import Scalar, read_plain

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_TAGGED_TYPES = {"null": type(None), "bool": bool, "int": int, "float": int | float}


@dataclass(frozen=True)
class _Anchored:
    value: Any
    size: int
    depth: int


def documents_in(text: str) -> list[Any]:
    """Raises yaml.YAMLError, whose `note` may be a fix."""
    return list(_Builder(yaml.parse(text, _PARSER)).documents())


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Anchored | None] = {}  # None while the value is being read
        self._size = 0  # about the length of the file, had its aliases been written out
        self._deepest = 0

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                yield self._value(next(self._events), 0)

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            anchored = self._anchored(event)
            self._count(event, anchored.size, depth + anchored.depth)
            return anchored.value
        size_before, deepest_before, self._deepest = self._size, self._deepest, depth
        self._count(event, 1 + len(getattr(event, "value", "")), depth)
        if event.anchor:
            self._anchors[event.anchor] = None
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = _scalar(event)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._size - size_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _anchored(self, event: Any) -> _Anchored:
        if event.anchor not in self._anchors:
            fix = f"write &{event.anchor} earlier in this document, or put the value in quotes"
            raise _refusal(event, f"*{event.anchor} refers to no anchor", fix)
        if anchored := self._anchors[event.anchor]:
            return anchored
        raise _refusal(event, f"*{event.anchor} refers to itself", "write the value out")

    def _count(self, event: Any, size: int, depth: int) -> None:
        self._size, self._deepest = self._size + size, max(self._deepest, depth)
        if depth > MAX_FILE_DEPTH:
            raise _refusal(event, f"it is nested more than {MAX_FILE_DEPTH} levels deep", "flatten it")
        if self._size > MAX_FILE_BYTES:
            problem = f"with its aliases written out, it is larger than {MAX_FILE_BYTES >> 20} MiB"
            raise _refusal(event, problem, "repeat less")

    def _mapping(self, depth: int) -> Json:
        mapping: Json = {}
        written = set()
        for event in self._children():
            key = _key(event, self._value(event, depth))
            value = self._value(next(self._events), depth)
            if key == "<<" and isinstance(event, yaml.ScalarEvent) and event.implicit[0]:
                mapping |= _merged(event, value, mapping)
            elif key in written:
                raise _refusal(event, f"{key} is given twice", "keep one")
            else:
                written.add(key)
                mapping[key] = value
        return mapping


def _scalar(event: Any) -> Scalar:
    tag = (event.tag or "").removeprefix(_TAG)
    if tag == "binary":
        raise _refusal(event, "!!binary is not supported", "write the text itself")
    if tag not in _TAGGED_TYPES and (tag or event.style):
        return str(event.value)
    try:
        value = read_plain(event.value)
    except ValueError as error:
        raise _refusal(event, str(error), "use one, or put it in quotes") from None
    if tag and not isinstance(value, _TAGGED_TYPES[tag]):
        raise _refusal(event, f"{event.value!r} is no !!{tag}", "remove the tag")
    return value


def _key(event: Any, value: Any) -> str:
    if value is None or isinstance(value, dict | list):
        fix = "put it in quotes; if it is a template's {{ placeholder }}, render the file first"
        raise _refusal(event, "a key is not text", fix)
    return value if isinstance(value, str) else json.dumps(value)


def _merged(event: Any, value: Any, earlier: Json) -> Json:
    merged: Json = {}
    for source in reversed(value) if isinstance(value, list) else [value]:
        if not isinstance(source, dict):
            raise _refusal(event, "<< can only merge maps", "give it the alias of one, as in <<: *common")
        merged |= source
    # YAML says that the earlier value stands, and kubectl takes the later one without a word.
    for key, item in merged.items():
        if earlier.get(key, item) != item:
            raise _refusal(event, f"{key} is given twice, and kubectl would take that of <<", "put << first")
    return merged


def _refusal(event: Any, problem: str, fix: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark, note=fix)
