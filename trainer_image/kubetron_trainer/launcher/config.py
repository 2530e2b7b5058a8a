"""One launcher's settings, as a pod, a Slurm job or a local run gives them."""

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
KEEP_ALIVE_TIMEOUT_SECONDS = (3.0, 20.0)  # the least and the most
SLURM_PORTS = 1000  # jobs may share a node


@dataclass(frozen=True)
class LauncherConfig:
    """What one launcher runs, which of the run's agents it is, and where its leader is."""

    launch: Launch
    run_dir: RunDir
    index: int
    """The pod's index, which decides its ranks. Pod 0 leads."""
    agent_count: int
    node: str
    leader_host: str
    leader_port: int
    """With 0, a leader that has no followers takes any free port."""
    is_pod: bool
    """Whether an operator watches over it, and replaces it."""
    termination_log: Path = Path("/dev/termination-log")
    training_module: str = TRAINING_MODULE
    pod_uid: str = field(default_factory=lambda: str(uuid4()))
    """Stays the same when the pod's container is restarted."""
    address: str | None = None
    """Where followers can reach it, if it leads."""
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
            agent_count=launch.recipe.resources.nodes,
            node=os.environ[pod_contract.NODE_NAME_VARIABLE],
            leader_host=os.environ[pod_contract.LEADER_VARIABLE],
            leader_port=LEADER_PORT,
            is_pod=True,
            pod_uid=os.environ.get(pod_contract.POD_UID_VARIABLE) or str(uuid4()),
            address=os.environ.get(pod_contract.POD_ADDRESS_VARIABLE),
            report_port=LEADER_PORT,
        )

    @classmethod
    def in_slurm_job(cls, launch: Launch, folder: Path, leader_host: str) -> Self:
        """The job's id joins the run's UID: a requeued job is the same run, one submitted again is not."""
        job = int(os.environ["SLURM_JOB_ID"])
        owner = launch.owner.model_copy(update={"uid": f"{launch.owner.uid}-{job}"})
        launch = launch.model_copy(update={"owner": owner})
        config = replace(cls.standalone(launch, folder), node=os.environ["SLURMD_NODENAME"])
        if launch.recipe.resources.nodes == 1:
            return config
        return replace(
            config,
            index=int(os.environ["SLURM_PROCID"]),
            agent_count=launch.recipe.resources.nodes,
            leader_host=leader_host,
            leader_port=LEADER_PORT + job % SLURM_PORTS,
            address=socket.gethostname(),  # Slurm's name for a node need not resolve
        )

    @classmethod
    def standalone(cls, launch: Launch, folder: Path) -> Self:
        """One launcher with the ranks of every node."""
        return cls(
            launch=launch,
            run_dir=RunDir(folder.absolute()),
            index=0,
            agent_count=1,
            node=socket.gethostname(),
            leader_host="127.0.0.1",
            leader_port=0,
            is_pod=False,
        )

    @property
    def is_standalone(self) -> bool:
        """Whether nothing on another machine has to reach it."""
        return self.agent_count == 1 and not self.is_pod

    @property
    def identity(self) -> Identity:
        return self.launch.identity

    @property
    def recovery(self) -> Recovery:
        return self.launch.recipe.recovery

    @property
    def keep_alive_timeout(self) -> float:
        """Seconds after which a silent peer counts as lost: well before the operator replaces its pod."""
        least, most = KEEP_ALIVE_TIMEOUT_SECONDS
        return min(max(least, self.recovery.node_loss_seconds / 3), most)

    @property
    def ranks(self) -> range:
        """The global ranks of this launcher's workers."""
        count = self.launch.recipe.resources.devices // self.agent_count
        return range(self.index * count, (self.index + 1) * count)
