"""Reads and writes YAML as kubectl does, so that a file means the same to both.

PyYAML alone reads `1e-4` as text, and writes the text `25921e05` bare, which kubectl reads as a number. Its
builder also recurses without a limit, cannot tell how far aliases expand, and differs from kubectl on keys,
tags and anchors. So only its parser is used, which is libyaml, of which kubectl's is a port. The data is
built here from the parser's events, within limits.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from typing import Any

import yaml

from kubetron.recipe.base import Json
from kubetron.recipe.limits import MAX_FILE_BYTES, MAX_FILE_DEPTH, MAX_FILE_OBJECTS, MAX_OBJECT_NODES

_TRUE = ("y", "yes", "true", "on")
_FALSE = ("n", "no", "false", "off")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_PREFIXED = re.compile(r"[-+]?0([bB][01]+|[oO][0-7]+|[xX][0-9a-fA-F]+)")
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_TAGGED_TYPES = {"null": type(None), "bool": bool, "int": int, "float": int | float}

_TOO_DEEP = f"it is nested more than {MAX_FILE_DEPTH} levels deep"
_OUR_KINDS = ("TrainingRecipe", "TrainingProfile")  # the schema, which has them, imports this module
_JSON_KINDS = tuple(map(json.dumps, _OUR_KINDS))
_JSON_TOKEN = re.compile(r""""(?:[^"\\]++|\\.)*+"?|[{}\[]|[^\s"{}\[\],:]++""")

_SPACE = re.compile(r"[ \t\r\n]*")
_LATER_BOM = re.compile(r"^(---.*\n)\ufeff", re.MULTILINE)  # of files that were joined
_ODD_BREAK = re.compile("[\x85\u2028\u2029]")  # only an escape keeps these as they are
_FIXES = {
    "tab character": "indent with spaces",
    "cannot start any token": "indent with spaces, and quote a value that begins with @, ` or %",
    "mapping values are not allowed": "check the indentation and the line above, and quote any ': '",
}

type Scalar = str | bool | int | float | None
_WORDS: dict[str, Scalar] = {
    spelling: value
    for words, value in ((_TRUE, True), (_FALSE, False), (("", "~", "null"), None))
    for word in words
    for spelling in (word, word.capitalize(), word.upper())
}


def load_all(source: str | bytes) -> list[Any]:
    """Every document that is not empty. Bytes may be UTF-8 or UTF-16. Raises yaml.YAMLError."""
    if len(source) > MAX_FILE_BYTES:
        raise _too_large(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    try:
        data = source.encode() if isinstance(source, str) else source
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise yaml.YAMLError(f"it is not UTF-8: {error}") from None
    if text.lstrip().startswith("{"):
        _count_json(text)
        # kubectl tries JSON first too. If that fails, the YAML reader takes it or says where it is wrong.
        with suppress(ValueError, RecursionError):
            return list(_json_documents(text))
    builder = _Builder(yaml.parse(_LATER_BOM.sub(r"\1", text) if "\ufeff" in text else text, _PARSER))
    return [document for document in builder.documents() if document is not None]


def dump_all(documents: Iterable[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def explain(error: yaml.YAMLError) -> str:
    """What `load_all` found wrong, and a fix."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return f"{str(error).splitlines()[0]}; save it as YAML in UTF-8"
    usual = next((fix for words, fix in _FIXES.items() if words in str(error.problem)), "mend the YAML")
    return f"{error.problem}; {error.note or usual}"


def _read_plain(text: str) -> Scalar:
    """What kubectl makes of a value that has no quotes. Dates and `1:30` stay text.

    Raises ValueError for `.inf` and `.nan`, which JSON lacks.
    """
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if _NOT_FINITE.fullmatch(text):
        raise ValueError(f"{text} is not a finite number")
    digits = text.replace("_", "")
    for pattern, base in ((_OCTAL, 8), (_PREFIXED, 0), (_INTEGER, 10)):
        if pattern.fullmatch(digits) and -(2**63) <= (whole := int(digits, base)) < 2**64:
            return whole if whole < 2**63 else float(whole)
    with suppress(ValueError):  # after a leading dot, an underscore must stand between digits
        if _FLOAT.fullmatch(digits) and isfinite(number := float(text if text[0] == "." else digits)):
            return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


