"""Opens and checks Megatron's .bin and .idx files, and makes them from text sources.

A .bin and .idx pair: checked once by rank 0, then opened by each rank when it first reads from it.

Tokenizes each text source once, into Megatron's indexed files in the run's folder.
"""

import json
import resource
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset
from numpy.typing import NDArray

from kubetron_trainer.data.cache import OPEN_FILES, Stamp, probe
from kubetron_trainer.data.indexed_writer import HEADER, MAGIC, TYPES, Encoder, tokenize
from kubetron_trainer.data.readers import Passage, list_files, read_passages
from kubetron_trainer.data.sources import Entry
from kubetron_trainer.data.types import bad_data, without_extension
from kubetron_trainer.storage import atomic

_AGAIN = "copy or prepare both files again"

FORMAT_VERSION = 3  # part of each key: raise it when the same text would give other files


@dataclass(frozen=True)
class TokenFile:
    prefix: str
    tokens: int
    vocab_size: int
    digest: str
    """Of the content, so it stays the same when the files are only touched or moved."""
    stamp: Stamp
    has_sentences: bool
    """Whether it has more sequences than documents."""

    @property
    def dataset(self) -> IndexedDataset:
        """Hold on to it while using its arrays: they are unmapped with it."""
        return _open(self.prefix, self.stamp)

    def start_of(self, sequence: int) -> int:
        """In tokens. Like `first_from`, it touches a few pages of an index that may have billions of rows."""
        dataset = self.dataset
        if sequence == len(dataset):
            return self.tokens
        return int(dataset.index.sequence_pointers[sequence]) // int(dataset.index.dtype_size)

    def first_from(self, token: int) -> int:
        """The first sequence that starts at that token or after it."""
        return bisect_left(range(len(self.dataset)), token, key=self.start_of)

    def read(self, sequence: int, offset: int = 0, length: int | None = None) -> NDArray[np.int64]:
        dataset = self.dataset
        try:
            return self.checked(dataset.get(sequence, offset, length))
        except ValueError as error:
            raise bad_data(f"{self.prefix}.idx points outside its .bin; {_AGAIN}") from error

    def checked(self, ids: NDArray[Any]) -> NDArray[np.int64]:
        return checked_ids(ids, self.vocab_size, f"{self.prefix}.bin")


def checked_ids(ids: NDArray[Any], vocab_size: int, file: Path | str) -> NDArray[np.int64]:
    """On a GPU, a wrong id would be an assert in a kernel, or with TP a silent row of zeros."""
    is_right = (ids >= 0) & (ids < vocab_size) & (ids == np.floor(ids))
    if not is_right.all():
        raise bad_data(
            f"{file} holds the token {ids[~is_right][0]}, and the vocabulary has "
            f"{vocab_size}; check model.vocabSize and data.tokenizer against what made the file"
        )
    return ids.astype(np.int64)


def prefix_of(path: str) -> str:
    return path if Path(f"{path}.idx").exists() else without_extension(path)


