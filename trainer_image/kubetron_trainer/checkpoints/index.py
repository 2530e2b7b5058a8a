"""Reads the `torch_dist` format, checks every byte that it reads, and imports no torch.

`.metadata` says where each chunk of each tensor lies: a `.distcp` file is a row of `torch.save` archives, one
for each chunk. The marker has the checksum of `.metadata`, which has that of each archive. A checkpoint from
before there were checksums has only the CRC-32 that zip gives each member of an archive.

Megatron's and torch's readers would run whatever the pickles in these files name. Here no name in a pickle is
ever imported: each that the format needs stands for plain data, and any other is damage.
"""

import gc
import io
import json
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile, ZipInfo

from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.damage import WRONG_CHECKSUM, BytesRead, DamagedContentError, checksum_of

INDEX_FILE, BACKEND_FILE = ".metadata", "metadata.json"

_COMMON_STATE = "Megatron's common state"
_BACKEND = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
# Each type by its name in torch, with that of its storage and its size in bytes.
_DTYPES = {
    "float64": ("DoubleStorage", 8),
    "float32": ("FloatStorage", 4),
    "float16": ("HalfStorage", 2),
    "bfloat16": ("BFloat16Storage", 2),
    "int64": ("LongStorage", 8),
    "int32": ("IntStorage", 4),
    "uint8": ("ByteStorage", 1),
    "bool": ("BoolStorage", 1),
}
_INDEX_CLASSES = {
    "filesystem": "_StorageInfo",
    "metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta "
    "TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    "planner": "BytesIOWriteData SavePlan TensorWriteData WriteItem WriteItemType",
}
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the padding that follow it

type Shape = tuple[int, ...]


class Archive(NamedTuple):
    """The place of one `torch.save` archive in a checkpoint."""

    file: str
    offset: int
    length: int
    checksum: int | None


class StoredChunk(NamedTuple):
    """A box of a tensor, as one rank saved it."""

    key: str
    dtype: str
    corner: Shape
    shape: Shape
    archive: Archive

    @property
    def is_optimizer_state(self) -> bool:
        return self.key.startswith("optimizer.")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of the whole model."""

    dtype: str
    shape: Shape
    chunks: list[StoredChunk]


class ChunkValues(NamedTuple):
    """A chunk's storage, and where its values lie in that, counted in values."""

    storage: memoryview
    start: int
    strides: Shape


