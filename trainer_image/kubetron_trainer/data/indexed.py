"""Reads Megatron's indexed files: a .bin of tokens, and an .idx of its sequences and documents.

Rank 0 checks a pair once, and each rank opens it when it first reads from it.

The `repr` of `TokenFile` and of `TokenRange` is hashed into the names of cached indices. With another name
for either class or for a field, or another field, running jobs would build them all again.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset
from numpy.typing import NDArray

from kubetron_trainer.data.cache import OPEN_FILES, Stamp, sample_pages
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed_writer import HEADER, MAGIC, TYPES, without_extension

_COPY_AGAIN = "copy or prepare both files again"


@dataclass(frozen=True)
class TokenFile:
    """A .bin and .idx pair that has been checked. Keep its name and its fields: its `repr` is hashed."""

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
        """Megatron's reader. Hold on to it while using its arrays: they are unmapped with it."""
        return _open(self.prefix, self.stamp)

    def start_of(self, sequence: int) -> int:
        """The token at which a sequence starts. It reads one of an index's perhaps billions of rows."""
        dataset = self.dataset
        if sequence == len(dataset):
            return self.tokens
        return int(dataset.index.sequence_pointers[sequence]) // int(dataset.index.dtype_size)

    def first_from(self, token: int) -> int:
        """The first sequence that starts at that token or after it. It touches only a few pages."""
        return bisect_left(range(len(self.dataset)), token, key=self.start_of)

    def read(self, sequence: int, offset: int = 0, length: int | None = None) -> NDArray[np.int64]:
        dataset = self.dataset
        try:
            return self.checked(dataset.get(sequence, offset, length))
        except ValueError as error:
            raise bad_data(f"{self.prefix}.idx points outside its .bin; {_COPY_AGAIN}") from error

    def checked(self, ids: NDArray[Any]) -> NDArray[np.int64]:
        return checked_ids(ids, self.vocab_size, f"{self.prefix}.bin")


@dataclass(frozen=True)
class TokenRange:
    """The documents between two tokens of a file, with those at the ends cut to fit.

    Megatron splits by documents, which would leave a single text file, or a few long ones, unsplit.
    Keep its name and its fields: its `repr` is hashed.
    """

    file: TokenFile
    start: int
    end: int

    @cached_property
    def sequences(self) -> range:
        return range(self.file.first_from(self.start + 1) - 1, self.file.first_from(self.end))

    def lengths(self) -> NDArray[np.int32]:
        dataset, first, stop = self.file.dataset, self.sequences.start, self.sequences.stop
        lengths: NDArray[np.int32] = dataset.sequence_lengths[first:stop].copy()
        lengths[0] -= self.start - self.file.start_of(first)
        lengths[-1] -= self.file.start_of(stop) - self.end
        if lengths.min() < 0 or lengths.sum(dtype=np.int64) != self.end - self.start:
            raise bad_data(f"{self.file.prefix}.idx is damaged: its lengths and offsets disagree; replace it")
        return lengths

    def get(self, document: int, offset: int, length: int | None) -> NDArray[np.int64]:
        """Tokens of one document. Megatron's GPTDataset calls it, as it would an IndexedDataset's."""
        sequence = self.sequences[document]
        origin = self.file.start_of(sequence)
        start = max(origin, self.start) + offset
        if length is None:
            length = min(self.file.start_of(sequence + 1), self.end) - start
        return self.file.read(sequence, start - origin, int(length))


def checked_ids(ids: NDArray[Any], vocab_size: int, file: Path | str) -> NDArray[np.int64]:
    """The ids, if all are in the vocabulary.

    On a GPU, a wrong id would be an assert in a kernel, or with TP a silent row of zeros.
    """
    is_right = (ids >= 0) & (ids < vocab_size) & (ids == np.floor(ids))
    if not is_right.all():
        raise bad_data(
            f"{file} holds the token {ids[~is_right][0]}, and the vocabulary has "
            f"{vocab_size}; check model.vocabSize and data.tokenizer against what made the file"
        )
    return ids.astype(np.int64)


def prefix_of(path: str) -> str:
    """The prefix of the pair that `path` names. A prefix may itself end in .bin or .idx."""
    return path if Path(f"{path}.idx").exists() else without_extension(path)


def pair_of(path: str) -> list[Path]:
    return [Path(f"{prefix_of(path)}.{end}") for end in ("bin", "idx")]


def open_token_file(path: str, field: str, vocab_size: int) -> TokenFile:
    """Checks a pair by a few pages of each file. `TokenFile.read` checks other tokens as they are used."""
    prefix = prefix_of(path)
    data, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    try:
        stamp = Stamp.of(prefix)  # first, so that any change from here on is seen
        dtype, size, has_sentences = _read_index(index)
        if (found := data.stat().st_size) != size:
            raise bad_data(
                f"{field}: {data} has {found:,} bytes, and its index describes {size:,}; "
                f"it is cut short or belongs to another index, so {_COPY_AGAIN}"
            )
        pages = sample_pages(data)
        file = TokenFile(prefix, size // dtype.itemsize, vocab_size, stamp.digest, stamp, has_sentences)
    except OSError as error:
        hint = "name a pair in that folder" if Path(path).is_dir() else "check that `volumes` mounts it"
        raise bad_data(
            f"{field}: cannot read {error.filename} ({error.strerror}); "
            f"the path must be the prefix of a .bin and an .idx file: {hint}"
        ) from error
    file.checked(np.frombuffer(pages, dtype))
    return file


def _read_index(index: Path) -> tuple[np.dtype[Any], int, bool]:
    """The type of the tokens, their size in bytes, and whether sequences outnumber documents."""
    with index.open("rb") as stream:
        magic, version, code, sequences, boundaries = HEADER.unpack(
            stream.read(HEADER.size).ljust(HEADER.size, b"\0")
        )
        if (magic, version) != (MAGIC, 1) or code not in TYPES:
            raise bad_data(f"{index} is not an index of Megatron's; make one with `kubetron data prepare`")
        size = HEADER.size + 12 * sequences + 8 * boundaries
        if index.stat().st_size < size:
            raise bad_data(f"{index} is cut short: it should have {size:,} bytes; {_COPY_AGAIN}")

        def number_before(end: int, width: int) -> int:
            stream.seek(end - width)
            return int.from_bytes(stream.read(width), "little", signed=True)

        length = number_before(HEADER.size + 4 * sequences, 4)
        pointer = number_before(HEADER.size + 12 * sequences, 8)
        dtype = np.dtype(TYPES[code])
        if not sequences or not pointer + length:
            raise bad_data(f"{index} describes no tokens; remove it from the data")
        if number_before(size, 8) != sequences:
            raise bad_data(f"{index} is damaged: its documents do not cover its sequences; {_COPY_AGAIN}")
        return dtype, pointer + length * dtype.itemsize, sequences > boundaries - 1


@lru_cache(OPEN_FILES)
def _open(prefix: str, stamp: Stamp) -> IndexedDataset:
    try:
        dataset = IndexedDataset(prefix)
        is_same = stamp.matches(prefix)
    except (OSError, AssertionError, ValueError) as error:
        raise bad_data(f"cannot open {prefix} ({error}); check that every node sees those files") from error
    if not is_same:
        raise bad_data(
            f"{prefix}.bin and .idx are not the files that this run started with; "
            "leave them unchanged while it runs, and the same on every node"
        )
    return dataset