def inspect(path: str, field: str, vocab_size: int) -> TokenFile:
    """Reads a few pages of each file, however large. `read` checks the other tokens as they are used."""
    prefix = prefix_of(path)
    data, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    try:
        stamp = Stamp.of(prefix)  # first, so that any change from here on is seen
        dtype, size, has_sentences = _described_by(index)
        if (found := data.stat().st_size) != size:
            raise bad_data(
                f"{field}: {data} has {found:,} bytes, and its index describes {size:,}; "
                f"it is cut short or belongs to another index, so {_AGAIN}"
            )
        probes = probe(data)
        file = TokenFile(prefix, size // dtype.itemsize, vocab_size, stamp.digest, stamp, has_sentences)
    except OSError as error:
        hint = "name a pair in that folder" if Path(path).is_dir() else "check that `volumes` mounts it"
        raise bad_data(
            f"{field}: cannot read {error.filename} ({error.strerror}); "
            f"the path must be the prefix of a .bin and an .idx file: {hint}"
        ) from error
    file.checked(np.frombuffer(probes, dtype))
    return file


def _described_by(index: Path) -> tuple[np.dtype[Any], int, bool]:
    """The type of the tokens, their size in bytes, and whether sequences outnumber documents."""
    with index.open("rb") as stream:
        magic, version, code, sequences, boundaries = HEADER.unpack(
            stream.read(HEADER.size).ljust(HEADER.size, b"\0")
        )
        if (magic, version) != (MAGIC, 1) or code not in TYPES:
            raise bad_data(f"{index} is not an index of Megatron's; make one with `kubetron data prepare`")
        size = HEADER.size + 12 * sequences + 8 * boundaries
        if index.stat().st_size < size:
            raise bad_data(f"{index} is cut short: it should have {size:,} bytes; {_AGAIN}")

        def number_before(end: int, width: int) -> int:
            stream.seek(end - width)
            return int.from_bytes(stream.read(width), "little", signed=True)

        length = number_before(HEADER.size + 4 * sequences, 4)
        pointer = number_before(HEADER.size + 12 * sequences, 8)
        dtype = np.dtype(TYPES[code])
        if not sequences or not pointer + length:
            raise bad_data(f"{index} describes no tokens; remove it from the data")
        if number_before(size, 8) != sequences:
            raise bad_data(f"{index} is damaged: its documents do not cover its sequences; {_AGAIN}")
        return dtype, pointer + length * dtype.itemsize, sequences > boundaries - 1


@lru_cache(OPEN_FILES)
def _open(prefix: str, stamp: Stamp) -> IndexedDataset:
    try:
        dataset = IndexedDataset(prefix)
        is_same = stamp.fits(prefix)
    except (OSError, AssertionError, ValueError) as error:
        raise bad_data(f"cannot open {prefix} ({error}); check that every node sees those files") from error
    if not is_same:
        raise bad_data(
            f"{prefix}.bin and .idx are not the files that this run started with; "
            "leave them unchanged while it runs, and the same on every node"
        )
    return dataset


def allow_many_open_files() -> None:
    """Each mapping holds a descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS names a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def tokenize_sources(entries: list[Entry], encoder: Encoder, text_field: str, cache: Path) -> list[TokenFile]:
    # All are opened first, so that a misspelled last path is not found after hours of tokenizing.
    opened = [_open_text(entry, text_field) for entry in entries]
    rules = [FORMAT_VERSION, encoder.tokenizer.fingerprint(), encoder.sentences]
    found = []
    with atomic.writing(cache):
        for entry, (description, passages) in zip(entries, opened, strict=True):
            folder = cache / sha256(json.dumps([*rules, description]).encode()).hexdigest()[:24]
            if not folder.exists():
                _write(passages, encoder, folder)
            file = inspect(str(folder / "tokens"), entry.field, encoder.tokenizer.size)
            found.append(replace(file, digest=(folder / "tokens.sha256").read_text(encoding="ascii")[:16]))
    return found


def _open_text(entry: Entry, text_field: str) -> tuple[object, Iterable[Passage]]:
    """What tells this text from any other, and the text, not yet read."""
    if entry.source.path is None:
        from pydoc_data.topics import topics

        passages = [Passage(topics[name]) for name in sorted(topics)]
        return passages, passages
    found, stamps = stamped_files(entry)
    return (text_field, stamps), (passage for file in found for passage in read_passages(file, text_field))


def stamped_files(entry: Entry) -> tuple[list[Path], list[tuple[str, int, int]]]:
    """A source's files, and what tells them from any others without a read."""
    try:
        found = {file: file.stat() for file in list_files(Path(entry.source.path or ""))}
    except OSError as error:
        raise bad_data(
            f"{entry.field}: cannot read {error.filename} ({error.strerror}); "
            "check the path, that `volumes` mounts it, and data.format"
        ) from error
    if not found:
        raise bad_data(f"{entry.field}: the folder {entry.source.path} has no files; check the path")
    return list(found), [(str(file), status.st_size, status.st_mtime_ns) for file, status in found.items()]


def _write(passages: Iterable[Passage], encoder: Encoder, folder: Path) -> None:
    with atomic.drafting(folder) as draft:
        draft.mkdir(parents=True)
        tokenize(passages, encoder, draft / "tokens")  # in one process, with a thread on each core
        with (draft / "tokens.bin").open("rb") as written:
            (draft / "tokens.sha256").write_text(file_digest(written, sha256).hexdigest(), encoding="ascii")
