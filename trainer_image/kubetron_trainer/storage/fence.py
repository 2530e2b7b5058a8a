"""The fence against stale writers.

A pod that is cut off from the cluster can live on beside its replacement. So each start of the workers
claims a number by `mkdir`, which is atomic on shared file systems, and only the newest may write.
"""

import os
from contextlib import suppress
from pathlib import Path

FOLDER = "generations"


class SupersededError(Exception):
    def __init__(self, generation: int) -> None:
        super().__init__(f"generation {generation} is no longer the newest: another launcher has this folder")


def claim_first(run_folder: Path) -> int:
    """The next free generation, for a leader that has just started."""
    (run_folder / FOLDER).mkdir(exist_ok=True)
    while True:
        taken = [int(entry.name) for entry in (run_folder / FOLDER).iterdir() if entry.name.isdecimal()]
        try:
            return claim_after(run_folder, max(taken, default=0))
        except SupersededError:
            continue


def claim_after(run_folder: Path, generation: int) -> int:
    try:
        path(run_folder, generation + 1).mkdir()
    except FileExistsError:
        raise SupersededError(generation) from None
    return generation + 1


def ensure_newest(run_folder: Path, generation: int) -> None:
    with suppress(FileNotFoundError):  # opening it makes an NFS client check the absences that it has cached
        os.close(os.open(run_folder / FOLDER, os.O_RDONLY))
    if path(run_folder, generation + 1).exists():
        raise SupersededError(generation)


def path(run_folder: Path, generation: int) -> Path:
    return run_folder / FOLDER / str(generation)
