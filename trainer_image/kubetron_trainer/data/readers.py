"""Reads plain text, JSON, JSON Lines and Parquet, perhaps gzipped.

`read_passages` gives the text of pretraining a passage at a time, so that no file is ever whole in memory.
`read_records` gives the records of SFT data, each with the place that an error would name.
"""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from kubetron_trainer.data.errors import RECIPE_FIELDS, SettingNames, bad_data
from kubetron_trainer.errors import TrainingError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jl", ".jsonlines")
GZIP_MAGIC = b"\x1f\x8b"
PASSAGE_CHARACTERS = 1 << 19
# Bytes that are not UTF-8 are read as lone surrogates, so that the error can name their line.
UNDECODED = re.compile("[\ud800-\udfff]")
NOT_TEXT = re.compile("[\0\ud800-\udfff]")

PARQUET_MAGIC = b"PAR1"
TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


class Passage(NamedTuple):
    """A document's text, or a piece of a long one."""

    text: str
    ends_document: bool = True


class DataRecord(NamedTuple):
    """A JSON object or a Parquet row, with its place in its file."""

    place: str
    fields: dict[str, Any]

    def get[T](self, key: str, kind: type[T]) -> T:
        """The value under `key`, which must be there and of that type."""
        if key not in self.fields:
            keys = _some_keys(self.fields)
            raise self.error(
                f"the record has no {key!r} (its keys: {keys})", "repair it, or check data.format"
            )
        value = self.fields[key]
        if not isinstance(value, kind):
            raise self.error(f"{key!r} is {json.dumps(value, default=str)[:40]}, not {TYPE_NAMES[kind]}")
        if isinstance(value, str) and UNDECODED.search(value):
            raise self.error(f"{key!r} holds half of a surrogate pair")
        return value

    def each(self, key: str) -> Iterator["DataRecord"]:
        """The objects in the list under `key`."""
        return _objects(self.get(key, list), f"{self.place}, {key}")

    def error(self, what: str, fix: str = "repair the record") -> TrainingError:
        return bad_data(f"{self.place}: {what}; {fix}")


def list_files(path: Path) -> list[Path]:
    """`path` itself, or all the files below it that are not hidden, in the order of their names."""
    if not path.is_dir():
        return [path]
    names = sorted(name for name in os.listdir(path) if not name.startswith("."))  # noqa: PTH208
    return [file for name in names for file in list_files(path / name)]


def read_passages(
    file: Path,
    text_field: str,
    advance: Callable[[int], None] = lambda count: None,
    names: SettingNames = RECIPE_FIELDS,
) -> Iterator[Passage]:
    """The text of a file of plain text or JSON Lines. `advance` is told of its bytes as they are read."""
    is_json_lines = file.name.lower().removesuffix(".gz").endswith(JSON_LINES_SUFFIXES)
    has_text = False
    with _open_text(file, advance) as stream:
        for passage in (_passages_of_records if is_json_lines else _passages_by_content)(
            stream, file, text_field, names
        ):
            has_text = has_text or bool(passage.text.strip())
            yield passage
    if not has_text:
        raise bad_data(f"{file} has no text; remove it from {names.sources}, or from its folder")


def read_records(file: Path) -> Iterator[DataRecord]:
    """The records of Parquet, JSON Lines, or one JSON object or list of objects. The content says which."""
    with _open_text(file) as stream:
        with file.open("rb") as raw:
            is_parquet = raw.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC
        yield from _parquet_records(file) if is_parquet else _json_records(stream, file)


def _passages_by_content(
    stream: TextIO, file: Path, text_field: str, names: SettingNames
) -> Iterator[Passage]:
    """Tells JSON Lines from plain text by its start. Shards often have names such as part-00000."""
    start = _next_passage(stream)
    if start.lstrip().startswith("{"):
        start += "" if start.endswith("\n") else stream.readline()
        first, *second = map(_object_in, islice(filter(str.strip, io.StringIO(start)), 2))
        if first and (text_field in first or any(second)):
            return _passages_of_records(chain(io.StringIO(start), stream), file, text_field, names)
    return _passages_of_plain_text(start, stream, file)


def _next_passage(stream: TextIO) -> str:
    return stream.read(PASSAGE_CHARACTERS) + stream.readline(PASSAGE_CHARACTERS)


def _passages_of_plain_text(start: str, stream: TextIO, file: Path) -> Iterator[Passage]:
    """The file is one document, cut at line ends."""
    line, text = 1, start
    while text:
        _ensure_text(text, file, line)
        following = _next_passage(stream)
        yield Passage(text, ends_document=not following)
        line, text = line + text.count("\n"), following


