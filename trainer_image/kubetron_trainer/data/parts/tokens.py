"""Tokenizes sources into their folders of a cache, in parts that are kept until the source is whole.

A source is divided into pieces: several small files, one file, or a share of a large one. A piece is written
as numbered chunks, which are all that a kill can lose. A file that cannot be read from its middle, such as a
compressed one, is one long piece, whose processes each parse all of it and tokenize different chunks. At the
end the chunks are joined in order, so the result is that of one process that reads from start to end.
"""

import json
import shutil
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from math import ceil
from pathlib import Path
from typing import Any, ClassVar, Self
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from kubetron.report import Activity, Cause, Record
from kubetron_trainer import hub
from kubetron_trainer.contract import StageListener, WorkerContext
from kubetron_trainer.data.counts import LeftOut
from kubetron_trainer.data.parts.digests import BYTES_A_SECOND, FileVersion, content_digests
from kubetron_trainer.data.parts.tasks import FileTask, SharedTask, claim, is_claimed, share
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.readers.pieces import WHOLE_FILE, FileShare, can_be_divided
from kubetron_trainer.data.readers.remote import RemoteFile
from kubetron_trainer.data.readers.source import READER_VERSION
from kubetron_trainer.data.readers.streams import Advance
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.tokenizer.bulk import DisagreementError
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic

PARTS_VERSION = 1  # raise it when a source would be divided otherwise, or a chunk would hold something else
PIECE_SECONDS = 3
MOST_PIECES = 4096  # of a source's bytes; larger pieces have more chunks
CHUNK_BATCHES = 16
MOST_READERS = 8  # of one piece. Each parses all of it, so more would gain little
_LIBRARY_ONLY = "library-only"

type Arrays = Sequence[NDArray[Any]]


class PartEncoder[B](ABC):
    """How one format's sources become tokens. `B` is a batch. Each worker process gets a copy."""

    bytes_a_second: ClassVar[float]
    """About what one core tokenizes."""
    tokenizer: TextTokenizer

    @abstractmethod
    def settings(self) -> list[object]:
        """All but the files that decides a source's folder."""

    @abstractmethod
    def batches(self, reader: SourceReader, advance: Advance) -> Generator[B]: ...

    @abstractmethod
    def encode(self, batch: B) -> Arrays:
        """The tokens of a batch. They do not depend on where the batches were cut."""

    @abstractmethod
    def write(self, blocks: Iterable[Arrays], source: SourceReader, folder: Path) -> None:
        """Makes a source's folder from all of its batches. `source` has its counts."""

    def distrust(self) -> None:
        """Does without whatever has raised a DisagreementError."""
        return


@dataclass(frozen=True)
class TokenCache:
    """Where sources' tokens are kept: in the run's own folder, or in one that runs share."""

    own: Path
    shared: Path | None
    stage: StageListener | None

    @classmethod
    def of(cls, ctx: WorkerContext) -> Self:
        return cls(
            ctx.run_dir.data_cache.absolute(), hub.shared_tokens_for(ctx.run_dir, ctx.recipe), ctx.stage
        )

    def digests(
        self, sources: Iterable[Sequence[FileVersion]], wanted: Collection[FileVersion]
    ) -> dict[FileVersion, str]:
        """The digest of at least each `wanted` file of the sources."""
        return content_digests(sources, wanted, self.shared or self.own, self.stage)

    def folders_of(
        self, sources: list[SourceReader], settings: list[object], tokenizer: TextTokenizer
    ) -> list[Path]:
        """Each source's folder, which may not exist yet.

        In the run's own, files are known by their names and times. Two runs may mount other files under
        those, so in a shared one they are known by their content.
        """
        folders = [self.own / name_of([*settings, source.identity]) for source in sources]
        if not self.shared:
            return folders
        absent = [at for at, source in enumerate(sources) if source.files and not folders[at].exists()]
        versions = {at: _versions_of(sources[at]) for at in absent}
        local = [list(each.values()) for each in versions.values()]
        digests = self.digests(local, {each for some in local for each in some})
        # The rules do not say which tokens have a role, though that decides what text may spell.
        roles = [sorted(tokenizer.special_tokens.items()), tokenizer.start_of_document, tokenizer.size]
        for at in absent:
            # A name may decide a file's format, and an object without an ETag cannot be told from another.
            content = [
                (*file.stored, file.stored.version or str(self.own))
                if isinstance(file, RemoteFile)
                else (file.name, versions[at][file].size, digests[versions[at][file]])
                for file in sources[at].files
            ]
            folders[at] = self.shared / name_of([*settings, roles, READER_VERSION, content])
        return folders

    def tokenize(self, sources: list[SourceReader], encoder: PartEncoder[Any]) -> list[Path]:
        """The folder of each source's tokens, which are made unless they are there."""
        with atomic.writing(self.shared or self.own):
            versions = list(map(_versions_of, sources))  # before the digests, which must be of no later ones
            folders = self.folders_of(sources, encoder.settings(), encoder.tokenizer)
            found = zip(folders, sources, versions, strict=True)
            jobs = {each[0]: _SourceJob(*each, encoder) for each in found if not each[0].exists()}.values()
            for job in jobs:
                job.work.mkdir(parents=True, exist_ok=True)
            pieces = [piece for job in jobs for piece in job.pieces]
            while not all(piece.is_done() for piece in pieces):  # twice after a disagreement
                share(pieces, Activity.PREPARING_DATA, self.stage)
            share([job.joining() for job in jobs], Activity.SAVING, self.stage)
            for folder in folders:
                shutil.rmtree(_work_folder(folder), ignore_errors=True)  # which a kill may have left
        if self.stage:
            self.stage.after_tokenizing()
        return folders


