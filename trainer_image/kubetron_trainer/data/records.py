"""Reads the records of a file of examples, each with the place that an error would name."""

import io
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from kubetron_trainer.contract import TrainingError
from kubetron_trainer.data.readers import UNDECODED, ensure_text, json_lines, object_in, open_text
from kubetron_trainer.data.samples import bad_data

PARQUET_MAGIC = b"PAR1"
KINDS: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


class Record(NamedTuple):
    place: str
    fields: dict[str, Any]

    def get[T](self, key: str, kind: type[T]) -> T:
        if key not in self.fields:
            keys = ", ".join(list(self.fields)[:10]) or "none"
            raise self.fault(
                f"the record has no {key!r} (its keys: {keys})", "repair it, or check data.format"
            )
        value = self.fields[key]
        if not isinstance(value, kind):
            raise self.fault(f"{key!r} is {json.dumps(value, default=str)[:40]}, not {KINDS[kind]}")
        if isinstance(value, str) and UNDECODED.search(value):
            raise self.fault(f"{key!r} holds half of a surrogate pair")
        return value

    def each(self, key: str) -> Iterator["Record"]:
        """The objects in the list under `key`."""
        return _objects(self.get(key, list), f"{self.place}, {key}")

    def fault(self, what: str, fix: str = "repair the record") -> TrainingError:
        return bad_data(f"{self.place}: {what}; {fix}")


def read_records(file: Path) -> Iterator[Record]:
    """Of Parquet, JSON Lines, or one JSON object or list of objects. The content says which."""
    with open_text(file) as stream:
        with file.open("rb") as raw:
            is_parquet = raw.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC
        yield from _rows(file) if is_parquet else _json_records(stream, file)


def _json_records(stream: TextIO, file: Path) -> Iterator[Record]:
    start, filled = "", []
    for line in stream:
        start += line
        filled += [line] * bool(line.strip())
        if len(filled) == 2:
            break
    is_named_so = file.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    starts_so = len(filled) == 2 and object_in(filled[0]) is not None
    if starts_so or (is_named_so and not start.lstrip().startswith("[")):
        yield from map(Record._make, json_lines(chain(io.StringIO(start), stream), file))
    elif filled:
        yield from _document(start + stream.read(), file)


def _document(text: str, file: Path) -> Iterator[Record]:
    ensure_text(text, file, 1)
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
        return iter([Record(str(file), whole)])
    return _objects(whole if isinstance(whole, list) else [whole], f"{file}, item ")


def _objects(items: list[Any], place: str) -> Iterator[Record]:
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise bad_data(f"{place}[{index}]: {json.dumps(item)[:40]} is not an object; repair it")
        yield Record(f"{place}[{index}]", item)


def _rows(file: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        batches = ParquetFile(file).iter_batches(batch_size=1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield Record(f"{file}, row {number}", _without_nulls(row))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise bad_data(f"cannot read {file} as Parquet: {error}; repair the file or remove it") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any other has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
