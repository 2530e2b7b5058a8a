"""Reads NeMo 1's retrieval data sets (`retmmap`) and KNN maps."""

import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed import prefix_of
from kubetron_trainer.data.indexed_writer import TYPES
from kubetron_trainer.families.retro.index import ChunkedText, MappedArray, MappedFile, RetroCorpus

# Magic, version, stride, type, documents, chunk size, chunks, and whether it is a retrieval set.
SET_HEADER, SET_MAGIC = struct.Struct("<9sIIBQQQ?"), b"MMIDRET\0\0"
# Magic, version, neighbors, chunks, and the first chunk, which NeMo 1.11 and earlier leave out.
MAP_HEADER, MAP_MAGIC = struct.Struct("<9sQQQQ"), b"KNNRETM\0\0"
TOKEN_TYPES = TYPES | {7: "float64"}
COMPARED_DOCUMENTS = 64


def open_nemo(path: str, knn_map: str, retrieval_set: str) -> RetroCorpus:
    """Opens a data set with its KNN map and the retrieval set that the map points into."""
    (text, _), (database, is_retrieval_set) = _open_set(path), _open_set(retrieval_set)
    if not is_retrieval_set:
        raise bad_data(f"{retrieval_set} is not a retrieval set; give one that was made with --retrieval-db")
    # The files do not name it, but a whole chunk of it follows each document of a retrieval set.
    padding = int(database.tokens.read()[-1])
    if (last := int(text.tokens.read()[-1])) != padding:  # NeMo pads even a document of whole chunks
        raise bad_data(
            f"{path} is padded with token {last}, and {retrieval_set} with {padding}; "
            "make both with one tokenizer"
        )
    text, database = replace(text, padding=padding), replace(database, padding=padding)
    return RetroCorpus(text, database, _open_map(Path(knn_map), text), _have_same_documents(text, database))


def _header(path: Path, layout: struct.Struct) -> tuple[Any, ...]:
    with path.open("rb") as stream:
        return layout.unpack(stream.read(layout.size).ljust(layout.size, b"\0"))


def _open_set(path: str) -> tuple[ChunkedText, bool]:
    """The chunks of a data set, and whether it is a retrieval set."""
    index, data = (MappedFile.of(Path(f"{prefix_of(path)}.{end}")) for end in ("idx", "bin"))
    magic, version, stride, code, documents, size, count, is_retrieval_set = _header(index.path, SET_HEADER)
    if (magic, version) != (SET_MAGIC, 1) or code not in TOKEN_TYPES or not size or size % (stride or size):
        raise bad_data(
            f"{index.path} is not a RETRO data set of NeMo 1; give one made with --dataset-impl retmmap"
        )
    index.ensure_size(SET_HEADER.size + 20 * documents + 8 * count)
    if not count or not documents:
        raise bad_data(f"{index.path} describes no tokens; remove it from the data")
    lengths = MappedArray(index, "<i4", documents, SET_HEADER.size)
    offsets, firsts = (
        MappedArray(index, "<i8", documents, SET_HEADER.size + at * documents) for at in (4, 12)
    )
    width = np.dtype(TOKEN_TYPES[code]).itemsize
    data.ensure_size(int(offsets.read()[-1]) + (int(lengths.read()[-1]) + size * is_retrieval_set) * width)
    tokens = MappedArray(data, TOKEN_TYPES[code], data.size // width)
    # Before NeMo had strides, those four bytes were the upper half of the version.
    return ChunkedText(tokens, offsets, lengths, firsts, count, size, stride or size), is_retrieval_set


def _open_map(path: Path, text: ChunkedText) -> MappedArray:
    file = MappedFile.of(path)
    magic, version, width, count, first = _header(path, MAP_HEADER)
    if (magic, version) != (MAP_MAGIC, 1) or not width:
        raise bad_data(f"{path} is not a KNN map of NeMo 1; give the output of build_knn_map_index.py")
    offset = MAP_HEADER.size
    if file.size == offset - 8 + 8 * width * count:
        offset, first = offset - 8, 0
    file.ensure_size(offset + 8 * width * count)
    if (first, count) != (0, text.count):
        raise bad_data(
            f"{path} maps {count:,} chunks from chunk {first:,}, and {text.tokens.file.path} has "
            f"{text.count:,}; give the map of that data set, with all its shards merged"
        )
    return MappedArray(file, "<i8", width * count, offset)


def _have_same_documents(one: ChunkedText, other: ChunkedText) -> bool:
    if one.documents != other.documents:
        return False
    some = np.linspace(0, one.documents - 1, COMPARED_DOCUMENTS).astype(int).tolist()
    return all(
        np.array_equal(one.read(at, 0, 16 * one.size), other.read(at, 0, 16 * one.size)) for at in some
    )
