"""Chooses a source's files. A file that is named is read. A folder or a glob gives those that are data.

A downloaded data set also holds its card, its licence, the markers and metadata of the tools that wrote it,
and its held-out splits. Those are told by their names, and each one that is passed over is reported.
"""

import errno
import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path, PurePath
from typing import NamedTuple

from kubetron.recipe.schema.data_paths import WILDCARD, climbs_from_wildcard, split_named_by
from kubetron.recipe.schema.urls import join_url
from kubetron_trainer.data.counts import summarize
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.readers.remote import DataFile, RemoteFile, RemoteFiles, folder_of_url
from kubetron_trainer.storage.object_store import StoredObject

FORMATS_BY_SUFFIX = {
    **dict.fromkeys(("json", "jsonl", "jsonlines", "ndjson", "jl"), "json"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("parquet", "pq", "arrow", "feather"), "table"),
    "txt": "text",
}
HIDDEN, CARD, METADATA, EMPTY = "hidden", "a card or licence", "metadata", "empty"
HELD_OUT, BESIDE_DATA = "validation or test data", "not a data file"
EXTRAS = {
    HIDDEN: r"\..*|__MACOSX|__pycache__|lost\+found|Thumbs\.db|desktop\.ini|~\$.*",
    CARD: (
        r"README.*|(?-i:LICEN[CS]E|COPYING|NOTICE|CITATION)([-_.].*)?"
        r"|(LICEN[CS]ES?|COPYING|CITATION|CHANGELOG|DATASHEET|DATA(SET)?[-_]?CARD)(\.(md|txt|rst|html|pdf))?"
    ),
    METADATA: (
        r"dataset[-_](infos?|dict|metadata)\.json|(state|croissant|manifest|metadata)\.json|cache-\w+\.arrow"
        r"|_(common_)?metadata|_spark_metadata|(MD5|SHA\d*|CHECK)SUMS?(\.txt)?|.*\.(crc|md5|sha\d+)"
    ),
    "a log": r".*\.log(\.\d+)?|nohup\.out|slurm-\d+\.out|wget-log(\.\d+)?|logs?\.txt",
    "a marker": r"_(SUCCESS|DONE|(started|committed)_.*)|(?-i:SUCCESS|DONE)|.*\.(lock|done|completed?)",
    "unfinished": r"_temporary|.*\.(incomplete|crdownload|part|aria2|tmp)",
}
_EXTRA = re.compile("|".join(f"(?P<_{at}>{names})" for at, names in enumerate(EXTRAS.values())), re.I | re.S)
_SCRIPT_OR_PAGE = re.compile(
    r"\.(md|rst|py|sh|ipynb|ya?ml|toml|cfg|html|bib|pdf|png|jpe?g|gif|svg|webp)", re.I
)


class SourceFiles(NamedTuple):
    """A source's files in the order of their names, and why each other one was passed over."""

    files: list[DataFile]
    passed_over: dict[str, str]


