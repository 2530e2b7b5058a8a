"""Divides a large file between several readers: JSON Lines by its bytes, and Parquet by its row groups.

Each reader finds its own share, and the shares in order have every record once.
"""

import io
import re
from typing import Any, NamedTuple

from kubetron_trainer.data.readers.listing import format_by_name
from kubetron_trainer.data.readers.remote import DataFile
from kubetron_trainer.data.readers.streams import CHUNK_BYTES, open_bytes, size_of

_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\{[^\0]")
# No string has a line end, and within a list or an object a comma would stand between the two.
_BETWEEN_RECORDS = re.compile(rb"\}\r?\n(?=\{)")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")


class FileShare(NamedTuple):
    """One of several shares of a file."""

    number: int = 0
    shares: int = 1
    counts_lines: bool = False
    """Whether lines have their numbers in the whole file, which takes reading all before the share."""

    def of(self, total: int) -> range:
        return range(total * self.number // self.shares, total * (self.number + 1) // self.shares)


WHOLE_FILE = FileShare()


def can_be_divided(file: DataFile) -> bool:
    """Whether its name promises that. If its content is otherwise, the first share has it all."""
    suffix = file.suffix.lower()
    return suffix in (".parquet", ".pq") or (format_by_name(file) == "json" and suffix not in _COMPRESSED)


def open_share(file: DataFile, share: FileShare) -> io.RawIOBase | None:
    """The bytes that a share needs, or None if it has no records. Of Parquet, that is the whole file."""
    raw = open_bytes(file)
    try:
        head, size = raw.read(8) or b"", size_of(file)
        if format_by_name(file) == "json" and _JSON_START.match(head):
            usual = share.of(size)
            start = _record_in(raw, usual) if share.number else 0
            if start is not None:
                end = _record_in(raw, range(usual.stop, size)) or size
                return _Stretch(raw, start, end, _lines_before(raw, start) if share.counts_lines else 0)
        elif head.startswith(b"PAR1\x15") or share.number == 0:
            raw.seek(0)
            return raw
    except BaseException:
        raw.close()
        raise
    raw.close()
    return None


def _record_in(raw: io.RawIOBase, places: range) -> int | None:
    """The start of the record after the first one whose closing brace is at one of these places."""
    text, at = b"", raw.seek(places.start)
    while at < places.stop and (more := raw.read(1 << 16)):
        if found := _BETWEEN_RECORDS.search(text := text + more):
            return at + found.end() if at + found.start() < places.stop else None
        at, text = at + len(text[:-3]), text[-3:]
    return None


def _lines_before(raw: io.RawIOBase, end: int) -> int:
    lines, left = 0, end - raw.seek(0)
    while left and (chunk := raw.read(min(left, CHUNK_BYTES))):
        lines, left = lines + chunk.count(b"\n"), left - len(chunk)
    return lines


class _Stretch(io.RawIOBase):
    """A range of a file's bytes, after so many empty lines."""

    def __init__(self, raw: io.RawIOBase, start: int, end: int, lines: int) -> None:
        self._raw, self._left, self._lines = raw, end - raw.seek(start), lines

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        if count := min(self._lines, len(view)):
            view[:count], self._lines = b"\n" * count, self._lines - count
            return count
        count = self._raw.readinto(view[: self._left]) or 0
        self._left -= count
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()
