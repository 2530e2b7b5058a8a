"""Both ends of a copy between this machine and a volume.

The command sends this file to a pod and runs it there, so it uses only the standard library, and suits a
trainer's image of any release. A message is a line of JSON. The sender lists a tree, the receiver agrees to
it, and each file follows in chunks. The receiver fills a temporary folder, and renames only after the
sender's last message. Links are followed by the sender, so the receiver never makes one.
"""

import errno
import io
import json
import os
import select
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

CHUNK_BYTES = 1 << 20
HEARTBEAT_SECONDS = 10
SILENT_SECONDS = 60  # after which either end gives up on the other
MARKER, RUN_FILE = "kubetron.json", "run.json"
WEIGHTS = ("checkpoints", "init-from")
RECORDS = (RUN_FILE, "recipe.yaml", "history.json", "metrics.jsonl", "export", "origin")
ERROR_HEAD = b'{"er'  # an error may come in place of a chunk, whose length is never that large
GONE = (errno.ENOENT, errno.ESTALE)

type Message = dict[str, Any]


class TransferError(Exception):
    """What either end has to tell the user."""


class Entry(NamedTuple):
    """A file or folder, by its path below what is copied. The top's path is empty."""

    path: str
    size: int
    mode: int

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Peer:
    """The other end."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer

    def tell(self, **message: Any) -> None:
        self._writer.write(json.dumps(message).encode() + b"\n")

    def hear(self) -> Message:
        self.flush()
        if not (line := self._reader.readline()).endswith(b"\n"):
            raise ConnectionError("the stream has ended")
        message: Message = json.loads(line)
        if "error" in message:
            raise TransferError(message["error"])
        return message

    def write_chunk(self, chunk: bytes) -> None:
        """An empty one ends a file."""
        self._writer.write(len(chunk).to_bytes(4))
        self._writer.write(chunk)

    def chunks(self) -> Iterator[bytes]:
        while (head := self._read(4)) != ERROR_HEAD:
            if not (size := int.from_bytes(head)):
                return
            yield self._read(size)
        raise TransferError(json.loads(head + self._reader.readline())["error"])

    def flush(self) -> None:
        self._writer.flush()

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionError("the stream has ended")
        return data


class Observer:
    """Hears how a copy goes. The pod's end has no use for that."""

    def begin(self, size: int, files: int) -> None:
        pass

    def advance(self, size: int) -> None:
        pass


class Sender:
    """Sends a file or a folder. No link is followed out of `root`."""

    def __init__(self, peer: Peer, source: Path, root: Path, observer: Observer) -> None:
        self._peer, self._source, self._root, self._observer = peer, source, root, observer
        self._skipped: list[str] = []
        self._removed: list[str] = []

    def send(self) -> Message:
        """Returns what was `skipped`, and what was `removed` meanwhile."""
        source = self._source
        top = source.stat()
        entries = list(self._walk(source, "", ()))
        if not entries:
            raise TransferError(self._skipped[0] if self._skipped else _was_removed(source))
        files = [entry for entry in entries if not entry.is_folder]
        checkpoints = {
            entry.path.rpartition("/")[0] for entry in files if f"/{entry.path}".endswith(f"/{MARKER}")
        }
        self._peer.tell(entries=entries)
        self._peer.hear()
        self._observer.begin(sum(entry.size for entry in files), len(files))
        for entry in files:
            if not self._send_file(entry):
                if not entry.path or "" in checkpoints:
                    raise TransferError(_was_removed(source))
                whole = (folder for folder in checkpoints if entry.path.startswith(f"{folder}/"))
                self._removed.append(next(whole, entry.path))
        if entries[0].is_folder and not (source.exists() and os.path.samestat(top, source.stat())):
            raise TransferError(_was_removed(source))
        outcome = {"skipped": self._skipped, "removed": sorted(set(self._removed))}
        self._peer.tell(**outcome)
        self._peer.hear()
        return outcome

    def _walk(self, path: Path, name: str, above: tuple[os.stat_result, ...]) -> Iterator[Entry]:
        shown = name or path.name
        try:
            found = path.lstat()
            if stat.S_ISLNK(found.st_mode):
                if not (path.exists() and path.resolve().is_relative_to(self._root)):
                    self._skipped.append(f"{shown} is a link to {path.readlink()}, which is out of reach")
                    return
                found = path.stat()
            if stat.S_ISREG(found.st_mode):
                yield Entry(name, found.st_size, found.st_mode)
            elif not stat.S_ISDIR(found.st_mode):
                self._skipped.append(f"{shown} is neither a file nor a folder")
            elif any(os.path.samestat(found, each) for each in above):
                self._skipped.append(f"{shown} is a link to a folder that holds it")
            else:
                children = sorted(path.iterdir(), key=str)
                yield Entry(name, 0, found.st_mode)
                for child in children:
                    if child.name != "lost+found":
                        yield from self._walk(child, f"{name}/{child.name}".lstrip("/"), (*above, found))
        except OSError as error:
            if error.errno not in GONE:
                self._skipped.append(f"{shown}: {error.strerror}")

    def _send_file(self, entry: Entry) -> bool:
        """Returns False if it has gone. A file that grows is sent as it was when it was opened."""
        is_there = True
        try:
            with (self._source / entry.path).open("rb", buffering=0) as file:
                left = os.fstat(file.fileno()).st_size
                while left and (chunk := file.read(min(left, CHUNK_BYTES))):
                    self._peer.write_chunk(chunk)
                    self._observer.advance(len(chunk))
                    left -= len(chunk)
                if left:
                    raise TransferError(f"{entry.path or self._source.name} shrank while it was read")
        except OSError as error:
            if error.errno not in GONE:
                raise
            is_there = False
        self._peer.write_chunk(b"")
        return is_there


