"""The index that `kubetron data retro-index` writes, and the chunked text that RETRO's datasets read.

An index is a folder of tokens, a table of documents, each chunk's neighbors, and a manifest. NeMo's files
open as the same classes. Rank 0 describes the arrays in the files once, and each rank maps a file when it
first reads from it.
"""

import shutil
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from kubetron.recipe.schema.data import Tokenizer
from kubetron.report import Record, VersionedRecord
from kubetron_trainer.data.cache import OPEN_FILES, sample_pages
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed_writer import TokenType
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.records import DamagedRecordError, NewerRecordError, read_record

MANIFEST, TOKENS, DOCUMENTS, NEIGHBORS = "index.json", "tokens.bin", "documents.bin", "neighbors.bin"
NUMBER = np.dtype("<i8")


@dataclass(frozen=True)
class MappedFile:
    """A file as rank 0 found it, which every rank must find the same."""

    path: Path
    size: int
    digest: str
    """Of a few pages, so it stays the same when the file is only touched or moved."""

    @classmethod
    def of(cls, path: Path) -> Self:
        size = path.stat().st_size
        return cls(path, size, sha256(b"%d %b" % (size, sample_pages(path))).hexdigest()[:16])

    def ensure_size(self, size: int) -> None:
        if self.size != size:
            raise bad_data(
                f"{self.path} has {self.size:,} bytes, and should have {size:,}; "
                "it is cut short or belongs to other files, so copy them all again"
            )


@dataclass(frozen=True)
class MappedArray:
    """An array that lies in a file."""

    file: MappedFile
    dtype: str
    length: int
    offset: int = 0

    def read(self) -> NDArray[Any]:
        """Maps the array. Search it with `bisect`: numpy would first copy all of one that is not aligned."""
        return np.frombuffer(_mapped(self.file), self.dtype, self.length, self.offset)


@lru_cache(OPEN_FILES)
def _mapped(file: MappedFile) -> NDArray[np.uint8]:
    try:
        content = np.memmap(file.path, mode="r")
        is_same = MappedFile.of(file.path) == file
    except (OSError, ValueError) as error:
        raise bad_data(f"cannot open {file.path} ({error}); check that every node sees it") from error
    if not is_same:
        raise bad_data(
            f"{file.path} is not the file that this run started with; "
            "leave it unchanged while it runs, and the same on every node"
        )
    return content


@dataclass(frozen=True)
class ChunkedText:
    """Documents that are cut into chunks, which are numbered through the file. No chunk spans two."""

    tokens: MappedArray
    offsets: MappedArray
    """Of each document in `tokens`, in bytes."""
    lengths: MappedArray
    """Of each document, in tokens."""
    first_chunks: MappedArray
    count: int
    size: int
    stride: int
    """The tokens from the start of a chunk to that of the next. NeMo's can overlap."""
    padding: int | None = None
    """The id that fills up a document, where the file has one."""

    @property
    def documents(self) -> int:
        return self.lengths.length

    @property
    def digests(self) -> tuple[str, str]:
        return self.tokens.file.digest, self.offsets.file.digest

    def first_chunk(self, document: int) -> int:
        return int(self.first_chunks.read()[document]) if document < self.documents else self.count

    def chunks_of(self, document: int) -> range:
        return range(self.first_chunk(document), self.first_chunk(document + 1))

    def document_of(self, chunk: int) -> int:
        return bisect_right(self.first_chunks.read(), chunk) - 1

    def document_at_share(self, share: float) -> int:
        """The document whose start is nearest to that share of the chunks."""
        chunk = share * self.count
        document = self.document_of(int(chunk))
        own = self.chunks_of(document)
        return document + (own.stop - chunk < chunk - own.start)

    def read(self, document: int, start: int, length: int) -> NDArray[Any]:
        """Tokens of a document. They are fewer than `length` where the document ends first."""
        tokens, whole = self.tokens.read(), int(self.lengths.read()[document])
        origin = int(self.offsets.read()[document]) // tokens.itemsize
        if not (0 <= start < whole and 0 <= origin <= len(tokens) - whole):
            raise bad_data(f"{self.offsets.file.path} is damaged at document {document}; copy it again")
        return tokens[origin + start : origin + min(start + length, whole)]

    def starting_at(self, chunk: int, length: int) -> NDArray[Any]:
        """Tokens from the start of a chunk on, as far as its document goes."""
        document = self.document_of(chunk)
        return self.read(document, (chunk - self.first_chunk(document)) * self.stride, length)


