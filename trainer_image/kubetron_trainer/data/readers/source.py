"""Reads a source's files, each by its format, as passages or as records, and counts what it finds."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from copy import copy
from itertools import chain, islice
from pathlib import Path
from typing import Self

from kubetron.recipe.schema.urls import is_url
from kubetron_trainer.data.counts import LeftOut, SourceCounts
from kubetron_trainer.data.errors import RECIPE_FIELDS, SettingNames, bad_data
from kubetron_trainer.data.readers import formats
from kubetron_trainer.data.readers.listing import format_by_name, list_source, list_url
from kubetron_trainer.data.readers.pieces import WHOLE_FILE, FileShare, open_share
from kubetron_trainer.data.readers.records import (
    LONGEST_TEXT,
    DataRecord,
    Passage,
    excerpt,
    has_surrogate,
    in_passages,
    lacks,
)
from kubetron_trainer.data.readers.remote import DataFile, RemoteFile, RemoteFiles, read_ahead
from kubetron_trainer.data.readers.streams import Advance, decoded, open_content
from kubetron_trainer.storage.records import read_record

READER_VERSION = 3  # part of each cache's key: raise it when the same files would be read otherwise
COUNTS_FILE = "source.json"
LONGEST_SFT_RECORD = 1 << 29  # SQuAD's own form is one object for a whole data set
_CHAT_KEYS = {"messages", "conversations", "conversation", "completion", "instruction"}


class SourceReader:
    """A file, a folder or a glob. It is listed at once, and `counts` grows as it is read.

    One that is a URL needs `remote`.
    """

    has_text = False
    """Whether any passage so far was more than white space."""
    share = WHOLE_FILE

    def __init__(
        self,
        path: Path | str,
        held_out: bool = False,
        names: SettingNames = RECIPE_FIELDS,
        remote: RemoteFiles | None = None,
    ) -> None:
        self.path, self._names = path, names
        if remote and is_url(str(path)):
            self.files, passed_over = list_url(str(path), remote, held_out)
        else:
            self.files, passed_over = list_source(Path(path), held_out)
        self.counts = SourceCounts(files=len(self.files), passed_over=passed_over)
        self.stamps = list(map(_stamp_of, self.files))
        """Each file's name, size, and time or version, which tell it from others without a read."""

    def part(self, numbers: Sequence[int], share: FileShare) -> Self:
        """A reader of some of its files, or of a share of one, with counts of its own."""
        part = copy(self)
        part.files, part.counts = [self.files[at] for at in numbers], SourceCounts(files=len(numbers))
        part.share = share
        return part

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self.stamps)

    @property
    def identity(self) -> object:
        """What a cache of this source is named by."""
        return READER_VERSION, self.stamps

    def save_counts(self, folder: Path) -> None:
        (folder / COUNTS_FILE).write_text(self.counts.model_dump_json(), encoding="utf-8")

    def recall_counts(self, folder: Path) -> None:
        """Takes the records' counts from a cache. What is passed over may have changed since it was made."""
        stored = read_record(SourceCounts, folder / COUNTS_FILE)
        self.counts.records, self.counts.left_out = stored.records, stored.left_out

    def passages(self, text_field: str, advance: Advance = lambda count: None) -> Iterator[Passage]:
        """The text of each document: a record's `text_field`, or a whole plain file."""
        yield from self.any_passages(text_field, advance)
        self.ensure_text()

    def any_passages(self, text_field: str, advance: Advance) -> Generator[Passage]:
        """The same, for a part of a source, which need have no text."""
        self.has_text = False
        self.counts.records, self.counts.left_out = 0, Counter()  # it may be read a second time
        for file, raw in self._to_read():
            with open_content(file, advance, raw) as content:
                for passage in self._passages_in(content, file, text_field):
                    self.has_text = self.has_text or not passage.text.isspace()
                    yield passage

    def ensure_text(self) -> None:
        if not self.has_text:
            raise bad_data(f"{self.path} has no text; remove it from {self._names.sources}")

    def records(self, advance: Advance = lambda count: None) -> Iterator[DataRecord]:
        """The records, whole. Those of a table have no key for a null or an empty cell."""
        for file, raw in self._to_read():
            with open_content(file, advance, raw) as content:
                for record in _records_in(content, file, self.share):
                    self.counts.records += 1
                    if record.fields:
                        _ensure_texts_fit(record)
                        yield record
                    else:
                        self.counts.left_out[LeftOut.EMPTY] += 1

    def _to_read(self) -> Iterator[tuple[DataFile, io.RawIOBase | None]]:
        """Each file, with its share's bytes if it is not read whole."""
        if self.share == WHOLE_FILE:
            yield from ((file, None) for file in read_ahead(self.files))
        elif raw := open_share(self.files[0], self.share):
            yield self.files[0], raw

    def _passages_in(self, content: io.BufferedReader, file: DataFile, field: str) -> Iterator[Passage]:
        if _is_table(content, file):
            return self._texts_of(formats.table_records(content, file, field, self.share), field)
        chunks = decoded(content, file)
        start = next(chunks)
        kind = format_by_name(file)
        match kind if kind in ("json", "csv") else _format_by_content(start, field):
            case "json":
                parser = formats.JsonParser(chain([start], chunks), file, formats.LONGEST_RECORD)
                return self._texts_of(iter(parser), field)
            case "csv":
                rows = formats.csv_records(start, chunks, file, field)
                return self._texts_of(rows, field, ", or make the first row name the columns")
        self.counts.records += 1
        passages = in_passages(chain([start], chunks))
        first = [*islice(passages, 1)]
        if not first:
            self.counts.left_out[LeftOut.NO_TEXT] += 1
        return chain(first, passages)

    def _texts_of(self, records: Iterator[DataRecord], field: str, other_fix: str = "") -> Iterator[Passage]:
        for record in records:
            self.counts.records += 1
            if field not in record.fields:
                if record.fields.keys() & _CHAT_KEYS:
                    other_fix += f", or for conversations {self._names.chat_format}"
                raise record.error(lacks(field, record.fields), f"set {self._names.text_field}{other_fix}")
            if not (text := self._text_of(record, field)):
                self.counts.left_out[LeftOut.NO_TEXT] += 1
            elif len(text) <= LONGEST_TEXT:
                yield Passage(text)
            elif len(text) <= formats.LONGEST_RECORD:
                yield from in_passages([text])
            else:
                raise formats.too_long(record.place, formats.LONGEST_RECORD)

    def _text_of(self, record: DataRecord, field: str) -> str:
        text = record.fields[field]
        if isinstance(text, str):
            if has_surrogate(text):
                raise record.error(f"{field!r} holds half of a surrogate pair")
            return text
        if text is None or (isinstance(text, float) and math.isnan(text)):  # NaN is pandas' null
            return ""
        fix = f"repair the record, or set {self._names.text_field}"
        raise record.error(f"{field!r} is {excerpt(text)}, not a string", fix)


