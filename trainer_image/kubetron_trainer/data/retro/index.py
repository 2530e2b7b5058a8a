"""The folder that `kubetron data retro-index` writes."""

import json
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from kubetron.recipe.schema.data import Tokenizer
from kubetron.report import Record
from kubetron_trainer.data.retro.chunks import Chunks, Corpus, chunks_in
from kubetron_trainer.data.retro.columns import Column, MappedFile
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.storage import atomic

FORMAT_VERSION = 1
MANIFEST, TOKENS, DOCUMENTS, NEIGHBORS = "index.json", "tokens.bin", "documents.bin", "neighbors.bin"
NUMBER = np.dtype("<i8")

type TokenType = Literal["uint16", "int32"]
type Piece = tuple[list[int], bool]
"""Tokens, and whether they end their document."""


class Contents(Record):
    token_type: TokenType
    tokens: int
    documents: int
    chunks: int
    chunk_size: PositiveInt


class Origin(Record):
    """All that the neighbors depend on. The digests are of content, so the files may move."""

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


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    origin: Origin
    contents: Contents
    tokenizer: Tokenizer
    vocab_size: int
    probes: int | None = None
    recall: float | None = None
    """Both are None after an exact search."""
    missing: int = 0
    """Places in the rows of neighbors that hold none."""


def write_chunks(pieces: Iterable[Piece], folder: Path, token_type: TokenType, chunk_size: int) -> Contents:
    """In constant memory. The table of documents has three columns, one after the other."""
    width, tokens, start, documents, chunks = np.dtype(token_type).itemsize, 0, 0, 0, 0
    with ExitStack() as stack:
        text, table = (stack.enter_context((folder / name).open("wb")) for name in (TOKENS, DOCUMENTS))
        columns = [stack.enter_context(TemporaryFile(dir=folder)) for _ in range(3)]
        for ids, ends_document in pieces:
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
    return Contents(
        token_type=token_type, tokens=tokens, documents=documents, chunks=chunks, chunk_size=chunk_size
    )


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        values = json.loads(path.read_bytes())
        if values["formatVersion"] > FORMAT_VERSION:
            raise bad_data(f"{path} was written by a newer Kubetron; use that one, or index the text again")
        return Manifest.model_validate(values)
    except (ValueError, KeyError, TypeError):
        raise bad_data(f"{path} is damaged or not Kubetron's; copy it again, or index the text") from None


def open_chunks(folder: Path, contents: Contents) -> Chunks:
    text, table = MappedFile.of(folder / TOKENS), MappedFile.of(folder / DOCUMENTS)
    column_bytes = contents.documents * NUMBER.itemsize
    text.ensure_size(contents.tokens * np.dtype(contents.token_type).itemsize)
    table.ensure_size(3 * column_bytes)
    offsets, lengths, firsts = (
        Column(table, NUMBER.str, contents.documents, place * column_bytes) for place in range(3)
    )
    tokens, size = Column(text, contents.token_type, contents.tokens), contents.chunk_size
    return Chunks(tokens, offsets, lengths, firsts, contents.chunks, size, stride=size)


def open_index(folder: Path, manifest: Manifest) -> Corpus:
    chunks, file = open_chunks(folder, manifest.contents), MappedFile.of(folder / NEIGHBORS)
    neighbors = Column(file, NUMBER.str, chunks.count * manifest.origin.neighbors)
    file.ensure_size(neighbors.length * NUMBER.itemsize)
    return Corpus(chunks, chunks, neighbors, retrieves_itself=True)
