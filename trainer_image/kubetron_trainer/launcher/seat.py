"""One launcher's place in a run."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kubetron.recipe import pod_contract
from kubetron.recipe.launch import Launch
from kubetron.report import LEADER_PORT, Identity

TRAINING_MODULE = "kubetron_trainer.worker"


@dataclass(frozen=True)
class Seat:
    launch: Launch
    folder: Path
    index: int
    members: int
    node: str
    leader_host: str
    leader_port: int
    """0 lets a leader that is the only member take any."""
    is_pod: bool
    termination_log: Path = Path("/dev/termination-log")
    training_module: str = TRAINING_MODULE

    @classmethod
    def in_pod(cls, launch: Launch) -> Self:
        return cls(
            launch=launch,
            folder=Path(pod_contract.STORAGE_MOUNT, launch.recipe.storage.path or ""),
            index=int(os.environ[pod_contract.NODE_RANK_VARIABLE]),
            members=launch.recipe.resources.nodes,
            node=os.environ[pod_contract.NODE_NAME_VARIABLE],
            leader_host=os.environ[pod_contract.LEADER_VARIABLE],
            leader_port=LEADER_PORT,
            is_pod=True,
        )

    @classmethod
    def alone(cls, launch: Launch, folder: Path) -> Self:
        """One launcher with the ranks of every node."""
        return cls(launch, folder.absolute(), 0, 1, socket.gethostname(), "127.0.0.1", 0, is_pod=False)

    @property
    def identity(self) -> Identity:
        return Identity(uid=self.launch.owner.uid, hash=self.launch.hash, attempt=self.launch.recipe.attempt)

    @property
    def ranks(self) -> range:
        count = self.launch.recipe.resources.devices // self.members
        return range(self.index * count, (self.index + 1) * count)