def name_of(key: list[object]) -> str:
    """The name of the folder that holds what `key` stands for."""
    return sha256(json.dumps(key).encode()).hexdigest()[:24]


def _versions_of(source: SourceReader) -> dict[Path, FileVersion]:
    """Those that were listed, since the listing's sizes decide the pieces."""
    return {
        file: FileVersion.of(file)._replace(size=size, written=int(time))
        for file, (_, size, time) in zip(source.files, source.stamps, strict=True)
        if isinstance(file, Path)
    }


def _work_folder(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.parts-{PARTS_VERSION}")


class _PieceEnd(Record):
    """What is known of a piece once it has been read to its end."""

    chunks: int
    records: int
    left_out: Counter[LeftOut]
    has_text: bool


@dataclass
class _SourceJob:
    """One source on its way to its folder."""

    folder: Path
    source: SourceReader
    versions: dict[Path, FileVersion]
    encoder: PartEncoder[Any]

    @property
    def work(self) -> Path:
        return _work_folder(self.folder)

    @property
    def parts(self) -> Path:
        """Once fastokens is found wanting, no chunk that it may have made counts."""
        return self.work / _LIBRARY_ONLY if (self.work / _LIBRARY_ONLY).exists() else self.work

    @cached_property
    def pieces(self) -> list["_Piece"]:
        """They depend on nothing but what the folder's name does."""
        usual = max(PIECE_SECONDS * self.encoder.bytes_a_second, self.source.size / MOST_PIECES)
        pieces: list[_Piece] = []
        for at, (file, (_, size, _)) in enumerate(zip(self.source.files, self.source.stamps, strict=True)):
            if size > usual:
                count = ceil(size / usual) if can_be_divided(file) else 1
                for index in range(count):
                    one = FileShare(index, count)
                    pieces.append(_Piece(self, len(pieces), [at], size // count, one, MOST_READERS))
            elif pieces and pieces[-1].size + size <= usual and pieces[-1].most_processes == 1:
                pieces[-1].files.append(at)
                pieces[-1].size += size
            else:
                pieces.append(_Piece(self, len(pieces), [at], size))
        return pieces or [_Piece(self, 0, [], 0)]

    def joining(self) -> SharedTask:
        return FileTask(self.folder, self._join, self.source.size, BYTES_A_SECOND)

    def _join(self) -> None:
        share(self.pieces, Activity.PREPARING_DATA, None)  # none is left, but for a late disagreement
        parts, source = self.parts, self.source
        ends = [
            _PieceEnd.model_validate_json((parts / f"{each.number}.json").read_bytes())
            for each in self.pieces
        ]
        source.counts.records = sum(end.records for end in ends)
        source.counts.left_out = sum((end.left_out for end in ends), Counter())
        source.has_text = any(end.has_text for end in ends)
        chunks = (parts / f"{piece}.{chunk}" for piece, end in enumerate(ends) for chunk in range(end.chunks))
        for earlier in self.work.glob("joined-*"):  # of a process that was killed
            with suppress(OSError):
                atomic.discard(earlier)
        draft = self.work / f"joined-{uuid4().hex}"
        self.encoder.write((block for chunk in chunks for block in _blocks_in(chunk)), source, draft)
        atomic.publish(draft, self.folder, replace=False)
        shutil.rmtree(self.work, ignore_errors=True)


@dataclass
class _Piece(SharedTask):
    """Some files of a source, or a share of one."""

    job: _SourceJob = field(repr=False)
    number: int
    files: list[int]
    size: int
    share: FileShare = WHOLE_FILE
    most_processes: int = 1

    def seconds(self) -> float:
        return self.size / self.job.encoder.bytes_a_second

    def is_done(self) -> bool:
        return self.job.folder.exists() or self._missing(self.job.parts) == []

    def attempt(self, process: int, advance: Advance) -> bool:
        parts = self.job.parts
        if (missing := self._missing(parts)) is not None and all(
            is_claimed(_claim_of(each)) for each in missing
        ):
            return False
        with claim(parts / f"{self.number}.reader-{process}") as is_ours:
            if not is_ours:
                return False
            try:
                self._tokenize(parts, self.share, advance)
            except DisagreementError:
                print(
                    "fastokens differs from the tokenizers library on this text; starting again without it",
                    file=sys.stderr,
                )
                (self.job.work / _LIBRARY_ONLY).mkdir(exist_ok=True)
            except TrainingError as error:
                if self.share.number and error.cause is Cause.BAD_DATA:  # again, to name the right line
                    self._tokenize(parts, self.share._replace(counts_lines=True), lambda count: None)
                raise
        return True

    def _missing(self, parts: Path) -> list[Path] | None:
        """The chunks that are not written yet, or None while their number is unknown."""
        try:
            end = _PieceEnd.model_validate_json((parts / f"{self.number}.json").read_bytes())
        except FileNotFoundError:
            return None
        return [
            path for chunk in range(end.chunks) if not (path := parts / f"{self.number}.{chunk}").exists()
        ]

    def _tokenize(self, parts: Path, share: FileShare, advance: Advance) -> None:
        reader, encoder, chunks = self.job.source.part(self.files, share), self.job.encoder, 0
        if parts != self.job.work:
            encoder.distrust()
        with closing(encoder.batches(reader, advance)) as batches:
            for number, some in groupby(enumerate(batches), lambda each: each[0] // CHUNK_BATCHES):
                chunk, chunks = parts / f"{self.number}.{number}", number + 1
                if chunk.exists():
                    if self.is_done():
                        return
                    continue
                with claim(_claim_of(chunk)) as is_ours:
                    if is_ours:
                        with atomic.drafting(chunk, replace=False) as draft:
                            _save((encoder.encode(batch) for _, batch in some), draft)
                            self._ensure_current(reader)
        self._ensure_current(reader)
        counts = reader.counts
        end = _PieceEnd(
            chunks=chunks, records=counts.records, left_out=counts.left_out, has_text=reader.has_text
        )
        with atomic.drafting(parts / f"{self.number}.json", replace=False) as draft:
            draft.write_text(end.model_dump_json(), encoding="utf-8")

    def _ensure_current(self, reader: SourceReader) -> None:
        for file in reader.files:
            if isinstance(file, Path):
                self.job.versions[file].ensure_current()


def _claim_of(chunk: Path) -> Path:
    return chunk.with_name(f"{chunk.name}.claim")


def _save(blocks: Iterable[Arrays], path: Path) -> None:
    with path.open("wb") as file:
        for block in blocks:
            for array in (np.array(len(block)), *block):
                np.save(file, array)


def _blocks_in(path: Path) -> Iterator[Arrays]:
    with path.open("rb") as file:
        size = path.stat().st_size
        while file.tell() < size:
            yield [np.load(file) for _ in range(int(np.load(file)))]
