"""The parsers: JSON in any layout, CSV and TSV, Parquet and Arrow. Each yields records as it reads.

pyarrow reads the binary tables. Its JSON and CSV readers do not serve: they want one type for each key, take
"NA" and "007" for other things than text, and cannot name the line of a fault.
"""

import csv
import io
import json
import math
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, count
from tempfile import TemporaryFile
from typing import IO, Any

from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.readers.pieces import WHOLE_FILE, FileShare
from kubetron_trainer.data.readers.records import DataRecord, as_record
from kubetron_trainer.data.readers.remote import DataFile
from kubetron_trainer.data.readers.streams import is_file_itself
from kubetron_trainer.errors import TrainingError

LONGEST_RECORD = 1 << 26  # in characters
DELIMITERS = ",\t;|"
ROWS_AT_ONCE = 256
PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"

# Files that were joined with `cat` have a byte order mark at each seam.
_SKIP_SPACE = re.compile(r"[\s\ufeff]*").match
_CONSTANTS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}  # NaN is pandas' null
_LONGEST_LITERAL = len("-Infinity")
_WRAPPER_KEYS = {"data", "version", "schema", "meta", "metadata", "info"}


def too_long(place: str, limit: int) -> TrainingError:
    return bad_data(f"{place}: the record has more than {limit:,} characters; divide it into several")


class JsonParser:
    """Reads a series of objects, or of lists of objects, however they are spread over lines.

    A list may be wrapped as `{"data": [...]}`.
    """

    def __init__(self, chunks: Iterator[str], file: DataFile, limit: int) -> None:
        self._chunks, self._file, self._limit = chunks, str(file), limit
        self._decode = json.JSONDecoder(parse_constant=_CONSTANTS.get).raw_decode
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[DataRecord]:
        while first := self._next_character():
            if first == "[":
                yield from self._items()
            else:
                place = f"{self._file}, line {self._line}"
                record = as_record(self._value(), place)
                if isinstance(record.fields.get("data"), list) and record.fields.keys() <= _WRAPPER_KEYS:
                    yield from record.each("data")
                else:
                    yield record

    def _items(self) -> Iterator[DataRecord]:
        self._at += 1
        for index in count():
            if self._next_character() == "]":
                break
            yield as_record(self._value(), f"{self._file}, item [{index}]")
            if (after := self._next_character()) == ",":
                self._at += 1
            elif after != "]":
                raise self._not_json(self._line, "Expecting ',' or ']'" if after else "the list is cut short")
        self._at += 1

    def _next_character(self) -> str:
        """Moves to the next character that is no space. At the end there is none."""
        while True:
            space = _SKIP_SPACE(self._text, self._at)
            assert space
            self._move_to(space.end())
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def _value(self) -> object:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = (
                    error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_LITERAL
                )
                if is_cut and len(self._text) - self._at > self._limit:
                    raise too_long(f"{self._file}, line {self._line}", self._limit) from None
                if not (is_cut and self._read_on()):
                    raise self._syntax_error(error) from None
            except (ValueError, RecursionError) as error:
                raise self._not_json(self._line, str(error)) from None
            else:
                if end - self._at > self._limit:
                    raise too_long(f"{self._file}, line {self._line}", self._limit)
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_on(self) -> bool:
        """Doubles the text that is not yet parsed, so that a long record takes linear time."""
        rest, more, size = self._text[self._at :], [], 0
        for chunk in self._chunks:
            more.append(chunk)
            if (size := size + len(chunk)) > min(len(rest), self._limit - len(rest)):
                break
        if size:
            self._text, self._at = "".join([rest, *more]), 0
        return size > 0

    def _syntax_error(self, error: json.JSONDecodeError) -> TrainingError:
        before = self._text[self._at : error.pos]
        # A line of JSON Lines that is cut short is noticed only on the next.
        line = self._line + (before.count("\n") if "\n" in before.rstrip() else 0)
        near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
        return self._not_json(line, f"{error.msg.removesuffix(' at')}, near {near!r}")

    def _not_json(self, line: int, reason: str) -> TrainingError:
        return bad_data(f"{self._file}, line {line}: not JSON ({reason}); repair the file, or remove it")


def delimiter_in(header: str, column: str | None) -> str | None:
    """The delimiter that makes `column` one of several in the header, or else that makes the most columns."""
    cells = {each: [cell.strip('" ') for cell in header.split(each)] for each in DELIMITERS if each in header}
    return max(cells, key=lambda each: (column in cells[each], len(cells[each])), default=None)


def csv_records(start: str, rest: Iterator[str], file: DataFile, column: str | None) -> Iterator[DataRecord]:
    """The rows below a header. Every cell is text."""
    csv.field_size_limit(LONGEST_RECORD)
    lines, header = _lines(chain([start], rest), file), start.lstrip().partition("\n")[0]
    skipped = 0
    if declared := re.match(r"sep=(.)\n", start):  # Excel's own way to say it
        delimiter, skipped = declared[1], 1
        next(lines)
    else:
        delimiter = delimiter_in(header, column) or "\0"  # a single column has none, and text has no NUL
    is_tsv = delimiter == "\t" or ".tsv" in file.name.lower()
    quote = None if is_tsv and not _is_quoted(start, delimiter) else '"'
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # as in `id, text`
    rows = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=is_spaced, strict=True)
    names: list[str] = []
    place = f"{file}, line {skipped + 1}"
    try:
        for cells in rows:
            if not names:
                names = _column_names(cells, column, place)
            elif len(cells) >= len(names) and not any(cells[len(names) :]):
                yield DataRecord(place, dict(zip(names, cells, strict=False)))
            elif "".join(cells).strip():
                raise bad_data(
                    f"{place}: the row has {len(cells)} cells, and the header {len(names)}; "
                    f"put quotes around a text that holds {delimiter!r} or a line end"
                )
            place = f"{file}, line {skipped + rows.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(place, LONGEST_RECORD) from None
        raise bad_data(
            f"{place}: a quoted cell does not end where it should, or the file is cut short; "
            'write a quote within a quoted cell as ""'
        ) from None