@dataclass(frozen=True)
class RetroCorpus:
    """Chunked text, the database that it retrieves from, and the neighbors of each chunk."""

    text: ChunkedText
    database: ChunkedText
    """What neighbors are chunks of."""
    neighbors: MappedArray
    """A row for each chunk of `text`, nearest first. A negative number is no neighbor."""
    retrieves_itself: bool
    """Whether `database` has the same documents as `text`."""

    @property
    def width(self) -> int:
        """How many neighbors are stored for each chunk."""
        return self.neighbors.length // self.text.count

    @property
    def digests(self) -> list[str]:
        return [*self.text.digests, *self.database.digests, self.neighbors.file.digest]

    def neighbors_of(self, chunk: int) -> list[int]:
        row = self.neighbors.read()[chunk * self.width : (chunk + 1) * self.width]
        if len(row) < self.width:
            raise bad_data(f"{self.text.offsets.file.path} is damaged at chunk {chunk}; copy it again")
        if row.max() >= self.database.count:
            raise bad_data(
                f"{self.neighbors.file.path} names chunk {row.max():,} of {self.database.tokens.file.path}, "
                f"which has {self.database.count:,}; use the files that were made together"
            )
        found: list[int] = row[row >= 0].tolist()
        return found


def chunks_in(lengths: NDArray[Any], chunk_size: int) -> NDArray[np.int64]:
    """How many chunks each document has. Its last may be short."""
    return -(-lengths.astype(np.int64) // chunk_size)


type TokenizedPassage = tuple[list[int], bool]
"""Tokens, and whether they end their document."""


class IndexContents(Record):
    """How much text an index holds, and in what form."""

    token_type: TokenType
    tokens: int
    documents: int
    chunks: int
    chunk_size: PositiveInt


class IndexOrigin(Record):
    """All that an index's neighbors depend on. The digests are of content, so the files may move."""

    text_digest: str
    text_field: str
    vocabulary: str
    lowercase: bool | None = None
    chunk_size: int
    neighbors: PositiveInt
    training_share: float
    """Only documents within this share of the chunks are retrieved."""
    encoder: str
    encoder_digest: str
    search: str


class IndexManifest(VersionedRecord):
    """The content of index.json, which is written last and marks the index as finished."""

    origin: IndexOrigin
    contents: IndexContents
    tokenizer: Tokenizer
    vocab_size: int
    probes: int | None = None
    recall: float | None = None
    """Both are None after an exact search."""
    missing: int = 0
    """Places in the rows of neighbors that hold none."""


def write_chunks(
    passages: Iterable[TokenizedPassage], folder: Path, token_type: TokenType, chunk_size: int
) -> IndexContents:
    """Writes the tokens and the table of documents, in constant memory.

    The table has three columns, one after the other: offsets, lengths and first chunks.
    """
    width, tokens, start, documents, chunks = np.dtype(token_type).itemsize, 0, 0, 0, 0
    with ExitStack() as stack:
        text, table = (stack.enter_context((folder / name).open("wb")) for name in (TOKENS, DOCUMENTS))
        columns = [stack.enter_context(TemporaryFile(dir=folder)) for _ in range(3)]
        for ids, ends_document in passages:
            tokens += text.write(np.array(ids, token_type).tobytes()) // width
            if ends_document and (length := tokens - start):
                for column, number in zip(columns, (start * width, length, chunks), strict=True):
                    column.write(number.to_bytes(NUMBER.itemsize, "little"))
                start, documents = tokens, documents + 1
                chunks += int(chunks_in(np.array(length), chunk_size))
        for column in columns:
            column.seek(0)
            shutil.copyfileobj(column, table)
    for name in (TOKENS, DOCUMENTS):
        atomic.sync(folder / name)
    return IndexContents(
        token_type=token_type, tokens=tokens, documents=documents, chunks=chunks, chunk_size=chunk_size
    )


def read_manifest(folder: Path) -> IndexManifest:
    try:
        return read_record(IndexManifest, folder / MANIFEST)
    except NewerRecordError as error:
        raise bad_data(f"{error}; use that one, or index the text again") from None
    except DamagedRecordError as error:
        raise bad_data(f"{error}; copy it again, or index the text") from None


def open_chunks(folder: Path, contents: IndexContents) -> ChunkedText:
    """Opens what `write_chunks` wrote."""
    text, table = MappedFile.of(folder / TOKENS), MappedFile.of(folder / DOCUMENTS)
    column_bytes = contents.documents * NUMBER.itemsize
    text.ensure_size(contents.tokens * np.dtype(contents.token_type).itemsize)
    table.ensure_size(3 * column_bytes)
    offsets, lengths, firsts = (
        MappedArray(table, NUMBER.str, contents.documents, place * column_bytes) for place in range(3)
    )
    tokens, size = MappedArray(text, contents.token_type, contents.tokens), contents.chunk_size
    return ChunkedText(tokens, offsets, lengths, firsts, contents.chunks, size, stride=size)


def open_index(folder: Path, manifest: IndexManifest) -> RetroCorpus:
    chunks, file = open_chunks(folder, manifest.contents), MappedFile.of(folder / NEIGHBORS)
    neighbors = MappedArray(file, NUMBER.str, chunks.count * manifest.origin.neighbors)
    file.ensure_size(neighbors.length * NUMBER.itemsize)
    return RetroCorpus(chunks, chunks, neighbors, retrieves_itself=True)
