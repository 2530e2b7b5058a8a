"""The schema of how and where a run executes: resources, storage, scheduling and recovery.

None of it changes what is trained.
"""

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Literal

from pydantic import Field

from kubetron.recipe.base import Count, CountOrZero, Json, ObjectName, Section, Text
from kubetron.recipe.problems import Problem

# The two levels that every topology has.
CLUSTER = "cluster"
NODE = "node"
HOSTNAME_LABEL = "kubernetes.io/hostname"

LABEL_KEY = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"

MAX_NODES = 100_000  # the most that an Indexed Job allows
NAMESPACE = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


type Device = Literal["gpu", "cpu", "A100", "H100", "H200", "B200", "GB200", "GB300"]
type BackendName = Literal["jobset", "pytorchjob", "job", "trainjob"]
type PlacerName = Literal["kubetron", "kueue", "volcano", "kai", "scheduler"]
type Grouping = Literal["any", "nested", "disjoint", "consecutive", "none"]
"""Which pods a placer can keep within one domain of the topology: any sets of them, subgroups within
subgroups, one layer of subgroups, only pods with consecutive indices, or none."""

AUTO_BACKENDS: tuple[BackendName, ...] = ("jobset", "pytorchjob", "job")  # as `auto` prefers them
BACKEND_NAMES: tuple[BackendName, ...] = (*AUTO_BACKENDS, "trainjob")
GROUPINGS: dict[PlacerName, Grouping] = {
    "kubetron": "any",
    "kueue": "consecutive",
    "volcano": "disjoint",
    "kai": "nested",
    "scheduler": "none",
}
SCHEDULER_NAMES: dict[PlacerName, str] = {"volcano": "volcano", "kai": "kai-scheduler"}


class Resources(Section):
    """`resources`: the number of pods, and the devices of each."""

    nodes: int = Field(1, ge=1, le=MAX_NODES)
    """Pods, each meant for a node of its own."""
    devices_per_node: int = Field(1, ge=1, le=128)
    """Workers in each pod, one for each GPU."""
    device: Device = "gpu"
    """`gpu` is any GPU. A GPU model keeps the pods off nodes whose labels, NVIDIA's or the cloud's, name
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
    """One environment variable of the trainer's container."""

    name: str = Field(pattern=r"^[ -<>-~]+$")
    """The variable's name."""
    value: str | None = Field(None, repr=False)
    """Its value, which is written to no file of the run's folder. A token belongs in a Secret."""
    value_from: Json | None = None
    """Where to read it from, as in a container."""


class Volume(Section):
    """A further PersistentVolumeClaim to mount."""

    claim_name: ObjectName
    """A PersistentVolumeClaim in the recipe's namespace."""
    mount_path: str = Field(pattern=r"^/")
    """Where the trainer sees it."""
    read_only: bool = False
    """Whether it is mounted read-only."""


class SecretKey(Section):
    """A reference to one key of a Secret."""

    name: ObjectName
    """A Secret in the recipe's namespace."""
    key: Text = "token"
    """The key within it."""


class HuggingFace(Section):
    """`huggingface`: the credentials for the hub."""

    token_secret_ref: SecretKey | None = None
    """The hub token, for gated repositories. Only the trainer's pods read it."""


class ObjectStore(Section):
    """`objectStore`: how `s3://`, `gs://` and `az://` URLs are reached."""

    secret_name: ObjectName | None = None
    """A Secret in the recipe's namespace, whose keys become variables of the run's pods, such as
    AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Default: the pod's cloud identity."""
    endpoint: str | None = Field(None, max_length=2048, pattern=r"^https?://\S+$")
    """The server of `s3://` URLs, as https://minio.example.com:9000. Default: AWS_ENDPOINT_URL, or AWS."""
    region: str | None = Field(None, max_length=64, pattern=r"^[-A-Za-z0-9_]+$")
    """The region of `s3://` URLs. Default: AWS_REGION, or us-east-1."""


class Storage(Section):
    """`storage`: the claim and the folder that hold the run."""

    claim_name: ObjectName | None = None
    """An existing claim that all pods can mount. Without it a claim is made, which outlives the recipe.
    Editing it copies the run's folder to that claim."""
    path: Text | None = None
    """The run's folder on the volume. Default: `<namespace>/<name>`. On a claim that the profile names,
    it must begin with the namespace."""
    size: str | None = Field(None, max_length=64, pattern=r"^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$")
    """The size of the claim to make. Raising it expands the claim, with no restart. Default: room for the
    checkpoints kept and one being written."""
    storage_class_name: str | None = None
    """The class of the claim to make. Default: the cluster's."""
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] | None = None
    """The mode of the claim to make. Default: ReadWriteOnce for one node, ReadWriteMany for more."""


class Level(Section):
    """One level of a cluster's network, such as a rack or a leaf switch."""

    name: str = Field(min_length=1, max_length=63)
    """What recipes and the status call it, such as `leaf`."""
    node_label: str = Field(max_length=317, pattern=LABEL_KEY)
    """The node label whose value names a domain of this level."""
    nvlink: bool = False
    """Whether NVLink joins the nodes of one domain, as in a GB200 rack."""
    cost: float | None = Field(None, gt=0, le=1_000_000)
    """What a byte pays to leave a domain of this level, where leaving NVLink costs 1. Default: 1 with
    `nvlink`; otherwise 2 for the narrowest level, and twice as much for each wider one."""