class _DiskFolder:
    """The folder that holds a source. Its methods take paths within it."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def file(self, name: PurePath) -> DataFile:
        return self._root / name

    def is_folder(self, name: PurePath) -> bool:
        return os.path.isdir(self._root / name)  # noqa: PTH112

    def is_file(self, name: PurePath) -> bool:
        return (self._root / name).is_file()

    def is_empty(self, name: PurePath) -> bool:
        return not (self._root / name).stat().st_size and self.is_file(name)

    def names_in(self, below: PurePath) -> list[str]:
        folder = self._root / below
        if any(folder.samefile(self._root / parent) for parent in below.parents):
            raise OSError(errno.ELOOP, "it is a link to a folder that holds it", str(folder))
        return sorted(os.listdir(folder))  # noqa: PTH208

    def shown(self, below: PurePath) -> str:
        return str(self._root / below)

    def glob(self, pattern: str) -> Iterator[PurePath]:
        return map(PurePath, glob.iglob(pattern, root_dir=self._root, recursive=True))  # noqa: PTH207


class _BucketFolder:
    """The same of a listing of objects, so that a URL gives the files that a copy on a disk would."""

    def __init__(self, url: str, objects: list[StoredObject], remote: RemoteFiles) -> None:
        self._url, self._remote = url, remote
        self._objects = {PurePath(each.url[len(url) + 1 :]): each for each in objects}
        self._folders: dict[PurePath, set[str]] = {PurePath(): set()}
        for name in self._objects:
            for folder, part in zip(reversed(name.parents), name.parts, strict=True):
                self._folders.setdefault(folder, set()).add(part)

    def file(self, name: PurePath) -> DataFile:
        return RemoteFile(self._objects[name], self._remote)

    def is_folder(self, name: PurePath) -> bool:
        return name in self._folders

    def is_file(self, name: PurePath) -> bool:
        return name in self._objects

    def is_empty(self, name: PurePath) -> bool:
        return not self._objects[name].size

    def names_in(self, below: PurePath) -> list[str]:
        return sorted(self._folders.get(below, ()))

    def shown(self, below: PurePath) -> str:
        return join_url(self._url, *below.parts)

    def glob(self, pattern: str) -> Iterator[PurePath]:
        return self._glob(pattern, PurePath())

    def _glob(self, pattern: str, below: PurePath) -> Iterator[PurePath]:
        part, _, rest = pattern.partition("/")
        names = [name for name in self.names_in(below) if name[0] != "." or part[0] == "."]
        if part != "**":
            for name in fnmatch.filter(names, part):
                yield from self._glob(rest, below / name) if rest else [below / name]
            return
        if rest:
            yield from self._glob(rest, below)
        elif below.parts and self.is_folder(below):
            yield below
        for name in names:
            if not rest:
                yield below / name
            yield from self._glob(pattern, below / name)


type _Folder = _DiskFolder | _BucketFolder


def format_by_name(file: PurePath | RemoteFile) -> str | None:
    """What the last known suffix says, as in a.json.gz or a.jsonl.00."""
    known = (FORMATS_BY_SUFFIX.get(suffix) for suffix in reversed(file.name.lower().split(".")[1:]))
    return next(filter(None, known), None)


def list_source(path: Path, held_out: bool = False) -> SourceFiles:
    """Lists a file, a folder or a glob. Only a `held_out` source keeps its validation and test files."""
    folder, pattern = _folder_and_pattern(path)
    if not pattern and not path.is_dir():
        return SourceFiles([path], {})
    return _choose(str(path), _DiskFolder(folder), pattern, held_out)


def list_url(url: str, remote: RemoteFiles, held_out: bool = False) -> SourceFiles:
    """Lists an object, a folder of objects or a glob, as `list_source` would their copies."""
    objects, root = remote.listing(url := url.rstrip("/")), folder_of_url(url)
    if itself := remote.find(url):
        return SourceFiles([RemoteFile(itself, remote)], {})
    folder, rest = _BucketFolder(root, objects, remote), PurePath(url[len(root) + 1 :])
    if rest.parts and (known := next(filter(folder.is_folder, (rest, *rest.parents)))).parts:  # no pattern
        root, rest = join_url(root, known), rest.relative_to(known)
        folder = _BucketFolder(root, [each for each in objects if each.url.startswith(f"{root}/")], remote)
    return _choose(url, folder, "/".join(rest.parts), held_out)


def _choose(path: str, folder: _Folder, pattern: str, held_out: bool) -> SourceFiles:
    reasons = dict(_matches(folder, pattern) if pattern else _walk(folder, PurePath()))
    if pattern and all(reasons.values()):  # such as *.log: it can mean nothing else
        reasons = {name: None if folder.is_file(name) else why for name, why in reasons.items()}
    reasons |= {name: EMPTY for name, why in reasons.items() if not why and folder.is_empty(name)}
    if {CARD, METADATA} & {*reasons.values()}:
        reasons |= dict.fromkeys(
            _beside_records([name for name in reasons if not reasons[name]]), BESIDE_DATA
        )
    splits = _splits_of([name for name in reasons if not reasons[name]])
    others = [name for name, split in splits.items() if split != "train"]
    if held_out and others and len(others) < len(splits):
        raise bad_data(
            f"{path} is to be evaluated on, and holds training files beside {others[0]}; "
            "name only the files of that split, as with a glob"
        )
    if not held_out and split_named_by(PurePath(pattern)) in (None, "train"):
        reasons |= dict.fromkeys(others, HELD_OUT)
    passed_over = {_as_text(name): why for name, why in reasons.items() if why}
    if not (files := [folder.file(name) for name, why in reasons.items() if not why]):
        if passed_over:
            raise bad_data(f"{path} has only {summarize(passed_over)}; to read such a file, name it itself")
        raise bad_data(f"{'no file matches' if pattern else 'there is no file in'} {path}; check the path")
    return SourceFiles(files, passed_over)


def _as_text(name: PurePath) -> str:
    """A name that JSON can hold, whatever its bytes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _folder_and_pattern(path: Path) -> tuple[Path, str]:
    """What exists under its very name is no pattern, whatever its characters."""
    folder = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not WILDCARD.search(pattern := str(path.relative_to(folder))):
        return path, ""
    if climbs_from_wildcard(pattern):
        raise bad_data(f"{path} has .. after a wildcard; write the path without it")
    return folder, pattern


