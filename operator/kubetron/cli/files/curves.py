"""`kubetron tensorboard`: mirrors runs' event files to this machine, and serves them here.

So the runs' claims need not suit one node, and nothing listens in the cluster. A claim has a pod only while
one of its runs trains there: an idle pod could keep a ReadWriteOnce claim from the run's next node.
"""

import logging
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from kubetron.cli.cluster.client import ClusterClient
from kubetron.cli.doctor.visit import say
from kubetron.cli.files.copy import RemotePath
from kubetron.cli.files.pods import is_training, mounted, pods_with
from kubetron.cli.files.transfer import Peer
from kubetron.cli.files.volumes import VolumeFinder
from kubetron.cli.options import UsageError
from kubetron.manifests.names import UID_LABEL
from kubetron.objects.status import RunFolder

EVENTS_FOLDER = "tensorboard"
REFRESH_SECONDS = 5
LOOPBACK = "127.0.0.1"


class ClaimMirror:
    """Keeps local copies of the event files of the runs on one claim."""

    def __init__(
        self, client: ClusterClient, claim: str, folders: dict[str, Path], image: str | None
    ) -> None:
        """`folders` has the local folder for each run's path on the claim."""
        self._client, self._claim, self._folders, self._image = client, claim, folders, image
        self._stack = ExitStack()
        self._peer: Peer | None = None
        self._fetched_at: object = None

    def refresh(self) -> None:
        """Fetches what is new. Raises UsageError, after which it can be called again."""
        finder = VolumeFinder(self._client, self._image)
        ours = [RunFolder(claim_name=self._claim, path=path) for path in self._folders]
        phases = {run.owner.uid: run.status.phase for run in finder.recipes if finder.folder_of(run) in ours}
        pods = [pod["metadata"] for pod in pods_with(self._client, self._claim) if is_training(pod)]
        trainers = {pod["uid"] for pod in pods if pod["labels"][UID_LABEL] in phases}
        if (phases, trainers) != self._fetched_at:
            self.close()
        elif not trainers:
            return
        self._fetched_at = None
        if finder.claim(self._claim) and (volume := finder.volume(self._claim)).is_bound:
            with self._stack as stack:  # which turns a lost connection into its error
                self._peer = self._peer or stack.enter_context(
                    mounted(self._client, volume, for_writing=False)
                )
                for path, local in self._folders.items():
                    fetch_events(self._peer, path, local)
                if trainers:
                    self._stack = stack.pop_all()
        self._fetched_at = phases, trainers

    def close(self) -> None:
        self._peer = None
        self._stack.close()


def fetch_events(peer: Peer, run_folder: str, local: Path) -> None:
    """Event files only grow, so each is asked for from where its copy ends."""
    sizes = {file.name: file.stat().st_size for file in local.iterdir()}
    peer.tell(do="tail", path=f"{run_folder}/{EVENTS_FOLDER}", sizes=sizes)
    while name := peer.hear().get("name"):
        with (local / Path(name).name).open("ab") as file:
            file.writelines(peer.chunks())


def serve_curves(client: ClusterClient, names: list[str], port: int | None, image: str | None) -> None:
    """Serves until Ctrl-C."""
    if find_spec("tensorboard") is None:
        raise UsageError("TensorBoard is not installed; run `pip install tensorboard` where kubetron is")
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kubetron-curves-")))
        by_claim = _local_folders(VolumeFinder(client, image), names, root)
        mirrors = [
            stack.enter_context(closing(ClaimMirror(client, *each, image))) for each in by_claim.items()
        ]
        url = start_tensorboard(root, port)
        for mirror in mirrors:
            mirror.refresh()
        for local in sorted(root.iterdir()):
            if not any(local.iterdir()):
                say(f"{local.name} has no curves so far; logging.tensorboard must not be false")
        print(f"TensorBoard is at {url} until Ctrl-C", flush=True)
        _follow(mirrors)


def start_tensorboard(folder: Path, port: int | None) -> str:
    """Returns its address. It is a thread, so it cannot outlive the command."""
    from tensorboard import program

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    board = program.TensorBoard()
    # Each start of a run's workers has a file, and they may arrive in any order.
    options = {"load_fast": "false", "reload_interval": 1, "reload_multifile": True}
    board.configure(
        logdir=str(folder), host=LOOPBACK, port=port, reload_multifile_inactive_secs=-1, **options
    )
    try:
        return str(board.launch())
    except program.TensorBoardServerException as error:
        raise UsageError(f"{error.msg}; give another --port") from None


def _follow(mirrors: list[ClaimMirror]) -> None:
    said: dict[ClaimMirror, str] = {}
    while True:
        time.sleep(REFRESH_SECONDS)
        for mirror in mirrors:
            try:
                mirror.refresh()
                said.pop(mirror, None)
            except UsageError as error:
                if mirror not in said:
                    say(f"still trying: {said.setdefault(mirror, str(error))}")


def _local_folders(finder: VolumeFinder, names: list[str], root: Path) -> dict[str, dict[str, Path]]:
    """By claim and path, a new folder below `root`, whose name TensorBoard shows as the run's."""
    by_claim: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    for name in names:
        if (remote := RemotePath.parse(name)) and remote.is_claim:
            folder = RunFolder(claim_name=finder.volume(remote.name).name, path=remote.on_claim(""))
            label = PurePosixPath(folder.path).name or remote.name
        else:
            run = finder.run(name)
            folder, label = finder.folder_of(run), run.owner.name
        if folder.path not in by_claim[folder.claim_name]:
            local = root / label
            while local.exists():
                local = local.with_name(f"{local.name}+")
            local.mkdir()
            by_claim[folder.claim_name][folder.path] = local
    return by_claim