def _needs_quotes(text: str) -> bool:
    return bool(_NOT_FINITE.fullmatch(text)) or _read_plain(text) != text


@dataclass
class _NodeCount:
    """Counts keys and values as they are read, so that a file which is no recipe is refused at its start.

    Those of a recipe or profile are given back at its end, so a long list of them is read whole.
    """

    nodes: int = 0
    objects: int = 0
    total: int = 0
    """With nothing given back."""

    def add(self, nodes: int) -> None:
        self.nodes, self.total = self.nodes + nodes, self.total + nodes
        if self.nodes > MAX_OBJECT_NODES:
            raise _too_large(
                f"it holds more than {MAX_OBJECT_NODES:,} keys and values in one recipe, or outside any,"
                " with its aliases written out"
            )

    def end_object(self, nodes_before: int) -> None:
        self.nodes, self.objects = nodes_before, self.objects + 1
        if self.objects > MAX_FILE_OBJECTS:
            raise _too_large(
                f"it holds more than {MAX_FILE_OBJECTS:,} recipes and profiles", "split the file"
            )


@dataclass(frozen=True)
class _Anchored:
    """The value that an anchor names, with the size, nodes and depth that each alias of it adds."""

    value: Any
    size: int
    nodes: int
    depth: int


class _Builder:
    """Builds plain data from a parser's events. It raises yaml.YAMLError, whose `note` may be a fix."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Anchored | None] = {}  # None while the value is being read
        self._size = 0  # about the length of the file, had its aliases been written out
        self._deepest = 0
        self._nodes = _NodeCount()

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                yield self._value(next(self._events), 0)

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            anchored = self._anchored(event)
            self._count(event, anchored.size, anchored.nodes, depth + anchored.depth)
            return anchored.value
        size_before, deepest_before, self._deepest = self._size, self._deepest, depth
        nodes_before, total_before = self._nodes.nodes, self._nodes.total
        self._count(event, 1 + len(getattr(event, "value", "")), 1, depth)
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
            size, nodes = self._size - size_before, self._nodes.total - total_before
            self._anchors[event.anchor] = _Anchored(value, size, nodes, self._deepest - depth)
        if isinstance(value, dict) and value.get("kind") in _OUR_KINDS:
            self._nodes.end_object(nodes_before)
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

    def _count(self, event: Any, size: int, nodes: int, depth: int) -> None:
        self._nodes.add(nodes)
        self._size, self._deepest = self._size + size, max(self._deepest, depth)
        if depth > MAX_FILE_DEPTH:
            raise _refusal(event, _TOO_DEEP, "flatten it")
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
        value = _read_plain(event.value)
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


def _too_large(problem: str, fix: str = "give a file of recipes") -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, note=fix)


def _count_json(text: str) -> None:
    """Holds JSON to the same limits before it is decoded, since the decoder cannot be stopped."""
    count = _NodeCount()
    open_maps: list[int] = []  # each is known by the count before it
    ours: set[int] = set()
    for found in _JSON_TOKEN.finditer(text):
        token = found[0]
        if token == "}" and open_maps:
            if (start := open_maps.pop()) in ours:
                ours.remove(start)
                count.end_object(start)
            continue
        if token == "{":
            open_maps.append(count.nodes)
        elif token in _JSON_KINDS:
            ours.update(open_maps[-1:])
        count.add(1)
        if len(open_maps) > MAX_FILE_DEPTH + 1:
            raise _too_large(_TOO_DEEP, "flatten it")


def _json_documents(text: str) -> Iterator[Any]:
    """Unlike YAML, JSON has surrogate pairs, and needs nothing between two documents."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_unique, parse_int=_number, parse_float=_number, parse_constant=_number
    )
    end = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        document, end = decoder.raw_decode(text, start)
        if _depth(document) > MAX_FILE_DEPTH:
            raise ValueError
        json.dumps(document, ensure_ascii=False).encode()  # refuses half of a pair
        yield document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError
    return mapping


def _number(text: str) -> Any:
    if isinstance(number := _read_plain(text), str):
        raise ValueError
    return number


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=-1)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style: str | None
        if _ODD_BREAK.search(text):
            style = '"'
        elif "\n" in text:
            style = "|"
        else:
            style = "'" if _needs_quotes(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _Dumper.represent_text)
