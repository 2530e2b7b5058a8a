"""`kubetron cp`: reads its two sides, and copies between them with a progress bar."""

import posixpath
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from kubetron.cli.cluster import runs
from kubetron.cli.cluster.client import ClusterClient
from kubetron.cli.doctor.visit import say
from kubetron.cli.files.pods import mounted
from kubetron.cli.files.transfer import Entry, Message, Observer, Peer, Receiver, Sender, destination
from kubetron.cli.files.volumes import TargetClaim, VolumeFinder
from kubetron.cli.options import UsageError
from kubetron.recipe.pod_contract import STORAGE_MOUNT

REMOTE = re.compile(
    rf"(?:(?P<claim>pvc|persistentvolumeclaims?)/|{runs.KIND_PREFIX})?(?P<name>[a-z0-9][-a-z0-9.]*):(?P<path>.*)",
    re.DOTALL,
)
FORMS = "RECIPE:PATH or pvc/CLAIM:PATH"
LINE_SECONDS = 30  # between two lines of progress in a pipe


@dataclass(frozen=True)
class RemotePath:
    """A path in a run's folder, or on a claim."""

    name: str
    is_claim: bool
    path: str

    @classmethod
    def parse(cls, word: str) -> Self | None:
        """None for a local path. As with scp, one that has a colon needs a slash before that."""
        if not word:
            raise UsageError("a path is empty; the current folder is .")
        if re.match(r"[a-z0-9]+://", word):
            raise UsageError(f"{word} is a URL, which a recipe can name; cp takes a local path and {FORMS}")
        found = REMOTE.fullmatch(word)
        return cls(found["name"], bool(found["claim"]), found["path"]) if found else None

    def on_claim(self, folder: str) -> str:
        """The path from the claim's root. `folder` is the run's."""
        path = self.path.lstrip("/")
        if self.is_claim:
            folder = ""
        elif self.path.startswith("/"):
            if not f"{self.path}/".startswith(f"{STORAGE_MOUNT}/"):
                fix = f"use {self.name}:{path} in the run's folder, or a path below {STORAGE_MOUNT}"
                raise UsageError(f"{self.path} is not on the run's volume; {fix}")
            folder, path = "", self.path.removeprefix(STORAGE_MOUNT).lstrip("/")
        if (joined := posixpath.normpath(posixpath.join(folder, path))).split("/")[0] == "..":
            raise UsageError(f"{self.path} leads off the volume")
        return joined


@dataclass(frozen=True)
class CopyRequest:
    """The command's arguments: paths of this machine, and paths on one volume."""

    local: list[str]
    remote: list[RemotePath]
    is_upload: bool
    force: bool

    @classmethod
    def parse(cls, words: list[str], *, force: bool) -> Self:
        *sources, target = words
        if not sources:
            raise UsageError(f"give FROM and TO, such as `kubetron cp NAME:export .`; one is {FORMS}")
        remote, there = list(filter(None, map(RemotePath.parse, sources))), RemotePath.parse(target)
        if there and not remote:
            for source in sources:
                Path(source).stat()
            return cls(sources, [there], is_upload=True, force=force)
        if not remote:
            raise UsageError(f"both sides are on this machine; write one as {FORMS}")
        if there or len(remote) < len(sources):
            raise UsageError(
                "one side must be on this machine; write a local name that has a colon as ./NAME"
            )
        if len({(each.name, each.is_claim) for each in remote}) > 1:
            raise UsageError("the sources are of several runs or claims; copy from one at a time")
        return cls([target], remote, is_upload=False, force=force)