class CheckpointIndex:
    """What a checkpoint holds, and where. It raises DamagedContentError, or OSError if the volume fails."""

    def __init__(self, checkpoint: CommittedCheckpoint) -> None:
        self.path, self._marker = checkpoint.path, checkpoint.marker
        self.tensors: dict[str, StoredTensor] = {}
        self.others: list[Archive] = []
        """Those that hold no tensor. They are checked, and never unpickled."""
        content, self._index_read = self._read_file(INDEX_FILE)
        with _as_damage(self.path, "is not the index of a checkpoint", lambda: [self._index_read]), no_gc():
            if self._marker.file_checksums:
                self._take(content)
            else:
                self._take_with_no_checksum(content)

    def chunks(self) -> Iterator[StoredChunk]:
        return (chunk for tensor in self.tensors.values() for chunk in tensor.chunks)

    def check_the_rest(self) -> None:
        """Checks all that is neither the index nor a tensor, which is about a kilobyte."""
        for archive in self.others:
            self.check_archive(archive)
        self.check_backend()

    def check_backend(self) -> None:
        content, read = self._read_file(BACKEND_FILE)
        with _as_damage(self.path, "does not name the format", lambda: [read]):
            _require(json.loads(content).items() >= _BACKEND.items(), "it is not torch_dist 1")

    def check_archive(self, archive: Archive) -> None:
        with (self.path / archive.file).open("rb") as file:
            content = self._read(file, archive, memoryview(bytearray(archive.length)), _COMMON_STATE)
        with self._parsing(archive, content, _COMMON_STATE):
            pass

    def check_chunk(self, chunk: StoredChunk) -> None:
        self.read_chunk(chunk, memoryview(bytearray(chunk.archive.length)))

    def read_chunk(self, chunk: StoredChunk, buffer: memoryview) -> ChunkValues:
        (values,) = self.read_chunks([chunk], buffer)
        return values

    def read_chunks(self, chunks: Iterable[StoredChunk], buffer: memoryview) -> Iterator[ChunkValues]:
        """Reads each chunk's archive in turn into the start of `buffer`, which its values then share.

        Parsing an archive takes longer than reading a small one. So one that matches its checksum, and
        begins as an earlier one did, gets that one's `ChunkValues`.
        """
        parsed: dict[tuple[str, Shape, int], tuple[bytes, ChunkValues]] = {}
        for name, its_chunks in groupby(chunks, lambda chunk: chunk.archive.file):
            with (self.path / name).open("rb") as file:
                for chunk in its_chunks:
                    content = self._read(file, chunk.archive, buffer, chunk.key)
                    known = parsed.get(kind := (chunk.dtype, chunk.shape, len(content)))
                    if (
                        not known
                        or chunk.archive.checksum is None
                        or bytes(content[: len(known[0])]) != known[0]
                    ):
                        known = parsed[kind] = self._parse(chunk, content)
                    yield known[1]

    def _read(self, file: io.BufferedReader, archive: Archive, buffer: memoryview, name: str) -> memoryview:
        file.seek(archive.offset)
        content = buffer[: file.readinto(buffer[: archive.length])]
        if archive.checksum is not None and archive.checksum != checksum_of(content):
            raise DamagedContentError(
                self.path, f"{WRONG_CHECKSUM} in {name}", self._evidence(archive, content)
            )
        return content

    def _parse(self, chunk: StoredChunk, content: memoryview) -> tuple[bytes, ChunkValues]:
        """The bytes before a chunk's storage, which describe it, and its values."""
        with self._parsing(chunk.archive, content, chunk.key) as members:
            description = content[members["data.pkl"]]
            dtype, name, start, shape, strides = _PlainUnpickler(description, _tensor_names()).load()
            _require((dtype, shape) == (chunk.dtype, chunk.shape), "its type or shape is not the index's")
            storage = content[place := members[f"data/{name}"]]
            last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            is_inside = min(start, *strides, 0) == 0 and last < len(storage) // _DTYPES[dtype][1]
            _require(is_inside or not prod(shape), "its values lie outside its storage")
            return bytes(content[: place.start]), ChunkValues(storage, start, strides)

    @contextmanager
    def _parsing(self, archive: Archive, content: memoryview, name: str) -> Iterator[dict[str, slice]]:
        """Gives the checked members of an archive. An error in the block is damage to that archive."""
        with _as_damage(self.path, f"is damaged in {name}", lambda: self._evidence(archive, content)):
            yield dict(_members(content, check=archive.checksum is None))

    def _evidence(self, archive: Archive, content: memoryview) -> list[BytesRead]:
        file, offset, length, checksum = archive
        read = BytesRead(file=file, offset=offset, length=length, checksum=checksum_of(content))
        # With no checksum, the index that led here may be what is damaged.
        return [read, self._index_read] if checksum is None else [read]

    def _read_file(self, name: str) -> tuple[bytes, BytesRead]:
        content = (self.path / name).read_bytes()
        read = BytesRead(file=name, offset=0, length=len(content), checksum=checksum_of(content))
        if self._marker.file_checksums and self._marker.file_checksums.get(name) != read.checksum:
            raise DamagedContentError(self.path, WRONG_CHECKSUM, [read])
        return content, read

    def _take_with_no_checksum(self, content: bytes) -> None:
        """Checks in its place that the chunks make up each tensor, and the archives each file."""
        try:
            self._take(content)
        except MemoryError:
            raise ValueError("it has an impossible length") from None
        for key, tensor in self.tensors.items():
            _require(_is_tiled(tensor), f"the chunks of {key} do not make up the tensor")
        ends: dict[str, int] = {}
        for file, offset, length, _ in sorted([*self.others, *(chunk.archive for chunk in self.chunks())]):
            _require(offset == ends.get(file, 0), f"the archives in {file} do not adjoin")
            ends[file] = offset + length
        _require(ends.items() <= self._marker.files.items(), "a file has more than its archives")

    def _take(self, content: bytes) -> None:
        metadata = _PlainUnpickler(content, _index_names()).load()
        archives = {
            (index.fqn, getattr(index, "offset", None)): self._archive(place)
            for index, place in metadata.storage_data.items()
        }
        for key, entry in metadata.state_dict_metadata.items():
            if not hasattr(entry, "chunks"):
                self.others.append(archives.pop((key, None)))
                continue
            dtype = entry.properties.dtype
            _require(dtype in _DTYPES, f"{key} has no type")
            chunks = [
                StoredChunk(key, dtype, box.offsets, box.sizes, archives[key, box.offsets])
                for box in entry.chunks
            ]
            self.tensors[key] = StoredTensor(dtype, entry.size, chunks)

    def _archive(self, place: Any) -> Archive:
        archive = Archive(place.relative_path, place.offset, place.length, getattr(place, "checksum", None))
        size = self._marker.files.get(archive.file, 0)
        _require(0 <= archive.offset < archive.offset + archive.length <= size, "a chunk is in no file")
        return archive