def _column_names(cells: list[str], column: str | None, place: str) -> list[str]:
    """A header's names, in lower case unless one is `column`. An empty row has none."""
    names = [cell.strip() for cell in cells]
    if column not in names:
        names = [column if column and name.lower() == column.lower() else name.lower() for name in names]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise bad_data(f"{place}: two columns are named {twice[:40]!r}; give each a name of its own")
    return names if any(names) else []


def _is_quoted(start: str, delimiter: str) -> bool:
    """Whether quotes enclose cells, as pandas and Excel write TSV. Other tools leave them as text."""
    try:
        for _ in csv.reader(io.StringIO(start), delimiter=delimiter, strict=True):
            pass
    except csv.Error as error:
        return "end of data" in str(error)  # `start` may end within a cell
    return True


def _lines(chunks: Iterable[str], file: DataFile) -> Iterator[str]:
    begun: list[str] = []
    number = 1
    for chunk in chunks:
        *ended, last = chunk.split("\n")
        if ended:
            ended[0], begun = "".join([*begun, ended[0]]), []
            yield from (f"{line}\n" for line in ended)
            number += len(ended)
        begun.append(last)
        if sum(map(len, begun)) > LONGEST_RECORD:
            raise too_long(f"{file}, line {number}", LONGEST_RECORD)
    yield "".join(begun)


def table_records(
    content: io.BufferedReader, file: DataFile, column: str | None, share: FileShare
) -> Iterator[DataRecord]:
    """The rows of Parquet or Arrow. If the table has `column`, no other is read."""
    import pyarrow

    is_arrow, name = content.peek().startswith((ARROW_FILE, ARROW_STREAM)), str(file)
    try:
        with ExitStack() as stack:
            before, batches = (
                (0, _arrow_batches(content, stack))
                if is_arrow
                else _parquet_batches(content, column, share, stack)
            )
            rows = (row for batch in batches for row in _rows_of(batch, column))
            for number, row in enumerate(rows, start=before + 1):
                yield DataRecord(f"{name}, row {number}", row)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise bad_data(
            f"cannot read {file} as {'Arrow' if is_arrow else 'Parquet'}: {error}; "
            "copy or download it again, or remove it"
        ) from error


def _parquet_batches(
    content: io.BufferedReader, column: str | None, share: FileShare, stack: ExitStack
) -> tuple[int, Iterator[Any]]:
    """How many rows come before the share's, and those."""
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(
        _seekable(content, stack), buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    columns = [column] if column in table.schema_arrow.names else None
    groups = (share if is_file_itself(content) else WHOLE_FILE).of(table.num_row_groups)
    before = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
    return before, table.iter_batches(
        ROWS_AT_ONCE, list(groups), columns, use_threads=False
    ) if groups else iter(())


def _arrow_batches(content: io.BufferedReader, stack: ExitStack) -> Iterator[Any]:
    from pyarrow import ipc

    if content.peek().startswith(ARROW_STREAM):
        yield from ipc.open_stream(content)
    else:
        table = ipc.open_file(_seekable(content, stack))
        yield from map(table.get_batch, range(table.num_record_batches))


def _rows_of(batch: Any, column: str | None) -> Iterator[dict[str, Any]]:
    import pyarrow

    if column in batch.schema.names:
        batch = batch.select([column])
        if batch.schema.types[0] in (
            pyarrow.binary(),
            pyarrow.large_binary(),
        ):  # as Hive and Impala store text
            batch = batch.cast(pyarrow.schema({column: pyarrow.large_string()}))
    batch.validate(full=True)  # a damaged offset would be followed
    columns = {field.name: _restorer(field.type) for field in batch.schema}
    for start in range(0, len(batch), ROWS_AT_ONCE):
        for row in batch.slice(start, ROWS_AT_ONCE).to_pylist(maps_as_pydicts="strict"):
            yield {name: columns[name](value) for name, value in row.items()}


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """Gives a value of this type as the JSON that it was made of.

    A struct has every key that any other has, as a null. Where types differ, `datasets` stores JSON as text.
    """
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return lambda text: text and json.loads(text)
    if isinstance(kind, pyarrow.StructType):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda found: found and {key: fields[key](v) for key, v in found.items() if v is not None}
    if type(kind) in (pyarrow.ListType, pyarrow.LargeListType, pyarrow.FixedSizeListType):
        item = _restorer(kind.value_type)
        return lambda items: items and list(map(item, items))
    return lambda value: value


def _seekable(content: io.BufferedReader, stack: ExitStack) -> IO[bytes]:
    """The content, or a temporary copy of it: a table's index is at its end."""
    if is_file_itself(content):
        return content
    copy = stack.enter_context(TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(content, copy)
    return copy
