"""How and where a run executes. None of it changes what is trained."""

import posixpath
from pathlib import PurePosixPath
from typing import Literal

from pydantic import Field

from kubetron.recipe.section import Json, ObjectName, Section, Text
from kubetron.recipe.topology import KeepWithin

MAX_NODES = 100_000  # the most that an Indexed Job allows
NAMESPACE = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"

type Device = Literal["gpu", "cpu", "A100", "H100", "H200", "B200", "GB200", "GB300"]
type Backend = Literal["jobset", "pytorchjob", "job"]
type Placer = Literal["kubetron", "kueue", "scheduler"]

BACKENDS: tuple[Backend, ...] = ("jobset", "pytorchjob", "job")  # as `auto` prefers them


def normal_path(*parts: str) -> PurePosixPath:
    """Where a path in the pod leads, however it is spelled."""
    return PurePosixPath("/", posixpath.normpath(posixpath.join("/", *parts)).lstrip("/"))


class Resources(Section):
    nodes: int = Field(1, ge=1, le=MAX_NODES)
    """Pods, each meant for a node of its own."""
    devices_per_node: int = Field(1, ge=1, le=128)
    """Workers in each pod, one for each GPU."""
    device: Device = "gpu"
    """`gpu` is any GPU. A GPU model keeps the pods off nodes whose `nvidia.com/gpu.product` label names
    another. `cpu` is for trying things out."""
    resource_name: Text | None = None
    """The extended resource to request for each device. Default: nvidia.com/gpu, or none with `cpu`."""

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


class EnvVar(Section):
    name: str = Field(pattern=r"^[ -<>-~]+$")
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: Json | None = None
    """Where to read it from, as in a container."""


class Volume(Section):
    claim_name: ObjectName
    """A PersistentVolumeClaim in the recipe's namespace."""
    mount_path: str = Field(pattern=r"^/")
    """Where the trainer sees it."""
    read_only: bool = False
    """Whether it is mounted read-only."""


class SecretKey(Section):
    name: ObjectName
    """A Secret in the recipe's namespace."""
    key: Text = "token"
    """The key within it."""


class HuggingFace(Section):
    token_secret_ref: SecretKey | None = None
    """The hub token, for gated repositories. Only the trainer's pods read it."""


class Storage(Section):
    claim_name: ObjectName | None = None
    """An existing claim that all pods can mount. Without it a claim is made, which outlives the recipe."""
    path: Text | None = None
    """The run's folder on the volume. Default: `<namespace>/<name>`. On a claim that the profile names,
    it must begin with the namespace."""
    size: str | None = Field(None, max_length=64, pattern=r"^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$")
    """The size of the claim to make. Default: room for the checkpoints kept and one being written."""
    storage_class_name: str | None = None
    """The class of the claim to make. Default: the cluster's."""
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] | None = None
    """The mode of the claim to make. Default: ReadWriteOnce for one node, ReadWriteMany for more."""


class Scheduling(Section):
    backend: Literal["auto"] | Backend = "auto"
    """The kind of workload. `auto` takes JobSet if it is installed, else PyTorchJob, else a plain Job."""
    placer: Literal["auto"] | Placer = "auto"
    """Who admits the pods and chooses their nodes. `auto` is `kueue` for a recipe that has the label
    `kueue.x-k8s.io/queue-name`, else `kubetron`. `scheduler` holds no pod back, as autoscaled pools need."""
    keep_within: KeepWithin = KeepWithin()
    """Hard limits, as levels of the profile's topology. The run waits until they can be met."""