def _stamp_of(file: DataFile) -> tuple[str, int, int | str]:
    if isinstance(file, RemoteFile):
        return file.stored
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns


def _records_in(content: io.BufferedReader, file: DataFile, share: FileShare) -> Iterator[DataRecord]:
    if _is_table(content, file):
        for place, fields in formats.table_records(content, file, None, share):
            yield DataRecord(place, {name: cell for name, cell in fields.items() if cell is not None})
        return
    chunks = decoded(content, file)
    start = next(chunks)
    if format_by_name(file) == "csv":
        for place, cells in formats.csv_records(start, chunks, file, None):
            yield DataRecord(place, {name: cell for name, cell in cells.items() if cell})
    else:
        yield from formats.JsonParser(chain([start], chunks), file, LONGEST_SFT_RECORD)


def _ensure_texts_fit(record: DataRecord) -> None:
    """Refuses a text that is too long to tokenize whole, as an example must be."""
    values: list[object] = [record.fields]
    while values:
        if isinstance(value := values.pop(), str):
            if len(value) > LONGEST_TEXT:
                raise record.error(
                    f"a text has more than {LONGEST_TEXT:,} characters", "shorten or remove it"
                )
        elif isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value)


def _is_table(content: io.BufferedReader, file: DataFile) -> bool:
    magics = formats.PARQUET, formats.ARROW_FILE, formats.ARROW_STREAM
    return content.peek().startswith(magics) or file.suffix.lower() in (".parquet", ".arrow")


def _format_by_content(start: str, field: str) -> str:
    """Tells records from plain text by their start. Shards have names such as part-00000."""
    first, _, rest = (start := start.lstrip()).partition("\n")
    if first.startswith("{"):
        keys, is_long = _keys_in(first), len(first) == len(start) > 1 << 16
        has_records = keys and (field in keys or _keys_in(rest.lstrip().partition("\n")[0]))
        return "json" if has_records or (is_long and re.match(r'\{\s*"', first)) else "text"
    if re.match(r'\[\s*\{\s*"', start) and re.search(rf'"{re.escape(field)}"\s*:', start):
        return "json"
    delimiter = formats.delimiter_in(first, field)
    return "csv" if delimiter and {field, f'"{field}"'} & {*first.split(delimiter)} else "text"


def _keys_in(line: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return list(record)
    return []
