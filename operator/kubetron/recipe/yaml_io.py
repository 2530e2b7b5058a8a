"""Reads and writes YAML as kubectl does, so that a file means the same to both.

PyYAML alone reads `1e-4` as text, and writes the text `25921e05` bare, which kubectl reads as a number.
"""

import json
import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"[yYnN]|yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0[bB][01_]+|0[oO]?[0-7_]+|0[xX][0-9a-fA-F_]+|0|[1-9][0-9_]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_RESOLVERS = [(_TAG + name, re.compile(f"(?:{pattern})$")) for name, pattern in _SCALARS.items()]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {None: _RESOLVERS}  # noqa: RUF012
    bool_values = yaml.SafeLoader.bool_values | {"y": True, "n": False}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _TAG + "merge":
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
            key.tag = _TAG + "str"  # JSON has no other keys
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")
        return int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() and abs(number) < 2**63 else number


_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)
_Loader.add_constructor(_TAG + "float", _Loader.construct_number)


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = yaml.SafeDumper.yaml_implicit_resolvers | {None: _RESOLVERS}

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + "str", text, style="|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def load_all(source: str | bytes) -> list[Any]:
    """Every document that is not empty. Bytes may be UTF-8 or UTF-16. Raises yaml.YAMLError."""
    with suppress(ValueError):  # JSON may be indented with tabs, and YAML may not
        source = json.dumps(json.loads(source, object_pairs_hook=_unique), ensure_ascii=False)
    documents = [document for document in yaml.load_all(source, _Loader) if document is not None]
    try:
        json.dumps(documents)
    except (TypeError, ValueError):
        raise yaml.MarkedYAMLError(
            problem="a value refers to itself, or has a type that JSON lacks"
        ) from None
    return documents


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError  # the YAML reader says where
    return mapping


def dump_all(documents: Iterable[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
