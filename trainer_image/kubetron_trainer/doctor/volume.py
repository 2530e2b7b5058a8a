"""Tries on the volume what runs rely on, from all pods at once.

Every pod makes the same exchanges in the same order, whatever goes wrong for it in between.
"""

import fcntl
import os
import random
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from kubetron.measurements import VolumeFacts
from kubetron_trainer.doctor.peers import Peers, StageError
from kubetron_trainer.launcher.tasks import in_thread

CALL_SECONDS = 60
VISIBLE_SECONDS = 10  # until a node must see what another has done
CONTESTS = 20
BLOCK_BYTES = 4 * 2**20
MOST_BYTES = 2**29  # that all pods write together, so that a small claim has room
WRITE_SECONDS = 5


class _BrokenError(Exception):
    """The volume did not do what it should."""


class VolumeTrial:
    """One pod's part in the checks of the volume."""

    def __init__(self, folder: Path, peers: Peers) -> None:
        self._folder, self._peers = folder, peers
        self._mine, self._next = peers.index, (peers.index + 1) % peers.count
        self._problems: dict[str, str] = {}

    def run(self) -> VolumeFacts:
        node = self._peers.nodes[self._mine]
        self._together("sharing", self._write_own_file)
        if not all(self._together("sharing", self._find_all_files)):
            return VolumeFacts(node=node, problems=self._problems)
        self._check_mkdir()
        if all(self._together("rename", self._rename)):
            self._together("rename", self._find_renamed)
        self._check_flock()
        written = self._together("speed", self._write)
        read = self._together("speed", self._read)[self._mine] if all(written) else None
        return VolumeFacts(node=node, problems=self._problems, write_rate=written[self._mine], read_rate=read)

    def _together[T](self, operation: str, call: Callable[[], T]) -> list[T | None]:
        """Makes the call on every pod. Returns each one's answer, or None where it has failed."""
        answer, is_stuck = None, False
        try:
            answer = (future := in_thread(call)).result(CALL_SECONDS)
        except (OSError, _BrokenError) as error:  # which a timeout is too
            is_stuck = not future.done()
            self._problems.setdefault(operation, str(error))
        answers = self._peers.exchange([answer, is_stuck])
        if stuck := [node for node, (_, hangs) in zip(self._peers.nodes, answers, strict=True) if hangs]:
            where = ", ".join(stuck)
            raise StageError(f"the volume has not answered in {CALL_SECONDS} s on {where} ({operation})")
        return [answer for answer, _ in answers]

    def _names(self) -> set[str]:
        """Lists the folder, which also makes an NFS client check what it has cached of it."""
        return {path.name for path in self._folder.iterdir()}

    def _write_own_file(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"pod-{self._mine}").write_text("before")

    def _find_all_files(self) -> bool:
        if self._problems:
            return False

        def unseen() -> list[str]:
            names = self._names()
            return [node for index, node in enumerate(self._peers.nodes) if f"pod-{index}" not in names]

        if not _soon(lambda: not unseen()):
            raise _BrokenError(f"it does not see the files of {', '.join(unseen())}")
        (self._folder / f"pod-{self._next}").read_text()  # so that a cache has it when it is replaced
        return True

    def _check_mkdir(self) -> None:
        """A generation is claimed by mkdir, so of all who try a name exactly one may get it."""

        def contend() -> list[int]:
            made = [0] * CONTESTS
            for contest in [*range(CONTESTS)] * 2:  # twice, so that one pod alone has a rival too
                with suppress(FileExistsError):
                    (self._folder / f"contest-{contest}").mkdir()
                    made[contest] += 1
            return made

        counts = self._together("mkdir", contend)
        winners = [sum(made) for made in zip(*filter(None, counts), strict=True)]
        if (mine := counts[self._mine]) and any(
            made and made_by_all > 1 for made, made_by_all in zip(mine, winners, strict=True)
        ):
            self._problems["mkdir"] = "it made a folder that had been made already"

    def _rename(self) -> bool:
        """As a checkpoint is committed and a record replaced."""
        draft, record = self._folder / f"draft-{self._mine}", self._folder / f"pod-{self._mine}"
        draft.mkdir()
        (draft / "shard").write_text("whole")
        draft.rename(self._folder / f"committed-{self._mine}")
        draft.write_text("after")
        with record.open() as old:
            draft.replace(record)
            with suppress(OSError):  # NFS calls the old file stale
                if old.read() != "before":
                    raise _BrokenError("it copies over a file, so a reader can see half of one")
        return True

    def _find_renamed(self) -> None:
        def is_renamed() -> bool:
            return (
                f"draft-{self._next}" not in self._names()
                and (self._folder / f"committed-{self._next}" / "shard").read_text() == "whole"
                and (self._folder / f"pod-{self._next}").read_text() == "after"
            )

        if not _soon(is_renamed):
            other = self._peers.nodes[self._next]
            raise _BrokenError(f"after {VISIBLE_SECONDS} s it does not see what {other} has renamed")

    def _check_flock(self) -> None:
        """The first pod holds a lock, which all must find taken. Then the last must get it."""
        path, holder = self._folder / "pod-0", self._peers.nodes[0]

        def is_free() -> bool:
            with path.open("r+b") as file:
                return _try_lock(file)

        def find_taken() -> None:
            if is_free():
                raise _BrokenError(f"it got a lock that {holder} was holding")

        def find_free() -> None:
            if self._next == 0 and not _soon(is_free):
                raise _BrokenError(f"it cannot get a lock that {holder} has given back")

        with ExitStack() as held:
            holds = self._together(
                "flock", lambda: self._mine == 0 and _try_lock(held.enter_context(path.open("r+b")))
            )
            if holds[0]:
                self._together("flock", find_taken)
        self._together("flock", find_free)

    def _write(self) -> float:
        block, began = _block_of(self._mine), time.perf_counter()
        with (self._folder / f"shard-{self._mine}").open("wb") as file:
            for _ in range(max(1, MOST_BYTES // BLOCK_BYTES // max(2, self._peers.count))):
                file.write(block)
                if time.perf_counter() - began > WRITE_SECONDS:
                    break
            file.flush()
            os.fsync(file.fileno())
            return file.tell() / (time.perf_counter() - began)

    def _read(self) -> float:
        """Reads what the next node wrote, which is in no cache of this one."""
        block, began = _block_of(self._next), time.perf_counter()
        self._names()
        with (self._folder / f"shard-{self._next}").open("rb") as file:
            if hasattr(os, "posix_fadvise"):  # for a single node; macOS lacks it
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            are_right = [read == block for read in iter(partial(file.read, BLOCK_BYTES), b"")]
            if not (are_right and all(are_right)):
                raise _BrokenError(f"it reads other bytes than {self._peers.nodes[self._next]} wrote")
            return file.tell() / (time.perf_counter() - began)


def _block_of(index: int) -> bytes:
    return random.Random(index).randbytes(BLOCK_BYTES)


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _soon(holds: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + VISIBLE_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if holds():
                return True
        time.sleep(0.1)
    return False
