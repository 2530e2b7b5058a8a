"""Reads and writes YAML as kubectl does, so that a file means the same to both.

PyYAML alone reads `1e-4` as text, and writes the text `25921e05` bare, which kubectl reads as a number.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from kubetron.recipe.limits import MAX_FILE_DEPTH
from kubetron.recipe.yaml_documents import documents_in
from kubetron.recipe.yaml_scalars import needs_quotes, read_plain

_SPACE = re.compile(r"[ \t\r\n]*")
_LATER_BOM = re.compile(r"^(---.*\n)\ufeff", re.MULTILINE)  # of files that were joined
_ODD_BREAK = re.compile("[\x85\u2028\u2029]")  # only an escape keeps these as they are
_FIXES = {
    "tab character": "indent with spaces",
    "cannot start any token": "indent with spaces, and quote a value that begins with @, ` or %",
    "mapping values are not allowed": "check the indentation and the line above, and quote any ': '",
}


def load_all(source: str | bytes) -> list[Any]:
    """Every document that is not empty. Bytes may be UTF-8 or UTF-16. Raises yaml.YAMLError."""
    try:
        data = source.encode() if isinstance(source, str) else source
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise yaml.YAMLError(f"it is not UTF-8: {error}") from None
    if text.lstrip().startswith("{"):
        # kubectl tries JSON first too. If that fails, the YAML reader takes it or says where it is wrong.
        with suppress(ValueError, RecursionError):
            return list(_json_documents(text))
    return [document for document in documents_in(_LATER_BOM.sub(r"\1", text)) if document is not None]


def explain(error: yaml.YAMLError) -> str:
    """What `load_all` found wrong, and a fix."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return f"{str(error).splitlines()[0]}; save it as YAML in UTF-8"
    usual = next((fix for words, fix in _FIXES.items() if words in str(error.problem)), "mend the YAML")
    return f"{error.problem}; {error.note or usual}"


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
    if isinstance(number := read_plain(text), str):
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
        style = '"' if _ODD_BREAK.search(text) else "|" if "\n" in text else "'" * needs_quotes(text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style or None)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_all(documents: Iterable[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
