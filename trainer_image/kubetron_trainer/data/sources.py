"""The sources of each split, from a recipe's lists or from a blend file in either of Megatron's forms."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

from kubetron.recipe.schema.data import SPLITS, Data, Source, SplitName
from kubetron_trainer.data.types import bad_data

JSON_KEYS: dict[str, SplitName] = {
    "train": "train",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}
SWITCHES = {"validation": "evaluation.everySteps", "test": "evaluation.testBatches"}
FORM = "write a weight before every path, or before none"


class Entry(NamedTuple):
    field: str
    """Where the user named it."""
    source: Source
    shares: tuple[float, float] = (0, 1)
    """Where this split's part of it starts and ends."""


def entries_by_split(data: Data) -> dict[SplitName, list[Entry]]:
    if data.train:
        return {name: _listed(name, sources) for name, sources in data.lists.items()}
    if data.blend_file and data.has_json_blend:
        return _from_json(Path(data.blend_file))
    entries = _from_text(Path(data.blend_file)) if data.blend_file else _listed("sources", data.sources)
    cuts = [sum(data.split[:index]) / sum(data.split) for index in range(len(SPLITS) + 1)]
    return {
        name: [entry._replace(shares=(cuts[index], cuts[index + 1])) for entry in entries]
        for index, name in enumerate(SPLITS)
    }


def way_out(split: SplitName) -> str:
    """The end of a fix, for a split that has no data."""
    return f", or set {SWITCHES[split]}: 0" if split in SWITCHES else ""


def _listed(name: str, sources: list[Source]) -> list[Entry]:
    return [Entry(f"data.{name}[{index}].path", source) for index, source in enumerate(sources)]


def _from_text(file: Path) -> list[Entry]:
    text = _read(file)
    if text.lstrip().startswith(("{", "[")):
        raise bad_data(f"data.blendFile: {file} looks like JSON; give it a name that ends in .json")
    words = [
        (f"{file}, line {number}", word)
        for number, line in enumerate(text.split("\n"), start=1)
        for word in re.sub(r"(^|\s)#.*", "", line).split()
    ]
    if not (entries := _pair_up(words, file.parent)):
        raise bad_data(f"data.blendFile: {file} names no data; list paths in it, each perhaps after a weight")
    return entries


def _from_json(file: Path) -> dict[SplitName, list[Entry]]:
    try:
        blends = json.loads(_read(file))
    except json.JSONDecodeError as error:
        raise bad_data(f"{file}, line {error.lineno}: not JSON ({error.msg}); repair it") from None
    if not isinstance(blends, dict):
        raise bad_data(f"{file} is not a JSON object; give it the keys train, valid and test")
    found: dict[SplitName, list[Entry]] = {}
    for key, blend in blends.items():
        if key not in JSON_KEYS or JSON_KEYS[key] in found:
            raise bad_data(f"{file}: the key {key!r} is unknown or repeated; use train, valid and test")
        items = blend.split() if isinstance(blend, str) else [] if blend is None else blend
        if not isinstance(items, list) or any(type(item) not in (str, int, float) for item in items):
            raise bad_data(f"{file}: {key} is not a list of weights and paths; {FORM}")
        words = [(f"{file}, {key}[{index}]", str(item).strip()) for index, item in enumerate(items)]
        found[JSON_KEYS[key]] = _pair_up(words, file.parent)
    return {name: found.get(name, []) for name in SPLITS}


def _pair_up(words: list[tuple[str, str]], folder: Path) -> list[Entry]:
    """Each word comes with its place. A weight of 0 leaves its path out."""
    if all(_number(word) is None for _, word in words):
        return [Entry(place, Source(path=str(folder / path))) for place, path in words]
    entries = []
    for index in range(0, len(words), 2):
        place, word = words[index]
        weight = _number(word)
        if weight is None or not 0 <= weight < math.inf:
            raise bad_data(f"{place}: {word!r} is not a weight of 0 or more; {FORM}")
        if index + 1 == len(words) or _number(words[index + 1][1]) is not None:
            raise bad_data(f"{place}: no path follows the weight {word}; {FORM}")
        if weight:
            place, path = words[index + 1]
            entries.append(Entry(place, Source(path=str(folder / path), weight=weight)))
    return entries


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise bad_data(f"data.blendFile: {file} is not UTF-8 text; convert it to UTF-8") from None
    except OSError as error:
        raise bad_data(
            f"data.blendFile: cannot read {file} ({error.strerror}); check the path, and `volumes`"
        ) from error