class CopyProgress(Observer):
    """A bar on a terminal, and otherwise a line now and then. Both go to standard error."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
        is_drawn = sys.stderr.isatty() and console.is_interactive
        self._bar = Progress(*columns, console=console, refresh_per_second=4) if is_drawn else None
        self._done = self._size = self._files = 0
        self._began = self._said = time.monotonic()

    def begin(self, size: int, files: int) -> None:
        self._size, self._files = self._size + size, self._files + files
        if self._bar:
            if not self._bar.task_ids:
                self._bar.add_task("")
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], total=self._size)

    def advance(self, size: int) -> None:
        self._done += size
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done)
        elif time.monotonic() - self._said > LINE_SECONDS:
            self._said = time.monotonic()
            say(f"{decimal(self._done)} of {decimal(self._size)}")

    @contextmanager
    def shown(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._bar and self._bar.task_ids:
                self._bar.stop()
        files = f"{self._files:,} file{'' if self._files == 1 else 's'}"
        say(f"copied {files}, {decimal(self._done)}, in {time.monotonic() - self._began:.1f} s")


def copy(client: ClusterClient, request: CopyRequest, image: str | None) -> None:
    """Raises UsageError, also after it has copied all but what could not be read."""
    volume, folder = _locate(client, request, image)
    for remote in request.remote:  # before there is a pod
        remote.on_claim(folder)
    with mounted(client, volume, for_writing=request.is_upload) as peer, (progress := CopyProgress()).shown():
        outcomes = list((upload if request.is_upload else download)(peer, request, folder, progress))
    for name in (name for outcome in outcomes for name in outcome["removed"]):
        say(f"{name} was removed meanwhile, and is left out")
    if skipped := [why for outcome in outcomes for why in outcome["skipped"]]:
        for why in skipped:
            say(why)
        raise UsageError(f"{len(skipped):,} left out; the rest is copied")


def upload(peer: Peer, request: CopyRequest, folder: str, observer: Observer) -> Iterator[Message]:
    (remote,) = request.remote
    for word in request.local:
        source = Path(word).resolve()
        into = _is_folder(remote.path, has_many=len(request.local) > 1, is_for_a_file=not source.is_dir())
        name = _name(word, source.name)
        peer.tell(do="put", path=remote.on_claim(folder), name=name, into=into, force=request.force)
        yield Sender(peer, source, Path(source.anchor), observer).send()


def download(peer: Peer, request: CopyRequest, folder: str, observer: Observer) -> Iterator[Message]:
    (word,) = request.local
    for remote in request.remote:
        peer.tell(do="get", path=remote.on_claim(folder))
        listing = peer.hear()
        is_file = not Entry(*listing["entries"][0]).is_folder
        into = _is_folder(word, has_many=len(request.remote) > 1, is_for_a_file=is_file)
        target = destination(Path(word), _name(remote.path, remote.name), into=into)
        yield Receiver(peer, target, observer, force=request.force, is_shared=False).receive(listing)


def _is_folder(target: str, *, has_many: bool, is_for_a_file: bool) -> bool:
    """Whether a target that does not exist yet is the folder to copy into, and not the copy's own name."""
    return (
        has_many or target.rpartition("/")[2] == "." or not target or (is_for_a_file and target.endswith("/"))
    )


def _name(source: str, default: str) -> str:
    """What a source is called in the folder that it is copied into. As with cp, `FOLDER/.` is its content."""
    last = source.rstrip("/").rpartition("/")[2]
    return "" if last in (".", "..") else last or default


def _locate(client: ClusterClient, request: CopyRequest, image: str | None) -> tuple[TargetClaim, str]:
    finder, remote, is_upload = VolumeFinder(client, image), request.remote[0], request.is_upload
    if remote.is_claim:
        volume, path = finder.volume(remote.name, for_writing=is_upload), ""
    else:
        run = finder.run(remote.name)
        if is_upload and run.status.moving_from:
            raise UsageError(f"the folder of {remote.name} is moving to another claim; copy to it after that")
        folder = finder.folder_of(run)
        volume, path = finder.volume(folder.claim_name, for_writing=is_upload, run=run), folder.path
    if not (is_upload or volume.is_bound):
        raise UsageError(f"claim {volume.name} has no volume yet, so it holds nothing")
    return volume, path
