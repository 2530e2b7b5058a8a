"""Documents that are cut into chunks, and the map from each chunk to its neighbors."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.retro.columns import Column
from kubetron_trainer.data.samples import bad_data


@dataclass(frozen=True)
class Chunks:
    """Chunks are numbered through the whole file. None holds tokens of two documents."""

    tokens: Column
    offsets: Column
    """Of each document in `tokens`, in bytes."""
    lengths: Column
    """Of each document, in tokens."""
    first_chunks: Column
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

    def cut(self, share: float) -> int:
        """The document whose start is nearest to that share of the chunks."""
        chunk = share * self.count
        document = self.document_of(int(chunk))
        own = self.chunks_of(document)
        return document + (own.stop - chunk < chunk - own.start)

    def read(self, document: int, start: int, length: int) -> NDArray[Any]:
        """Fewer tokens than `length`, where the document ends first."""
        tokens, whole = self.tokens.read(), int(self.lengths.read()[document])
        origin = int(self.offsets.read()[document]) // tokens.itemsize
        if not (0 <= start < whole and 0 <= origin <= len(tokens) - whole):
            raise bad_data(f"{self.offsets.file.path} is damaged at document {document}; copy it again")
        return tokens[origin + start : origin + min(start + length, whole)]

    def starting_at(self, chunk: int, length: int) -> NDArray[Any]:
        document = self.document_of(chunk)
        return self.read(document, (chunk - self.first_chunk(document)) * self.stride, length)


@dataclass(frozen=True)
class Corpus:
    text: Chunks
    database: Chunks
    """What neighbors are chunks of."""
    neighbors: Column
    """A row for each chunk of `text`, nearest first. A negative number is no neighbor."""
    retrieves_itself: bool
    """Whether `database` has the same documents as `text`."""

    @property
    def width(self) -> int:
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
    """For each document, with its last chunk perhaps short."""
    return -(-lengths.astype(np.int64) // chunk_size)
