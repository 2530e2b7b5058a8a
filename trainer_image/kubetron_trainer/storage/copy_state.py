"""What a run's folder knows of its copy at one URL."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import Field

from kubetron.recipe.launch import digest
from kubetron.report import VersionedRecord
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.records import RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir


class CopyState(VersionedRecord):
    """A file in `copy/`. Its lists hold the names of checkpoints' folders."""

    url: str
    tokens: list[str] = Field([])
    """Those of this folder's latest leases on the copy."""
    is_proven: bool = False
    """Whether a lease has ever been granted, so that the URL and the keys were right."""
    known: list[str] = Field([])
    """The copy's checkpoints that are this run's own, or that it went on from."""
    settled: list[str] = Field([])
    """The folder's checkpoints that need no copying, so pruning does not wait for them."""
    step: int | None = None
    time: datetime | None = None
    """Of the copy's newest checkpoint, for a status to show while the store does not answer."""
    copying: str | None = None
    damaged: list[str] = Field([])
    """The copy's checkpoints that a fetch has found damaged."""
    is_fetching: bool = False
    fetched: str | None = None
    """The checkpoint that the folder was rebuilt from."""

    @classmethod
    def load(cls, run_dir: RunDir, url: str) -> Self:
        with suppress(FileNotFoundError, RecordError):
            return read_record(cls, _path(run_dir, url))
        return cls(url=url)

    @classmethod
    def update(cls, run_dir: RunDir, url: str, **changes: object) -> None:
        before = cls.load(run_dir, url)
        if (after := before.model_copy(update=changes)) != before:
            run_dir.copy.mkdir(parents=True, exist_ok=True)
            atomic.write_atomically(_path(run_dir, url), after.model_dump_json(indent=1))


def _path(run_dir: RunDir, url: str) -> Path:
    return run_dir.copy / f"{digest(url.rstrip('/'))}.json"