class KeepWithin(Section):
    """`scheduling.keepWithin`: the level of the topology that each kind of group may not leave."""

    tensor: Text | None = None
    """The level that no tensor-parallel group may leave: one of the profile's topology, `node`, or
    `cluster`, which lifts a profile's limit."""
    context: Text | None = None
    """The same, for context-parallel groups."""
    expert: Text | None = None
    """The same, for expert-parallel groups."""
    data: Text | None = None
    """The same, for the groups that exchange gradients."""
    pipeline: Text | None = None
    """The same, for pipelines."""
    all: Text | None = Field(None)
    """The same, for the whole run."""

    @property
    def limits(self) -> dict[str, str]:
        """The level of each field that limits something."""
        return {field: level for field, level in self.to_json().items() if level != CLUSTER}


class Scheduling(Section):
    """`scheduling`: the kind of workload, and who places its pods."""

    backend: Literal["auto"] | BackendName = "auto"
    """The kind of workload. `auto` takes JobSet if it is installed, else PyTorchJob, else a plain Job,
    and passes over a kind that the cluster's Kueue does not manage. `trainjob` is for Kubeflow Trainer 2."""
    placer: Literal["auto"] | PlacerName = "auto"
    """Who admits the pods and chooses their nodes. `auto` is `kueue`, `volcano` or `kai` for a recipe that
    has that one's queue label, `kueue` in a namespace with a default queue, and else `kubetron`. `scheduler`
    holds no pod back, as autoscaled pools need."""
    queue: ObjectName | None = Field(None, max_length=63)
    """The queue of Kueue, Volcano or KAI, for a recipe without that placer's queue label. Default: Volcano's
    or KAI's default queue."""
    kai_topology: ObjectName | None = None
    """The Topology of KAI that has the profile's levels. Without it KAI is told of no preference, and of
    `keepWithin` under the profile's name."""
    keep_within: KeepWithin = KeepWithin()
    """Hard limits, as levels of the profile's topology. The run waits until they can be met."""

    @property
    def is_placed_by_kubetron(self) -> bool:
        """As far as the spec tells: a label on the recipe can still give `auto` to another placer."""
        return self.placer in ("auto", "kubetron")

    @property
    def grouping(self) -> Grouping:
        return GROUPINGS["kubetron" if self.placer == "auto" else self.placer]


class Deadlines(Section):
    """`recovery.deadlines`: the seconds that each activity other than a step may take."""

    start: Count = 1800
    """From the start of the workers until they have found each other. The first step may take as long."""
    download: Count = 14400
    """Fetching the weights of `initFrom`, and each wait for a hub or a store that is busy or unreachable."""
    data: Count = 86400
    """Tokenizing and indexing the data."""
    load: Count = 3600
    """Building the model and loading a checkpoint."""
    evaluation: Count = 3600
    """One micro-batch of an evaluation."""
    save: Count = 3600
    """One save, also one that is written beside training."""
    export: Count = 14400
    """The export."""


class Recovery(Section):
    """`recovery`: how long a run waits after a fault, and how often it restarts."""

    max_restarts: CountOrZero = 3
    """Restarts allowed since the last new checkpoint. Evictions and lost pods are free."""
    stall_seconds: Count = 600
    """How long training may go without a micro-batch's pass before the workers are restarted."""
    node_loss_seconds: int = Field(60, ge=5, le=86400)
    """How long a node or pod may be silent before its pod is replaced."""
    gang_seconds: Count = 900
    """How long some pods may hold their devices while others are missing. Then all queue again."""
    on_divergence: Literal["fail", "ignore"] | None = None
    """What to do about a loss that rises far and stays there. `fail`, the default, ends the run, and the next
    attempt starts from the last checkpoint before the rise. `ignore` trains on."""
    deadlines: Deadlines = Deadlines()
    """The seconds that each activity other than a step may take before the workers count as stalled."""

    @property
    def ignores_divergence(self) -> bool:
        return self.on_divergence == "ignore"


def level_names(levels: Sequence[Level]) -> list[str]:
    """The names of all levels, widest first. A level's index here is its depth."""
    return [CLUSTER, *(level.name for level in levels), NODE]


def level_problems(levels: Sequence[Level]) -> Iterator[Problem]:
    """What is wrong with a profile's topology."""
    for index, level in enumerate(levels):
        field, wider = f"topology[{index}]", levels[:index]
        if level.name in (CLUSTER, NODE):
            yield Problem(f"{field}.name", f"the level {level.name} is implied", "remove or rename this one")
        elif any(other.name == level.name for other in wider):
            yield Problem(f"{field}.name", f"two levels are called {level.name}", "give each its own name")
        elif any(other.node_label == level.node_label for other in wider):
            yield Problem(f"{field}.nodeLabel", f"two levels read {level.node_label}", "keep one")
        elif wider and wider[-1].nvlink and not level.nvlink:
            message = f"{level.name} lies inside {wider[-1].name}, which is NVLink"
            yield Problem(f"{field}.nvlink", message, "list the levels widest first, or set it to true")


def normal_path(*parts: str) -> PurePosixPath:
    """Where a path in the pod leads, however it is spelled."""
    return PurePosixPath("/", posixpath.normpath(posixpath.join("/", *parts)).lstrip("/"))
