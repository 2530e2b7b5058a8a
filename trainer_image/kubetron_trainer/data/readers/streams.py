"""A file's bytes, decompressed, and those bytes as text."""

import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import webencodings

from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.readers.remote import DataFile, RemoteFile

CHUNK_BYTES = 1 << 20

type Advance = Callable[[int], None]
"""Is told of a file's bytes as they are read."""


def _through_arrow(codec: str, file: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, codec)


# By a file's first bytes. Names mislead: pandas calls a Parquet file .gzip, and a browser unpacks a .gz.
DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": partial(_through_arrow, "bz2"),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(_through_arrow, "zstd"),
}
NOT_DATA = {
    rb"version https://git-lfs\.github\.com/spec/": (
        "is a Git LFS pointer, not the data; fetch that with `git lfs pull` or `hf download`"
    ),
    rb"PK\x03\x04": "is a zip archive or a workbook; unpack it, or save the sheet as CSV UTF-8",
    rb"(?s).{257}ustar(\0|  \0)": "is a tar archive; unpack it, and name its folder",
    rb"%PDF-\d": "is a PDF file; extract its text first",
}


class _CountedFile(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, size: int, advance: Advance) -> None:
        self._raw, self.unread, self._advance = raw, size, advance

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._raw.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._raw.seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        count = self._raw.readinto(buffer) or 0
        self._advance(min(count, self.unread))  # Parquet reads some bytes twice
        self.unread = max(0, self.unread - count)
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


def open_bytes(file: DataFile) -> io.RawIOBase:
    return file.open() if isinstance(file, RemoteFile) else io.FileIO(file)


def size_of(file: DataFile) -> int:
    return file.stored.size if isinstance(file, RemoteFile) else file.stat().st_size


@contextmanager
def open_content(
    file: DataFile, advance: Advance, raw: io.RawIOBase | None = None
) -> Iterator[io.BufferedReader]:
    """Opens a file, once, so that it may be a pipe. A failure to read it becomes `BadData`.

    `raw` is the part of it to read, in place of the whole.
    """
    try:
        with _CountedFile(raw or open_bytes(file), size_of(file), advance) as counted:
            content: io.BufferedReader = io.BufferedReader(counted)
            for magic, decompress in DECOMPRESSORS.items():
                if re.match(magic, content.peek()):
                    content = io.BufferedReader(decompress(content))
                    break
            for magic, problem in NOT_DATA.items():
                if re.match(magic, content.peek()):
                    raise bad_data(f"{file} {problem}")
            yield content
            advance(counted.unread)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise bad_data(f"cannot read {file}: {error}; copy or download it again, or remove it") from error


def is_file_itself(content: io.BufferedReader) -> bool:
    """Whether the content can be read at any offset: it is neither decompressed nor piped."""
    return isinstance(content.raw, _CountedFile) and content.seekable()


def decoded(content: io.BufferedReader, file: DataFile) -> Iterator[str]:
    """The text in chunks, with LF for every line end. It is UTF-8, unless a byte order mark says UTF-16."""
    line, newlines = 1, io.IncrementalNewlineDecoder(None, translate=True)
    try:
        chunks, _ = webencodings.iter_decode(iter(partial(content.read, CHUNK_BYTES), b""), "utf-8", "strict")
        for chunk in map(newlines.decode, chunks):
            if (nul := chunk.find("\0")) >= 0:
                line += chunk.count("\n", 0, nul)
                raise bad_data(
                    f"{file}, line {line}: not UTF-8 text (it has a NUL, as binary files do, and UTF-16 "
                    "without a byte order mark); convert the file to UTF-8, or remove it"
                )
            line += chunk.count("\n")
            yield chunk
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise bad_data(
            f"{file}, line {line}: not {error.encoding.upper()} text; convert the file to UTF-8, or remove it"
        ) from None
    yield newlines.decode("", final=True)
