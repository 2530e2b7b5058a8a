"""The run's key: a leader makes one as it starts, and gives it to its followers through the run's folder.

The file lasts as long as that leader, and is named by a signature under the key itself. So no two leaders
write one file, no NFS client has an older version cached, and a follower can take the name from a leader that
has proved nothing yet: only the key of this very launch fits it.
"""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.signing import sign
from kubetron_trainer.storage.atomic import drafting

KEY_BYTES = 32


@dataclass(frozen=True)
class RunKey:
    """The secret that one leader shares with its agents, and the public id that names its file."""

    id: str
    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls, config: LauncherConfig) -> Self:
        return cls._of(config, secrets.token_bytes(KEY_BYTES))

    @classmethod
    def read(cls, config: LauncherConfig, key_id: str) -> Self:
        """Reads a key from the run's folder. Raises OSError unless it is private, and this launch's."""
        path = config.run_dir.key(key_id)
        try:
            os.close(os.open(path.parent, os.O_RDONLY))  # makes an NFS client check its cached absences
            with open(path, "rb", opener=_open_private) as file:
                if not _is_private(config, os.fstat(file.fileno())):
                    raise PermissionError(f"its key {path} is not this user's alone, and is not trusted")
                key = cls._of(config, file.read(KEY_BYTES))
        except FileNotFoundError:
            raise FileNotFoundError(f"its key is not in {path.parent} yet; all nodes must share it") from None
        if key.id != key_id or len(key.secret) != KEY_BYTES:
            raise PermissionError("that pod 0 is of another run or edit")
        return key

    def is_posted(self, config: LauncherConfig) -> bool:
        with suppress(OSError):
            return self.read(config, self.id) == self
        return False

    def post(self, config: LauncherConfig) -> None:
        """Puts the key in the run's folder, if there are followers. Raises OSError or TrainingError."""
        if config.agent_count == 1 or self.is_posted(config):
            return
        config.run_dir.path.mkdir(parents=True, exist_ok=True)
        with drafting(config.run_dir.key(self.id)) as draft, open(draft, "xb", opener=_open_private) as file:
            if not _is_private(config, found := os.fstat(file.fileno())):
                raise TrainingError(
                    Cause.STORAGE_ERROR,
                    f"{config.run_dir} cannot keep the run's key from other users: a file that is made with "
                    f"mode 600 gets {stat.S_IMODE(found.st_mode):o}; use a file system that keeps modes",
                )
            file.write(self.secret)

    def remove(self, config: LauncherConfig, *, with_others: bool) -> None:
        """Deletes its file if it can, and if asked, those that killed leaders have left."""
        with suppress(OSError):
            for path in config.run_dir.keys() if with_others else [config.run_dir.key(self.id)]:
                path.unlink(missing_ok=True)

    def for_generation(self, generation: int) -> bytes:
        """The key that a generation's workers sign with. It does not let its holder join the leader."""
        return sign(self.secret, f"generation {generation}")

    @classmethod
    def _of(cls, config: LauncherConfig, secret: bytes) -> Self:
        return cls(sign(secret, "id", config.identity.model_dump_json().encode()).hex(), secret)


def _open_private(path: str, flags: int) -> int:
    """Follows no link and waits for no pipe that someone has put in a key's place."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _is_private(config: LauncherConfig, found: os.stat_result) -> bool:
    """Whether only this user can have made a file, and can read it."""
    # Under an fsGroup, the kubelet may open every file to that group whenever a pod mounts the volume.
    forbidden = stat.S_IRWXO if config.is_pod else stat.S_IRWXO | stat.S_IRWXG
    if found.st_uid == os.geteuid() and not found.st_mode & forbidden:
        return True
    # Some volumes map all users to one, or show one mode for all files. Only its claim guards such a volume.
    with tempfile.TemporaryFile(dir=config.run_dir.path) as probe:
        ours = os.fstat(probe.fileno())
    if config.is_pod:
        forbidden &= ~ours.st_mode
    return found.st_uid == ours.st_uid and not found.st_mode & forbidden
