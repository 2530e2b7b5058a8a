"""The sources of each split.

They come from a recipe's lists, or from a blend file in either of Megatron's forms.
"""

import json
import math
import posixpath
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

import webencodings

from kubetron.recipe.schema.data import SPLITS, Data, Source, SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url, why_unusable
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed_writer import without_extension
from kubetron_trainer.data.prepared import RECORD_SUFFIX
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.readers.remote import RemoteFiles, naming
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
    remote: RemoteFiles | None = None
    """What reads its URLs."""

    def file_here(self, path: str) -> str:
        """One of its paths as it is, or that of a URL's download."""
        with naming(self.field):
            return self.remote.file(path) if self.remote else path

    def pair_here(self, path: str) -> str:
        """The same of a .bin and .idx pair, with the record that may lie beside it."""
        if not (self.remote and is_url(path)):
            return path
        with naming(self.field):
            prefix = path if self.remote.find(f"{path}.idx") else without_extension(path)
            data, index, record = (self.remote.find(prefix + end) for end in (".bin", ".idx", RECORD_SUFFIX))
            if not (data and index):
                raise bad_data(
                    f"there is no {prefix}.{'idx' if data else 'bin'}; give the prefix of both files"
                )
            self.remote.download([data, index, record] if record else [data, index])
        return str(self.remote.place_of(prefix))

    def folder_here(self, needed: Collection[str], others: Collection[str] = ()) -> Path | None:
        """Its path, or the download of those files of its URL. None for a URL that lacks a `needed` one."""
        if not (self.remote and is_url(path := self.source.path or "")):
            return Path(self.source.path or "")
        with naming(self.field):
            is_whole = self.remote.names_in(path).keys() >= {*needed}
            return self.remote.files_in(path, [*needed, *others]) if is_whole else None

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


def entries_by_split(data: Data, remote: RemoteFiles | None = None) -> SplitEntries:
    """Each split's sources. Those with a URL need `remote`."""
    if data.train:
        found = _mark_held_out({name: _listed(name, sources) for name, sources in data.lists.items()})
    elif data.blend_file and data.has_json_blend:
        found = _mark_held_out(_from_json(data.blend_file, _read(data.blend_file, remote)))
    else:
        file = data.blend_file
        entries = _from_text(file, _read(file, remote)) if file else _listed("sources", data.sources)
        found = {name: [entry.divided(name, tuple(data.split)) for entry in entries] for name in SPLITS}
    return {name: [entry._replace(remote=remote) for entry in some] for name, some in found.items()}


def open_source(entry: SourceEntry) -> SourceReader:
    """Lists a source's files, and reads none."""
    with naming(entry.field):
        try:
            return SourceReader(entry.source.path or "", entry.held_out, remote=entry.remote)
        except OSError as error:
            raise bad_data(
                f"cannot read {error.filename} ({error.strerror}); "
                "check the path, that `volumes` mounts it, and data.format"
            ) from error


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


def _from_text(file: str, text: str) -> list[SourceEntry]:
    if text.lstrip().startswith(("{", "[")):
        raise bad_data(f"data.blendFile: {file} looks like JSON; give it a name that ends in .json")
    words = [
        (f"{file}, line {number}", word)
        for number, line in enumerate(text.split("\n"), start=1)
        for word in re.sub(r"(^|\s)#.*", "", line).split()
    ]
    if not (entries := _pair_up(words, file)):
        raise bad_data(f"data.blendFile: {file} names no data; list paths in it, each perhaps after a weight")
    return entries


def _from_json(file: str, text: str) -> SplitEntries:
    try:
        blends = json.loads(text)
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
        found[JSON_KEYS[key]] = _pair_up(words, file)
    return {name: found.get(name, []) for name in SPLITS}


def _pair_up(words: list[tuple[str, str]], file: str) -> list[SourceEntry]:
    """Pairs weights with paths. Each word comes with its place. A weight of 0 leaves its path out."""
    if all(_number(word) is None for _, word in words):
        return [SourceEntry(place, Source(path=_beside(file, path, place))) for place, path in words]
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
            entries.append(SourceEntry(place, Source(path=_beside(file, path, place), weight=weight)))
    return entries


def _beside(file: str, path: str, place: str) -> str:
    """A path of a blend file, which begins at that file's folder if it is relative."""
    if is_url(path):
        if why := why_unusable(path, takes_datasets=True):
            raise bad_data(f"{place}: {'; '.join(why)}")
        return path
    if not is_url(file) or path.startswith("/"):
        return str(Path(file).parent / path)
    scheme, _, rest = file.partition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))}"


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _read(file: str, remote: RemoteFiles | None) -> str:
    with naming("data.blendFile"):
        path = Path(remote.file(file) if remote else file)
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
        return "\n".join(text.splitlines())
    except UnicodeDecodeError:
        raise bad_data(f"data.blendFile: {file} is not UTF-8 text; convert it to UTF-8") from None
    except OSError as error:
        raise bad_data(
            f"data.blendFile: cannot read {file} ({error.strerror}); check the path, and `volumes`"
        ) from error