def _was_removed(source: Path) -> str:
    return (
        f"{source.name} was removed or replaced while it was read, so nothing is copied;"
        " a run keeps a checkpoint for longer with a higher checkpoint.keepLast, or while it is suspended"
    )


class Receiver:
    """Receives a file or a folder as `target`. A folder that is there already is added to."""

    def __init__(self, peer: Peer, target: Path, observer: Observer, *, force: bool, is_shared: bool) -> None:
        """On a volume, which `is_shared`, all may read the files, and no run must list unfinished ones."""
        self._peer, self._target, self._observer = peer, target.resolve(), observer
        self._force, self._is_shared = force, is_shared

    def receive(self, listing: Message) -> Message:
        """Takes the sender's first message, and returns its last."""
        entries = [Entry(*fields) for fields in listing["entries"]]
        self._check(entries)
        files, target = [entry for entry in entries if not entry.is_folder], self._target
        size, beside = sum(entry.size for entry in files), target if target.is_dir() else target.parent
        beside.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(beside).free):
            raise TransferError(f"{beside} has room for {free:,} bytes, and the copy needs {size:,}")
        self._peer.tell()
        self._peer.flush()
        self._observer.begin(size, len(files))
        prefix = ".kubetron-partial-" if self._is_shared else "kubetron-partial-"
        with tempfile.TemporaryDirectory(prefix=prefix, dir=beside) as folder:
            draft = Path(folder, "copy")
            for entry in entries:
                self._write(f"{draft}/{entry.path}".rstrip("/"), entry)
            outcome = self._peer.hear()
            for name in outcome["removed"]:
                remove(draft / _checked_name(name))
            self._check(entries)  # a run may have begun there meanwhile
            _merge(draft, target)
        self._peer.tell()
        self._peer.flush()
        return outcome

    def _check(self, entries: list[Entry]) -> None:
        """Refuses before anything is written."""
        present = {""}  # folders whose content may be in the way
        for entry in entries:
            if _checked_name(entry.path).rpartition("/")[0] not in present:
                continue
            path = self._target / entry.path
            is_new = not os.path.lexists(path)
            if not self._force and not (entry.is_folder and not is_new):
                _spare_runs(path, is_new=is_new)
            if is_new:
                present.discard(entry.path)
            elif entry.is_folder and path.is_symlink():
                raise TransferError(f"{path} is a link, which would lead the copy elsewhere; remove it")
            elif entry.is_folder != path.is_dir():
                kinds = ("file", "folder") if entry.is_folder else ("folder", "file")
                raise TransferError(f"{path} is a {kinds[0]}, which a {kinds[1]} cannot replace")
            elif entry.is_folder:
                present.add(entry.path)
            elif not (path.is_file() or path.is_symlink()):
                raise TransferError(f"{path} is a device or a pipe; copy to a file")

    def _write(self, path: str, entry: Entry) -> None:
        mode = entry.mode & 0o777 | (0o666 if self._is_shared else 0o600)
        if entry.is_folder:
            Path(path).mkdir(0o777 if self._is_shared else mode | 0o700)
            return
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            for chunk in self._peer.chunks():
                file.write(chunk)
                self._observer.advance(len(chunk))


def _checked_name(name: str) -> str:
    if name and not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise TransferError(f"{name!r} is no path below the destination")
    return name


def _spare_runs(path: Path, *, is_new: bool) -> None:
    """Refuses to add to a run's checkpoints, or to replace what a run has written."""
    for child, folder in zip([path, *path.parents], path.parents, strict=False):
        is_guarded = child.name in WEIGHTS or (child.name in RECORDS and not is_new)
        is_checkpoint = folder.name.startswith("step-") and (folder / MARKER).exists()
        if is_checkpoint or (is_guarded and (folder / RUN_FILE).exists()):
            fix = "copy to another folder, or give --force"
            raise TransferError(f"that would change {child}, which a run has written; {fix}")


def _merge(draft: Path, target: Path) -> None:
    if draft.is_dir() and target.is_dir() and not target.is_symlink():
        # A marker says that its checkpoint is whole, so it comes last.
        for child in sorted(draft.iterdir(), key=lambda child: child.name == MARKER):
            _merge(child, target / child.name)
    else:
        draft.replace(target)