def _passages_of_records(
    lines: Iterable[str], file: Path, text_field: str, names: SettingNames
) -> Iterator[Passage]:
    for place, record in _json_lines(lines, file):
        if text := _text_of(record, text_field, place, names):
            yield Passage(text)


def _text_of(record: dict[str, Any], text_field: str, place: str, names: SettingNames) -> str:
    if text_field not in record:
        keys = _some_keys(record)
        raise bad_data(
            f"{place}: the record has no {text_field!r} (its keys: {keys}); set {names.text_field}"
        )
    text = record[text_field]
    if not isinstance(text, str):
        raise bad_data(
            f"{place}: {text_field!r} is {json.dumps(text)[:40]}, not a string; "
            f"repair the record, or set {names.text_field}"
        )
    if UNDECODED.search(text):
        raise bad_data(f"{place}: {text_field!r} holds half of a surrogate pair; repair the record")
    return text


def _json_records(stream: TextIO, file: Path) -> Iterator[DataRecord]:
    start, filled = "", []
    for line in stream:
        start += line
        if line.strip():
            filled.append(line)
        if len(filled) == 2:
            break
    has_lines_suffix = file.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    has_object_line = len(filled) == 2 and _object_in(filled[0]) is not None
    if has_object_line or (has_lines_suffix and not start.lstrip().startswith("[")):
        yield from map(DataRecord._make, _json_lines(chain(io.StringIO(start), stream), file))
    elif filled:
        yield from _json_document(start + stream.read(), file)


def _json_document(text: str, file: Path) -> Iterator[DataRecord]:
    _ensure_text(text, file, 1)
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        raise bad_data(
            f"{file}, line {error.lineno}: not JSON ({error.msg} at column {error.colno}); "
            "repair the file, or take it out of the source"
        ) from None
    except (ValueError, RecursionError) as error:
        raise bad_data(f"{file}: not JSON ({error}); repair the file") from None
    if isinstance(whole, dict):
        return iter([DataRecord(str(file), whole)])
    return _objects(whole if isinstance(whole, list) else [whole], f"{file}, item ")


def _objects(items: list[Any], place: str) -> Iterator[DataRecord]:
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise bad_data(f"{place}[{index}]: {json.dumps(item)[:40]} is not an object; repair it")
        yield DataRecord(f"{place}[{index}]", item)


def _parquet_records(file: Path) -> Iterator[DataRecord]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        batches = ParquetFile(file).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield DataRecord(f"{file}, row {number}", _without_nulls(row))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise bad_data(f"cannot read {file} as Parquet: {error}; repair the file or remove it") from error


def _without_nulls(value: Any) -> Any:
    """Drops the nulls, since Parquet gives each object every key that any other has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class _CountedFile(io.FileIO):
    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        super().__init__(path)
        self._advance = advance

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self._advance(count)
        return count


@contextmanager
def _open_text(file: Path, advance: Callable[[int], None] = lambda count: None) -> Iterator[TextIO]:
    try:
        with io.BufferedReader(_CountedFile(file, advance), 1 << 18) as raw:
            is_zipped = file.name.lower().endswith(".gz") or raw.peek(2).startswith(GZIP_MAGIC)
            content = gzip.GzipFile(fileobj=raw) if is_zipped else raw
            yield io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape")
    except (OSError, EOFError, zlib.error) as error:
        raise bad_data(f"cannot read {file}: {error}; repair the file or remove it") from error


def _json_lines(lines: Iterable[str], file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after its place."""
    for number, line in enumerate(lines, start=1):
        # Files that were joined with `cat` have a byte order mark at each seam.
        if (line := line.removeprefix("\ufeff")).strip():
            _ensure_text(line, file, number)
            yield (place := f"{file}, line {number}"), _record_in(line, place)


def _record_in(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise bad_data(f"{place}: not JSON ({reason}); write one whole object on each line") from None
    if not isinstance(record, dict):
        raise bad_data(f"{place}: the record is not a JSON object; write one object on each line")
    return record


def _object_in(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _ensure_text(text: str, file: Path, first_line: int) -> None:
    if found := NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        sign = " (it has a NUL, as UTF-16 and binary files do)" if found[0] == "\0" else ""
        raise bad_data(f"{file}, line {line}: not UTF-8 text{sign}; convert the file to UTF-8, or remove it")


def _some_keys(record: dict[str, Any]) -> str:
    return ", ".join(list(record)[:10]) or "none"
