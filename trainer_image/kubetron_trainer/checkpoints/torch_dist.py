"""Writes the files of Megatron's `torch_dist` format, which `index.py` reads.

A checkpoint may have a million chunks, so nothing here makes torch's objects for each. An archive is its
values between bytes that `torch.save` gives once for each type and shape. The index is the pickle of torch's
`Metadata`, with the entries of a tensor's chunks made as the rows of one array.
"""

import io
import os
import pickle
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject
from numpy.typing import NDArray
from torch.distributed.checkpoint import filesystem, metadata

from kubetron_trainer.checkpoints.index import BACKEND_FILE, INDEX_FILE, Shape
from kubetron_trainer.checkpoints.save_plan import Integers, PlannedTensor
from kubetron_trainer.compat.checkpointing import StorageInfo
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.damage import checksum_of, joined_checksum

_COMMON_STATE = ShardedObject("common_state", None, (1,), (0,)).unique_key  # Megatron's loader needs one
_WRITE_BYTES = 2**22
_CRC = struct.Struct("<I")


class ChunkBytes(NamedTuple):
    """A chunk's values in host memory."""

    dtype: torch.dtype
    shape: Shape
    values: memoryview


class WrittenFile(NamedTuple):
    """A file as its writer measured it. Another node's view of it may lag."""

    name: str
    size: int
    checksum: int
    archives: Integers
    """A row for each, with its offset, length and checksum."""


def write_shards(folder: Path, rank: int, chunks: Iterable[ChunkBytes]) -> WrittenFile:
    """Writes and syncs a rank's file. Rank 0's begins with Megatron's common state, which is empty."""
    path, rows, size, file_checksum = folder / f"__{rank}_0.distcp", [], 0, 0
    with path.open("wb", buffering=_WRITE_BYTES) as file:
        for parts, checksum in _archives(rank, chunks):
            length = sum(map(file.write, parts))
            rows.append((size, length, checksum))
            size, file_checksum = size + length, joined_checksum(file_checksum, checksum, length)
        file.flush()
        os.fsync(file.fileno())
    return WrittenFile(path.name, size, file_checksum, np.array(rows, np.int64))


def write_index(
    folder: Path, tensors: Sequence[PlannedTensor], files: Sequence[WrittenFile]
) -> dict[str, tuple[int, int]]:
    """Writes and syncs the index of `files`, and the format's name. Returns each one's size and checksum."""
    size = checksum = 0
    with (folder / INDEX_FILE).open("wb") as file:
        for part in pickled_index(tensors, files):
            size, checksum = size + file.write(part), checksum_of(part, checksum)
    save_config(CheckpointingConfig("torch_dist", 1), str(folder))
    for name in (INDEX_FILE, BACKEND_FILE):
        atomic.sync(folder / name)
    backend = (folder / BACKEND_FILE).read_bytes()
    return {INDEX_FILE: (size, checksum), BACKEND_FILE: (len(backend), checksum_of(backend))}


def _archives(
    rank: int, chunks: Iterable[ChunkBytes]
) -> Iterator[tuple[tuple[bytes | memoryview, ...], int]]:
    """The parts of each archive, and their checksum, for which the values are read once."""
    if rank == 0:
        torch.save([{}], common := io.BytesIO())
        yield (common.getvalue(),), checksum_of(common.getvalue())
    for dtype, shape, values in chunks:
        head, tail_parts = _envelope(dtype, shape)
        of_values = checksum_of(values)
        tail = _CRC.pack(of_values).join(tail_parts)
        checksum = checksum_of(tail, joined_checksum(checksum_of(head), of_values, len(values)))
        yield (head, values, tail), checksum


@cache
def _envelope(dtype: torch.dtype, shape: Shape) -> tuple[bytes, tuple[bytes, ...]]:
    """What `torch.save` writes before a tensor's values, and after them, cut where zip puts their CRC-32."""
    sink = _EnvelopeFile()
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), sink)  # type: ignore[arg-type]
    head, tail = map(bytes, sink.parts)
    # It is in the descriptor that follows the values, and in their entry of the central directory.
    first, second = 4, tail.rindex(b"PK\1\2", 0, tail.rindex(b"/data/0")) + 16
    return head, (tail[:first], tail[first + _CRC.size : second], tail[second + _CRC.size :])


class _EnvelopeFile(io.RawIOBase):
    """Keeps what is written before and after the place that `torch.save` leaves for the values."""

    def __init__(self) -> None:
        self.parts = [bytearray()]

    def write(self, content: memoryview) -> int:  # type: ignore[override]
        self.parts[-1] += content
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.parts.append(bytearray())
        return 0


# A stretch of a pickle: the same bytes for every chunk, or an array with a row of bytes for each.
type _Code = list[bytes | NDArray[np.uint8]]


