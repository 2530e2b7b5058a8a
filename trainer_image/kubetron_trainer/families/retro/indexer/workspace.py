"""The index's output folder, whose unfinished work survives an interruption.

Unfinished work lies in a hidden folder, and an index counts once it has its manifest. A long stage writes its
file block by block, with a row for each chunk, and reports its progress.
"""

import fcntl
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from rich.console import Console
from rich.progress import Progress

from kubetron.report import Cause
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.families.retro import index
from kubetron_trainer.families.retro.index import MANIFEST, IndexManifest, IndexOrigin
from kubetron_trainer.storage import atomic

WORK, LOCK = ".work", ".lock"
ORIGIN = "origin-1.json"  # raise the number when the other files of unfinished work change
OPTIONS = {
    "text_digest": "the text of the inputs",
    "vocabulary": "the tokenizer",
    "lowercase": "--lowercase or --cased",
    "training_share": "--split",
    "encoder_digest": "the encoder's weights",
}

BLOCK = 512
SAVE_SECONDS = 2

LINE_SECONDS = 30


class WorkspaceBusyError(TrainingError):
    """Another process has the output folder."""


@contextmanager
def lock_workspace(output: Path) -> Iterator["IndexWorkspace"]:
    """Opens the output folder for this command alone."""
    output.mkdir(parents=True, exist_ok=True)
    is_ours = (output / LOCK).exists() or (output / MANIFEST).exists()
    if not is_ours and any(path.name != "lost+found" for path in output.iterdir()):
        raise bad_data(f"{output} holds other files; give --output a new or empty folder")
    with (output / LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another command is writing {output}; wait for it, or end it"
            raise WorkspaceBusyError(Cause.BAD_DATA, message) from None
        yield IndexWorkspace(output)


@dataclass(frozen=True)
class IndexWorkspace:
    """An output folder, with the unfinished work in it."""

    output: Path

    @property
    def work(self) -> Path:
        return self.output / WORK

    def neighbors(self, probes: int | None) -> Path:
        return self.work / f"neighbors-{probes or 'exact'}.bin"

    def begin(self, origin: IndexOrigin, probes: int, overwrite: bool) -> IndexManifest | None:
        """Readies the work for this origin. Gives the manifest of the index if no work is left."""
        if (unfinished := self._unfinished()) == origin:
            return self.publish() if (self.work / MANIFEST).exists() else None
        # Work that has embedded nothing is not worth a refusal, as after a bad record in an input.
        if unfinished and not overwrite and any(self.work.glob("*.done")):
            raise self._refusal("unfinished work", _differences(unfinished, origin))
        if (self.output / MANIFEST).exists() and not overwrite:
            manifest = index.read_manifest(self.output)
            changed = _differences(manifest.origin, origin)
            if manifest.probes not in (None, probes):
                changed.append(f"--probes, which was {manifest.probes}")
            if changed:
                raise self._refusal("an index", changed)
            index.open_index(self.output, manifest)
            self.discard()
            return manifest
        self.discard()
        self.work.mkdir(exist_ok=True)
        atomic.write_atomically(self.work / ORIGIN, origin.model_dump_json())
        return None

    def publish(self) -> IndexManifest:
        """Moves the finished work into the output. It can be cut off anywhere and called again."""
        manifest = index.read_manifest(self.work)
        (self.output / MANIFEST).unlink(missing_ok=True)  # first gone and last back, so no mix is ever valid
        atomic.sync(self.output)
        sources = {name: self.work / name for name in (index.TOKENS, index.DOCUMENTS)}
        for name, source in (sources | {index.NEIGHBORS: self.neighbors(manifest.probes)}).items():
            if source.exists():
                atomic.publish(source, self.output / name)
        index.open_index(self.output, manifest)
        atomic.write_atomically(
            self.output / MANIFEST, manifest.model_dump_json(indent=1, by_alias=True, exclude_none=True)
        )
        self.discard()
        return manifest

    def discard(self) -> None:
        (self.work / ORIGIN).unlink(missing_ok=True)  # first, so that half of the rest is never resumed
        shutil.rmtree(self.work, ignore_errors=True)  # NFS keeps a file that is still mapped

    def _unfinished(self) -> IndexOrigin | None:
        try:
            return IndexOrigin.model_validate_json((self.work / ORIGIN).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def _refusal(self, what: str, changed: list[str]) -> Exception:
        return bad_data(
            f"{self.output} holds {what} that differs in {' and '.join(changed)}; "
            "restore that, choose another --output, or pass --overwrite"
        )


def _differences(before: IndexOrigin, now: IndexOrigin) -> list[str]:
    return [
        OPTIONS.get(name) or f"--{name.replace('_', '-')}, which was {value}"
        for name, value in before
        if value != getattr(now, name)
    ]


def blocks(stop: int, start: int = 0) -> Iterator[slice]:
    """Slices of `BLOCK` rows each."""
    return (slice(first, min(first + BLOCK, stop)) for first in range(start, stop, BLOCK))


def complete_rows(
    stage: str, path: Path, shape: tuple[int, int], dtype: str, make: Callable[[slice], NDArray[Any]]
) -> NDArray[Any]:
    """Makes the rows that the file lacks, and maps it. The blocks are the same however often it stopped."""
    (count, width), marker = shape, path.with_suffix(".done")
    row_bytes = width * np.dtype(dtype).itemsize
    # After a power cut a file can be longer than what reached the disk, so its size alone proves nothing.
    done = int(marker.read_text(encoding="ascii")) if marker.exists() else 0
    if done and not (path.exists() and path.stat().st_size >= done * row_bytes):
        done = 0
    if done < count:
        with path.open("ab") as stream, show_progress(stage, count, done) as advance:
            stream.truncate(done * row_bytes)
            saved = time.monotonic()
            for block in blocks(count, done):
                stream.write(make(block).astype(dtype).tobytes())
                if block.stop == count or time.monotonic() - saved >= SAVE_SECONDS:
                    stream.flush()
                    atomic.sync(path)
                    atomic.write_atomically(marker, str(block.stop))
                    saved = time.monotonic()
                advance(block.stop - block.start)
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))


@contextmanager
def show_progress(stage: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Shows a stage's progress: a bar on a terminal, and in a log a line now and then.

    It gives a function to call with each amount of work.
    """
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True)) as bar:
            yield partial(bar.advance, bar.add_task(f"{stage:<10}", total=total, completed=done))
        return
    began = reported = time.monotonic()
    before = done

    def advance(amount: int) -> None:
        nonlocal done, reported
        done, now = done + amount, time.monotonic()
        if now - reported >= LINE_SECONDS and before < done < total:
            reported, left = now, timedelta(seconds=round((now - began) * (total - done) / (done - before)))
            print_progress(f"{stage}: {done / total:.0%}, {left} left")

    print_progress(f"{stage}: resumed at {done / total:.0%}" if done else f"{stage}: started")
    yield advance
    print_progress(f"{stage}: 100% in {timedelta(seconds=round(time.monotonic() - began))}")


def print_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