def _is_tiled(tensor: StoredTensor) -> bool:
    """Whether the chunks have the tensor's volume and its center, which one wrong number would upset."""

    def moments(corner: Shape, shape: Shape) -> list[int]:
        return [
            prod(shape) * arm for arm in (1, *(2 * at + size for at, size in zip(corner, shape, strict=True)))
        ]

    parts = [moments(chunk.corner, chunk.shape) for chunk in tensor.chunks]
    return list(map(sum, zip(*parts, strict=True))) == moments((0,) * len(tensor.shape), tensor.shape)


def _members(content: memoryview, *, check: bool) -> Iterator[tuple[str, slice]]:
    """The members of a zip archive, which torch does not compress, with their places in it."""
    members: list[ZipInfo] = ZipFile(_ViewFile(content)).infolist()
    for member in members:
        lengths = _ZIP_HEADER.unpack_from(content, member.header_offset)
        start = member.header_offset + _ZIP_HEADER.size + sum(lengths)
        place = slice(start, start + member.file_size)
        _require(not check or checksum_of(content[place]) == member.CRC, "its CRC-32 does not match")
        yield member.filename.partition("/")[2], place


class _ViewFile(io.RawIOBase):
    """Memory as a file. `BytesIO` would copy it."""

    def __init__(self, content: memoryview) -> None:
        self._content, self._position = content, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._content))[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        found = bytes(self._content[self._position :][: size if size >= 0 else None])
        self._position += len(found)
        return found


class _PlainUnpickler(pickle.Unpickler):
    """Unpickles with `names` in place of the classes and functions that a pickle asks for."""

    def __init__(self, content: bytes | memoryview, names: Mapping[str, object]) -> None:
        super().__init__(io.BytesIO(content))
        self._names = names

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._names:
            raise pickle.UnpicklingError(f"its pickle asks for {module}.{name}, which is never loaded")
        return self._names[f"{module}.{name}"]

    def persistent_load(self, storage: Any) -> tuple[str, str]:
        _, dtype, member, _, _ = storage
        return dtype, member


def _index_names() -> dict[str, object]:
    """Made anew for each pickle, which could set attributes of the classes."""

    class Fields:
        def __init__(self, *_: object) -> None:
            pass

    class Properties:
        def __setstate__(self, state: tuple[object, ...]) -> None:
            self.dtype = state[0]

    package = "torch.distributed.checkpoint"
    return {
        **{
            f"{package}.{module}.{name}": Fields
            for module, names in _INDEX_CLASSES.items()
            for name in names.split()
        },
        f"{package}.metadata.TensorProperties": Properties,
        **{f"torch.{dtype}": dtype for dtype in _DTYPES},
        "torch.Size": lambda sizes: tuple(map(int, sizes)),
        "torch.serialization._get_layout": lambda name: name,
    }


def _tensor_names() -> dict[str, object]:
    return {
        **{f"torch.{storage}": dtype for dtype, (storage, _) in _DTYPES.items()},
        "torch._utils._rebuild_tensor_v2": lambda storage, *layout: (*storage, *layout[:3]),
        "collections.OrderedDict": lambda: None,
    }


@contextmanager
def no_gc() -> Iterator[None]:
    """For a block that makes objects for each chunk, where Python's collector would take most of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


@contextmanager
def _as_damage(checkpoint: Path, reason: str, evidence: Callable[[], list[BytesRead]]) -> Iterator[None]:
    """For a block that parses bytes in memory. Wrong ones can make pickle and zipfile raise anything."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        detail = ascii(str(error)[:200])[1:-1] or type(error).__name__
        raise DamagedContentError(checkpoint, f"{reason} ({detail})", evidence()) from error
