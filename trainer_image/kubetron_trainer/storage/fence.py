"""The fence against stale writers.

A pod that is cut off from the cluster can live on beside its replacement. So each start of the workers, a
generation, claims a number by `mkdir`, which is atomic on shared file systems, and only the newest may write.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


class SupersededError(Exception):
    """A later generation has been claimed, so this one must write no more."""

    def __str__(self) -> str:
        return "newer workers have taken over the run's folder, so these write no more"


@dataclass(frozen=True)
class Fence:
    """A run's `generations/`, which has a folder for each generation that was claimed."""

    path: Path

    def folder_of(self, generation: int) -> Path:
        return self.path / str(generation)

    def claim_first(self) -> int:
        """Claims the next free generation, for a leader that has just started."""
        self.path.mkdir(exist_ok=True)
        while True:
            with suppress(SupersededError):
                return self.claim_after(self.newest())

    def newest(self) -> int:
        return max((int(entry.name) for entry in self.path.iterdir() if entry.name.isdecimal()), default=0)

    def claim_after(self, generation: int) -> int:
        try:
            self.folder_of(generation + 1).mkdir()
        except FileExistsError:
            raise SupersededError from None
        return generation + 1

    def ensure_newest(self, generation: int) -> None:
        with suppress(FileNotFoundError):  # opening it makes an NFS client check its cached absences
            os.close(os.open(self.path, os.O_RDONLY))
        if self.folder_of(generation + 1).exists():
            raise SupersededError
