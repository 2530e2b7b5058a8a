"""One launcher's place in a run."""

import os
import socket
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from uuid import uuid4

from kubetron.recipe import pod_contract
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.runtime import Recovery
from kubetron.report import LEADER_PORT, Identity
from kubetron_trainer.storage.run_dir import RunDir

TRAINING_MODULE = "kubetron_trainer.worker"
SILENCE_SECONDS = (3.0, 20.0)  # the least and the most
SLURM_PORTS = 1000  # jobs may share a node


@dataclass(frozen=True)
class LauncherConfig:
    launch: Launch
    run_dir: RunDir
    index: int
    members: int
    node: str
    leader_host: str
    leader_port: int
    """0 lets a leader that is the only member take any."""
    is_pod: bool
    """Whether an operator watches over it, and replaces it."""
    termination_log: Path = Path("/dev/termination-log")
    training_module: str = TRAINING_MODULE
    pod: str = field(default_factory=lambda: str(uuid4()))
    """Stays the same when the pod's container is restarted."""
    address: str | None = None
    report_port: int | None = None
    """Where a follower answers the operator."""
    report_fd: int | None = None
    """A pipe to `kubetron run`, which draws its progress bar from the leader's reports."""

    @classmethod
    def in_pod(cls, launch: Launch) -> Self:
        return cls(
            launch=launch,
            run_dir=RunDir(Path(pod_contract.STORAGE_MOUNT, launch.recipe.storage.path or "")),
            index=int(os.environ[pod_contract.NODE_RANK_VARIABLE]),
            members=launch.recipe.resources.nodes,
            node=os.environ[pod_contract.NODE_NAME_VARIABLE],
            leader_host=os.environ[pod_contract.LEADER_VARIABLE],
            leader_port=LEADER_PORT,
            is_pod=True,
            pod=os.environ.get(pod_contract.POD_UID_VARIABLE) or str(uuid4()),
            address=os.environ.get(pod_contract.POD_ADDRESS_VARIABLE),
            report_port=LEADER_PORT,
        )

    @classmethod
    def in_slurm_job(cls, launch: Launch, folder: Path, leader_host: str) -> Self:
        """A job is a run: it keeps its id when it is requeued, and its script can be submitted again."""
        job = int(os.environ["SLURM_JOB_ID"])
        owner = launch.owner.model_copy(update={"uid": f"{launch.owner.uid}-{job}"})
        launch = launch.model_copy(update={"owner": owner})
        seat = replace(cls.alone(launch, folder), node=os.environ["SLURMD_NODENAME"])
        if launch.recipe.resources.nodes == 1:
            return seat
        return replace(
            seat,
            index=int(os.environ["SLURM_PROCID"]),
            members=launch.recipe.resources.nodes,
            leader_host=leader_host,
            leader_port=LEADER_PORT + job % SLURM_PORTS,
            address=socket.gethostname(),  # Slurm's name for a node need not resolve
        )

    @classmethod
    def alone(cls, launch: Launch, folder: Path) -> Self:
        """One launcher with the ranks of every node."""
        return cls(
            launch, RunDir(folder.absolute()), 0, 1, socket.gethostname(), "127.0.0.1", 0, is_pod=False
        )

    @property
    def is_alone(self) -> bool:
        """Nobody on another machine has to reach it."""
        return self.members == 1 and not self.is_pod

    @property
    def identity(self) -> Identity:
        return self.launch.identity

    @property
    def recovery(self) -> Recovery:
        return self.launch.recipe.recovery

    @property
    def silence_seconds(self) -> float:
        """After which the other end counts as lost: well before the operator replaces a silent pod."""
        least, most = SILENCE_SECONDS
        return min(max(least, self.recovery.node_loss_seconds / 3), most)

    @property
    def ranks(self) -> range:
        count = self.launch.recipe.resources.devices // self.members
        return range(self.index * count, (self.index + 1) * count)