def pickled_index(tensors: Sequence[PlannedTensor], files: Sequence[WrittenFile]) -> Iterator[bytes]:
    """The content of `.metadata`, in parts. `files` are in the order of their ranks.

    Each archive's entry has its checksum too, in an attribute that torch's reader ignores.
    """
    out = _IndexPickler()
    archives = np.concatenate([file.archives for file in files])
    names = np.array([out.place_of(file.name) for file in files])
    names = np.repeat(names, [len(file.archives) for file in files])

    def storage(numbers: Integers) -> _Code:
        offset, length, checksum = map(_integers, archives[numbers].T)
        name = _from_memo(names[numbers])
        return out.instance(StorageInfo, relative_path=name, offset=offset, length=length, checksum=checksum)

    def size(rows: Integers) -> _Code:
        sizes = (code for column in rows.T for code in _integers(column))
        return [*out.value(torch.Size), pickle.MARK, *sizes, pickle.TUPLE, pickle.TUPLE1, pickle.REDUCE]

    common = out.value(_COMMON_STATE)
    entries = [_join(common + out.value(metadata.BytesStorageMetadata(), shared=False))]
    places = [_join(out.instance(metadata.MetadataIndex, fqn=common) + storage(np.array([0])))]
    for (key, dtype, shape), numbers, corners, shapes in tensors:
        chunk = out.instance(metadata.ChunkStorageMetadata, offsets=size(corners), sizes=size(shapes))
        entry = out.instance(
            metadata.TensorStorageMetadata,
            properties=out.value(metadata.TensorProperties(dtype), shared=False),
            size=size(np.array([shape], np.int64)),
            chunks=[pickle.MARK, _join(chunk), pickle.LIST],
        )
        entries.append(_join(out.value(key) + entry))
        index = out.instance(metadata.MetadataIndex, fqn=out.value(key), offset=size(corners))
        places.append(_join(index + storage(numbers + 1)))  # the common state is before the first chunk
    whole = out.instance(
        metadata.Metadata,
        state_dict_metadata=[pickle.MARK, *entries, pickle.DICT],
        storage_data=[pickle.MARK, *places, pickle.DICT],
        version=out.value(filesystem.CURRENT_DCP_VERSION),
    )
    yield pickle.PROTO + bytes([out.PROTOCOL]) + b"".join(out.memo)
    yield from (part for part in whole if isinstance(part, bytes))
    yield pickle.STOP


class _IndexPickler:
    """Makes the opcodes for objects, and a memo of the classes and names that they share."""

    PROTOCOL = 2  # later ones have frames, and number the memo by themselves
    _FIRST_PLACE = 256  # those before it are for the parts that `pickle` makes

    def __init__(self) -> None:
        self.memo: list[bytes] = []
        self._places: dict[object, int] = {}

    def value(self, value: object, *, shared: bool = True) -> _Code:
        if not shared:
            return [pickle.dumps(value, self.PROTOCOL)[2:-1]]
        return [pickle.LONG_BINGET + struct.pack("<I", self.place_of(value))]

    def place_of(self, value: object) -> int:
        if value not in self._places:
            self._places[value] = place = self._FIRST_PLACE + len(self._places)
            put = pickle.LONG_BINPUT + struct.pack("<I", place) + pickle.POP
            self.memo.append(_join(self.value(value, shared=False)) + put)
        return self._places[value]

    def instance(self, kind: type, **attributes: _Code) -> _Code:
        state = [code for name, value in attributes.items() for code in self.value(name) + value]
        new = [*self.value(kind), pickle.EMPTY_TUPLE, pickle.NEWOBJ]
        return [*new, pickle.MARK, *state, pickle.DICT, pickle.BUILD]


def _integers(values: Integers) -> _Code:
    if values.max() < 2**31:
        return [pickle.BININT, _bytes_of(values, "<i4")]
    return [pickle.LONG1, bytes([8]), _bytes_of(values, "<i8")]


def _from_memo(places: Integers) -> _Code:
    return [pickle.LONG_BINGET, _bytes_of(places, "<u4")]


def _bytes_of(values: Integers, dtype: str) -> NDArray[np.uint8]:
    return values.astype(dtype)[:, None].view(np.uint8)


def _join(code: _Code) -> bytes:
    """The opcodes of one chunk after those of another."""
    count = max(1 if isinstance(part, bytes) else len(part) for part in code)
    row = b"".join(part if isinstance(part, bytes) else part[0].tobytes() for part in code)
    rows, at = np.tile(np.frombuffer(row, np.uint8), (count, 1)), 0
    for part in code:
        if isinstance(part, bytes):
            at += len(part)
        else:
            rows[:, at : at + part.shape[1]] = part
            at += part.shape[1]
    return rows.tobytes()