def _matches(folder: _Folder, pattern: str) -> Iterator[tuple[PurePath, str | None]]:
    found = set(folder.glob(pattern))
    for name in sorted(found):
        if found.isdisjoint(name.parents):
            extra = next((each for each in reversed(name.parents) if _is_unasked(each.name, pattern)), name)
            yield from _visit(folder, extra)


def _is_unasked(name: str, pattern: str) -> bool:
    """Whether a folder is one that a listing passes over, and only a wildcard led into it."""
    return name not in pattern.split("/") and _why_extra(name, is_folder=True) is not None


def _walk(root: _Folder, below: PurePath) -> Iterator[tuple[PurePath, str | None]]:
    folder, names = root.shown(below), root.names_in(below)
    if {"blobs", "snapshots"} <= {*names}:
        raise bad_data(f"{folder} is the hub's cache, which has each file twice; name a folder in snapshots/")
    if "_delta_log" in names:
        raise bad_data(f"{folder} is a Delta table, whose files include deleted rows; export it as Parquet")
    for name in names:
        yield from _visit(root, below / name)


def _visit(root: _Folder, name: PurePath) -> Iterator[tuple[PurePath, str | None]]:
    is_folder = root.is_folder(name)
    if (why := _why_extra(name.name, is_folder)) or not is_folder:
        yield name, why
    else:
        yield from _walk(root, name)


def _why_extra(name: str, is_folder: bool) -> str | None:
    if (found := _EXTRA.fullmatch(name)) is None or (
        is_folder and name[0] not in "._" and name != "lost+found"
    ):
        return None
    why = [*EXTRAS][int(str(found.lastgroup)[1:])]
    return None if why == CARD and _has_records(PurePath(name)) else why


def _beside_records(names: list[PurePath]) -> list[PurePath]:
    """The files that only come with a data set of records, though a folder of documents would read them."""
    tables, others = [*filter(_has_records, names)], [*filterfalse(_has_records, names)]
    if "train" in map(split_named_by, tables):  # its data is named, so urls.txt is none of it
        return [name for name in others if _SCRIPT_OR_PAGE.fullmatch(name.suffix) or not split_named_by(name)]
    return [name for name in others if tables and _SCRIPT_OR_PAGE.fullmatch(name.suffix)]


def _has_records(name: PurePath) -> bool:
    return format_by_name(name) not in (None, "text")


def _splits_of(names: list[PurePath]) -> dict[PurePath, str]:
    """The split that each name has in it, if any.

    Among documents, test-pilots.txt is a title. It names a split only where another file names `train`.
    """
    named = {name: split for name in names if (split := split_named_by(name))}
    if "train" in named.values():
        return named
    return {name: split for name, split in named.items() if _has_records(name) or split_named_by(name, True)}
