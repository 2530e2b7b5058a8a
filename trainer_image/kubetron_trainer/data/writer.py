"""Writes Megatron's indexed files in constant memory. Its own builder keeps a list of every sequence."""

import shutil
import struct
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.storage import atomic

HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
MAGIC = b"MMIDIDX\0\0"
TYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float64",
    7: "float32",
    8: "uint16",
}


class Block(NamedTuple):
    """Whole documents."""

    tokens: bytes
    sequence_lengths: NDArray[np.int32]
    document_lengths: NDArray[np.int64]
    """In sequences."""


class Totals(NamedTuple):
    documents: int
    sequences: int
    tokens: int


def write_indexed(blocks: Iterable[Block], prefix: Path, dtype: str) -> Totals:
    code, width = {name: code for code, name in TYPES.items()}[dtype], np.dtype(dtype).itemsize
    documents = sequences = size = 0
    with ExitStack() as stack:
        data, index = (stack.enter_context(Path(f"{prefix}.{end}").open("wb")) for end in ("bin", "idx"))
        columns = [stack.enter_context(TemporaryFile(dir=prefix.parent)) for _ in range(3)]
        lengths, pointers, boundaries = columns
        boundaries.write(np.int64(0).tobytes())
        for block in blocks:
            sizes = block.sequence_lengths.astype(np.int64) * width
            lengths.write(block.sequence_lengths.tobytes())
            pointers.write((size + sizes.cumsum() - sizes).tobytes())
            boundaries.write((sequences + block.document_lengths.cumsum()).tobytes())
            size += data.write(block.tokens)
            sequences += len(block.sequence_lengths)
            documents += len(block.document_lengths)
        index.write(HEADER.pack(MAGIC, 1, code, sequences, documents + 1))
        for column in columns:
            column.seek(0)
            shutil.copyfileobj(column, index)
    for end in ("bin", "idx"):
        atomic.sync(Path(f"{prefix}.{end}"))
    return Totals(documents, sequences, size // width)