def remove(path: Path) -> None:
    """Removes a file, a link or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def destination(given: Path, name: str, *, into: bool) -> Path:
    """Where `cp -r` would put something of that name. With `into`, `given` is a folder even if it is new."""
    return given / name if into or given.is_dir() else given


class VolumeServer:
    """The pod's end. Each public method answers the request of its name."""

    def __init__(self, peer: Peer, root: Path) -> None:
        self._peer, self._root = peer, root.resolve()

    def get(self, path: str) -> None:
        if not (source := self._inside(self._root / path)).exists():
            nearest = next(folder for folder in source.parents if folder.is_dir())
            names = sorted(child.name for child in nearest.iterdir() if not child.name.startswith("."))
            held = ", ".join(names[:12]) + (", ..." if names[12:] else "") or "nothing"
            raise TransferError(f"there is no {source}; {nearest} holds {held}")
        Sender(self._peer, source, self._root, Observer()).send()

    def put(self, path: str, name: str, into: bool, force: bool) -> None:
        target = self._inside(destination(self._root / path, name, into=into))
        Receiver(self._peer, target, Observer(), force=force, is_shared=True).receive(self._peer.hear())

    def tail(self, path: str, sizes: dict[str, int]) -> None:
        """Sends what each file of a folder has beyond the size that is given for it."""
        for found in sorted(self._inside(self._root / path).glob("*tfevents*")):
            with suppress(FileNotFoundError), found.open("rb") as file:
                file.seek(sizes.get(found.name, 0))
                self._peer.tell(name=found.name)
                while chunk := file.read(CHUNK_BYTES):
                    self._peer.write_chunk(chunk)
                self._peer.write_chunk(b"")
        self._peer.tell()

    def survey(self, path: str) -> None:
        """Tells what a folder holds, which runs lie below it, and what else is on the volume."""
        folder = self._inside(self._root / path)
        facts: Message = {"size": 0, "checkpoints": 0, "runs": [], "beside": []}
        for place, _, files in folder.walk():
            facts["size"] += sum((place / name).lstat().st_size for name in files)
            facts["checkpoints"] += MARKER in files and place.parent == folder / WEIGHTS[0]
            if RUN_FILE in files and place != folder and place.relative_to(folder).parts[0] not in WEIGHTS:
                facts["runs"].append(str(place.relative_to(self._root)))
        for place in (each for each in folder.parents if each.is_relative_to(self._root) and each.is_dir()):
            others = (child for child in place.iterdir() if not folder.is_relative_to(child))
            facts["beside"] += [str(child.relative_to(self._root)) for child in others]
        texts = {name: (folder / name).read_text() for name in RECORDS[:2] if (folder / name).is_file()}
        names = sorted(child.name for child in folder.iterdir()) if folder.is_dir() else None
        self._peer.tell(**facts, names=names, texts=texts, is_link=folder != self._root / path)

    def erase(self, path: str) -> None:
        """Removes a folder. It is renamed first, so that a run never finds a part of it."""
        folder = self._inside(self._root / path)
        if folder == self._root:
            raise TransferError("that is the whole volume")
        doomed = folder.with_name(f".kubetron-deleting-{folder.name}"[:200])
        remove(doomed)
        with suppress(FileNotFoundError):
            remove(folder.rename(doomed))
        self._peer.tell()

    def _inside(self, path: Path) -> Path:
        if not (resolved := path.resolve()).is_relative_to(self._root):
            raise TransferError(f"{path} leads off the volume, to {resolved}")
        return resolved


class _Input(io.RawIOBase):
    """Standard input, which ends if it stays silent, as after a laptop is closed."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return os.readv(0, [buffer]) if select.select([0], [], [], SILENT_SECONDS)[0] else 0


def _beat() -> None:
    with suppress(OSError):
        while os.write(2, b"\0"):
            time.sleep(HEARTBEAT_SECONDS)


def serve(root: str) -> None:
    """Answers requests until the input ends. It never leaves first, or its last words could be lost."""
    import fcntl  # which the command's machine may lack

    os.umask(0o002)
    for pipe in (0, 1):
        with suppress(OSError):  # a larger pipe wakes its reader less often
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
    threading.Thread(target=_beat, daemon=True).start()
    reader = io.BufferedReader(_Input(), CHUNK_BYTES)
    peer = Peer(reader, os.fdopen(1, "wb", CHUNK_BYTES))
    server = VolumeServer(peer, Path(root))
    peer.tell()
    with suppress(ConnectionError):
        try:
            while request := peer.hear():
                answer: Callable[..., None] = getattr(server, request.pop("do"))
                answer(**request)
        except (TransferError, OSError) as error:
            if isinstance(error, ConnectionError):
                raise
            peer.tell(error=describe(error))
            peer.flush()
            while reader.read(CHUNK_BYTES):
                pass


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
