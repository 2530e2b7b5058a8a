"""The sources of each split.

They come from a recipe's lists, or from a blend file in either of Megatron's forms.
"""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple, Self

import webencodings

from kubetron.recipe.schema.data import SPLITS, Data, Source, SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.data_state import SplitWeights

JSON_KEYS: dict[str, SplitName] = {
    "train": "train",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}
EVALUATION_FIELDS = {"validation": "evaluation.everySteps", "test": "evaluation.testBatches"}
WEIGHT_ADVICE = "write a weight before every path, or before none"


class SourceEntry(NamedTuple):
    """A source as one split uses it."""

    field: str
    """Where the user named it."""
    source: Source
    shares: tuple[float, float] = (0, 1)
    """Where this split's part of it starts and ends."""
    held_out: bool = False
    """Whether it is listed for validation or test, and so is never trained on."""
    split: SplitWeights | None = None
    """What its shares come from, if it is divided."""
    trained_share: float | None = None
    """Where training's part ended in the steps so far, if the same split divided it."""

    def divided(self, name: SplitName, split: SplitWeights) -> Self:
        start, end = (sum(split[: SPLITS.index(name) + edge]) / sum(split) for edge in (0, 1))
        return self._replace(shares=(start, end), split=split)

    def name(self, recipe: Recipe) -> str:
        """How the recipe names it. Under one name, the files must stay the same."""
        source, use = self.source, "held out" if self.held_out else None
        words = recipe.data.format, source.path or source.sample, source.knn_map, source.retrieval_set, use
        return " ".join(filter(None, words))

    @property
    def is_whole(self) -> bool:
        """Whether the split has all of the source, and does not share it by `data.split`."""
        return self.shares == (0, 1)


type SplitEntries = dict[SplitName, list[SourceEntry]]


def entries_by_split(data: Data) -> SplitEntries:
    if data.train:
        return _mark_held_out({name: _listed(name, sources) for name, sources in data.lists.items()})
    if data.blend_file and data.has_json_blend:
        return _mark_held_out(_from_json(Path(data.blend_file)))
    entries = _from_text(Path(data.blend_file)) if data.blend_file else _listed("sources", data.sources)
    return {name: [entry.divided(name, tuple(data.split)) for entry in entries] for name in SPLITS}


def open_source(entry: SourceEntry) -> SourceReader:
    """Lists a source's files, and reads none."""
    try:
        return SourceReader(Path(entry.source.path or ""), entry.held_out)
    except OSError as error:
        raise bad_data(
            f"{entry.field}: cannot read {error.filename} ({error.strerror}); "
            "check the path, that `volumes` mounts it, and data.format"
        ) from error
    except TrainingError as error:
        raise bad_data(f"{entry.field}: {error}") from None


def too_little_text(split: SplitName, entry: SourceEntry, amount: str, need: str | int) -> TrainingError:
    """The error for a source that gives a split `amount`, where one sample needs `need`."""
    giver, share = ("its list", "") if entry.is_whole else ("data.split", " or raise that share")
    return bad_data(
        f"{giver} gives {split} {amount}, and one sample needs {need}; add text{share}{disable_hint(split)}"
    )


def disable_hint(split: SplitName) -> str:
    """The last words of an error about a split that lacks data: how to do without it, if a run can."""
    return f", or set {EVALUATION_FIELDS[split]}: 0" if split in EVALUATION_FIELDS else ""


def _mark_held_out(entries: SplitEntries) -> SplitEntries:
    return {
        name: [entry._replace(held_out=name != "train") for entry in listed]
        for name, listed in entries.items()
    }


def _listed(name: str, sources: list[Source]) -> list[SourceEntry]:
    return [SourceEntry(f"data.{name}[{index}].path", source) for index, source in enumerate(sources)]


def _from_text(file: Path) -> list[SourceEntry]:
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


def _from_json(file: Path) -> SplitEntries:
    try:
        blends = json.loads(_read(file))
    except json.JSONDecodeError as error:
        raise bad_data(f"{file}, line {error.lineno}: not JSON ({error.msg}); repair it") from None
    if not isinstance(blends, dict):
        raise bad_data(f"{file} is not a JSON object; give it the keys train, valid and test")
    found: SplitEntries = {}
    for key, blend in blends.items():
        if key not in JSON_KEYS or JSON_KEYS[key] in found:
            raise bad_data(f"{file}: the key {key!r} is unknown or repeated; use train, valid and test")
        items = blend.split() if isinstance(blend, str) else [] if blend is None else blend
        if not isinstance(items, list) or any(type(item) not in (str, int, float) for item in items):
            raise bad_data(f"{file}: {key} is not a list of weights and paths; {WEIGHT_ADVICE}")
        words = [(f"{file}, {key}[{index}]", str(item).strip()) for index, item in enumerate(items)]
        found[JSON_KEYS[key]] = _pair_up(words, file.parent)
    return {name: found.get(name, []) for name in SPLITS}


def _pair_up(words: list[tuple[str, str]], folder: Path) -> list[SourceEntry]:
    """Pairs weights with paths. Each word comes with its place. A weight of 0 leaves its path out."""
    if all(_number(word) is None for _, word in words):
        return [SourceEntry(place, Source(path=str(folder / path))) for place, path in words]
    entries = []
    for index in range(0, len(words), 2):
        place, word = words[index]
        weight = _number(word)
        if weight is None or not 0 <= weight < math.inf:
            raise bad_data(f"{place}: {word!r} is not a weight of 0 or more; {WEIGHT_ADVICE}")
        if index + 1 == len(words) or _number(words[index + 1][1]) is not None:
            raise bad_data(f"{place}: no path follows the weight {word}; {WEIGHT_ADVICE}")
        if weight:
            place, path = words[index + 1]
            entries.append(SourceEntry(place, Source(path=str(folder / path), weight=weight)))
    return entries


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _read(file: Path) -> str:
    try:
        text, _ = webencodings.decode(file.read_bytes(), "utf-8", "strict")
        return "\n".join(text.splitlines())
    except UnicodeDecodeError:
        raise bad_data(f"data.blendFile: {file} is not UTF-8 text; convert it to UTF-8") from None
    except OSError as error:
        raise bad_data(
            f"data.blendFile: cannot read {file} ({error.strerror}); check the path, and `volumes`"
        ) from error
