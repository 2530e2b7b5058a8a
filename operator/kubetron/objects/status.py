"""The status of a TrainingRecipe, and every reason that the operator gives in it.

The docstrings of the fields are the CRD's descriptions.
"""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal, Self

from pydantic import Field

from kubetron.parallelism.grid import sizes_in
from kubetron.placement.score import Spread
from kubetron.recipe.base import Json
from kubetron.recipe.pod_contract import STORAGE_MOUNT
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause, CopyStatus, Progress, Record, Restarts, SavedCheckpoint

MAX_MESSAGE_LENGTH = 8192


class Reason(StrEnum):
    """Every reason that the operator gives. docs/failures.md has an entry for each.

    A failed run's reason is the launcher's `Cause`, or one of the last group here.
    """

    VALID = "Valid"
    INVALID_RECIPE = "InvalidRecipe"
    PROFILE_NOT_FOUND = "ProfileNotFound"
    PRIORITY_CLASS_NOT_FOUND = "PriorityClassNotFound"
    NOT_ALLOWED = "NotAllowed"
    REJECTED = "Rejected"
    LAUNCH_UNREADABLE = "LaunchUnreadable"
    FOLDER_IN_USE = "FolderInUse"

    WAITING_FOR_PARENT = "WaitingForParent"
    PARENT_NOT_FOUND = "ParentNotFound"
    PARENT_FAILED = "ParentFailed"

    WAITING_FOR_NODES = "WaitingForNodes"
    WAITING_IN_LINE = "WaitingInLine"
    WAITING_FOR_KUEUE = "WaitingForKueue"
    QUEUED = "Queued"
    CANNOT_FIT = "CannotFit"
    OVER_QUOTA = "OverQuota"
    PREEMPTED = "Preempted"
    PODS_READY_TIMEOUT = "PodsReadyTimeout"

    WAITING_FOR_PODS = "WaitingForPods"
    PODS_SCHEDULED = "PodsScheduled"
    NAME_IN_USE = "NameInUse"
    CREATE_FAILED = "CreateFailed"
    CLAIM_UNBOUND = "ClaimUnbound"
    CLAIM_UNSUITABLE = "ClaimUnsuitable"
    OBJECT_MISSING = "ObjectMissing"
    CHECKING = "Checking"
    MOVING_FOLDER = "MovingFolder"
    MOVE_FAILED = "MoveFailed"
    UNSCHEDULABLE = "Unschedulable"

    PREPARING = "Preparing"
    WAITING_FOR_TRAINING = "WaitingForTraining"
    SKIPPED = "Skipped"

    STARTING = "Starting"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    MOUNT_FAILED = "MountFailed"
    CONTAINER_FAILED = "ContainerFailed"
    TRAINING = "Training"
    EXPORTING = "Exporting"
    RECOVERING = "Recovering"
    POD_SILENT = "PodSilent"
    PODS_NOT_CONNECTED = "PodsNotConnected"
    LEADER_UNREACHABLE = "LeaderUnreachable"

    STOPPING = "Stopping"
    SUSPENDED = "Suspended"
    RESUMED = "Resumed"
    REOPENED = "Reopened"

    COMPLETED = "Completed"
    WORKLOAD_FAILED = "WorkloadFailed"
    NO_RESULT = "NoResult"


SHORTAGES = {
    Reason.WAITING_FOR_NODES,
    Reason.WAITING_IN_LINE,
    Reason.CANNOT_FIT,
    Reason.OVER_QUOTA,
    Reason.PREEMPTED,
}
ROUTINE_REASONS = {
    Reason.VALID,
    Reason.WAITING_FOR_PARENT,
    Reason.WAITING_FOR_NODES,
    Reason.WAITING_IN_LINE,
    Reason.WAITING_FOR_KUEUE,
    Reason.PREEMPTED,
    Reason.QUEUED,
    Reason.WAITING_FOR_PODS,
    Reason.PODS_SCHEDULED,
    Reason.PREPARING,
    Reason.WAITING_FOR_TRAINING,
    Reason.SKIPPED,
    Reason.STARTING,
    Reason.TRAINING,
    Reason.EXPORTING,
    Reason.MOVING_FOLDER,
    Reason.STOPPING,
    Reason.SUSPENDED,
    Reason.RESUMED,
    Reason.REOPENED,
    Reason.COMPLETED,
}


@dataclass(frozen=True)
class StatusReason:
    """A reason and its message, as they go into a condition or an event."""

    reason: Reason | Cause
    message: str

    @property
    def is_warning(self) -> bool:
        return self.reason not in ROUTINE_REASONS


class RefusedError(Exception):
    """The recipe was refused, or the API server refused an object that it needs."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.why = StatusReason(reason, message)


type Phase = Literal[
    "Pending",
    "Preparing",
    "Queued",
    "Starting",
    "Running",
    "Recovering",
    "Exporting",
    "Suspended",
    "Succeeded",
    "Failed",
]
type ConditionType = Literal[
    "Validated",
    "Prepared",
    "Scheduled",
    "Running",
    "Trained",
    "Exported",
    "EditPending",
    "Suspended",
    "Succeeded",
    "Failed",
]
type StageState = Literal["Waiting", "Running", "Succeeded", "Skipped", "Failed"]
type Truth = Literal["True", "False", "Unknown"]


class Condition(Record):
    """One of a recipe's conditions, in the standard form of Kubernetes."""

    type: ConditionType
    """What the condition is about."""
    status: Truth
    """Whether it holds."""
    reason: str
    """Why, in one word. The failures page has an entry for each."""
    message: str
    """Why, in full."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int
    """The generation of the spec that it describes."""


class PlanSummary(Record):
    """The main figures of a recipe's plan."""

    parameters: int
    """The model's parameters."""
    layout: str
    """The parallel sizes, such as `tp8 pp8 vp2 cp4 dp2`."""
    gpus: int | None = None
    """The GPUs that the training pods request in all."""
    peak_memory_gib: float | None = Field(None, alias="peakMemoryGiB")
    """What the fullest device is predicted to allocate."""
    step_seconds: float | None = None
    """The predicted time of a step. A run on the CPU has none."""
    tokens_per_second: float | None = None
    """The predicted throughput, over all devices."""
    mfu: float | None = None
    """The predicted share of the GPUs' peak FLOPs that goes to the model."""
    gpu: str | None = None
    """The GPU model that those three are for."""
    hash: str | None = None
    """The hash of the resolved recipe that this describes."""

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each parallel dimension."""
        return sizes_in(self.layout)


class WorkloadReference(Record):
    """The kind and name of a run's workload."""

    kind: str
    """JobSet, PyTorchJob, TrainJob or Job."""
    name: str
    """Its name, which is also its pods' `kubetron.dev/recipe` label."""


class LaunchReference(Record):
    """The hashes that identify a frozen launch."""

    hash: str
    """The hash of the resolved recipe, which ends the name of the ConfigMap that holds it."""
    spec_digest: str
    """The hash of the latest spec that resolves to it."""


class RunFolder(Record):
    """Where a run's folder is, and whose it is."""

    claim_name: str
    """The claim that holds it."""
    path: str
    """Its path on that claim."""
    owner: str | None = None
    """The recipe that it belongs to. If that is another one, this one does not start."""
    location: str | None = None
    """The claim and the path as `pvc/CLAIM:PATH`, for `kubetron cp` and initFrom.checkpoint."""

    def locate(self) -> str:
        return f"pvc/{self.claim_name}:{self.path}"


class PlannedRun(Record):
    """The image, device and claim that a recipe will have, which `kubetron cp` needs before it starts."""

    image: str | None = None
    """The trainer's image."""
    device: str
    """As `resources.device`."""
    resource_name: str | None = None
    """As `resources.resourceName`."""
    storage: dict[str, str]
    """As `storage`, with its defaults."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        device, name = recipe.resources.device, recipe.resources.resource_name
        return cls(image=recipe.image, device=device, resource_name=name, storage=recipe.storage.to_json())

    def as_spec(self) -> Json:
        fields = self.to_json()
        resources = {key: fields.pop(key) for key in ("device", "resourceName") if key in fields}
        return fields | {"resources": resources}


class AvoidedNode(Record):
    """A node that a run keeps off, and why."""

    name: str
    """The node."""
    reason: Literal["NodeLost", "NodeRefused", "RepeatedFaults"]
    """`RepeatedFaults` lasts as long as the run, the others for ten minutes."""
    message: str
    """What happened."""
    time: datetime
    """When it was noticed."""

    @property
    def is_suspect(self) -> bool:
        return self.reason == "RepeatedFaults"


class CrashedPod(Record):
    """How often the trainer of one pod index has crashed beside a sidecar, for which the pod was deleted."""

    index: int
    """The pods' index."""
    count: int
    """Since the last checkpoint or edit."""
    uid: str
    """The last of those pods."""
    time: datetime
    """When it crashed."""


class Release(Record):
    """The record of a run that gave up its nodes, since some of its pods were missing for too long."""

    message: str
    """What was missing."""
    workload: str | None = None
    """The UID of the workload that was given up."""
    retry_time: datetime
    """When the run queues again."""
    failures: int = 0
    """How often in a row it had nodes and could not start on them. Each doubles the pause."""
    queued_time: datetime | None = None
    """Since the last such failure, this and not its age is its place in the queue."""


class NodeHold(Record):
    """For how long a run has held nodes, and the state of its gang timeout."""

    seconds: int = 0
    """For how long pods held nodes, up to `since`."""
    since: datetime | None = None
    """Since when they do now."""
    attempt: int = 0
    """The attempt that activeDeadlineSeconds is counted for."""
    earlier_attempts_seconds: int = 0
    """The time held before that attempt."""
    incomplete_since: datetime | None = None
    """Since when some pods are missing, for recovery.gangSeconds."""
    release: Release | None = None
    """Set from when the run gives up its nodes for want of some pods, until it trains."""

    def held_seconds(self, now: datetime) -> int:
        return self.seconds + (max(0, int((now - self.since).total_seconds())) if self.since else 0)


class QueueStatus(Record):
    """Where a run stands in Kubetron's queue."""

    position: int | None = None
    """Its number among the runs that wait for the same nodes. The first is 1."""
    expected_start_time: datetime | None = None
    """When it should start, by the time left of the runs ahead of it. Absent where that is unknown."""
    borrowing: bool | None = None
    """Whether it runs on nodes that it gives back when a run ahead of it can start."""
    preemption: str | None = None
    """Why it had to give up its nodes, until it has others."""

    @property
    def remark(self) -> str | None:
        """Its place or its loan, in words."""
        if self.borrowing:
            return "its nodes are borrowed, so it saves and queues again if a run ahead of it needs them"
        if self.position is None:
            return None
        if start := self.expected_start_time:
            return f"number {self.position} in line, and should start by {start:%Y-%m-%d %H:%M} UTC"
        return f"number {self.position} in line; it is not known when enough nodes will be free"


class ExportReference(Record):
    """Where a run's exported model is."""

    path: str
    """Its folder, as the trainer sees it."""
    location: str | None = None
    """That folder as `pvc/CLAIM:PATH`, for `kubetron cp` and initFrom.checkpoint."""


class StageStatus(Record):
    """How far one stage has come."""

    state: StageState
    """`Skipped` leaves its work to the training pods."""
    reason: str
    """Why, in one word."""
    message: str
    """What it does, waits for or has made."""
    digest: str | None = None
    """The hash of what preparing depends on. While it stays the same, the stage is not repeated."""
    job: str | None = None
    """Its latest Job."""
    pods: int | None = None
    """The pods of that Job, once the first has asked for more."""
    done_bytes: int | None = None
    """Of the text that it has tokenized, or the files that it has written."""
    total_bytes: int | None = None
    """The same, in all."""
    progress_time: datetime | None = None
    """When those two were last refreshed."""
    start_time: datetime | None = None
    """When it began, or began to wait for its pod."""
    completion_time: datetime | None = None
    """When it ended."""

    @property
    def is_done(self) -> bool:
        return self.state in ("Succeeded", "Skipped")

    @property
    def is_over(self) -> bool:
        return self.is_done or self.state == "Failed"

    @property
    def why(self) -> StatusReason:
        return StatusReason(Cause(self.reason) if self.reason in Cause else Reason(self.reason), self.message)

    def timed(self, now: datetime) -> Self:
        started = self.start_time or (now if self.job else None)
        ended = (self.completion_time or now) if self.is_over else None
        return self.model_copy(update={"start_time": started, "completion_time": ended})


class StageStatuses(Record):
    """The stages of the launch that is in force."""

    prepare: StageStatus | None = None
    """Downloading, tokenizing and checking the data."""
    train: StageStatus | None = None
    """Set once the last step is saved, if an export follows. `progress` has the steps."""
    export: StageStatus | None = None
    """Writing the export."""
    upload: StageStatus | None = None
    """Finishing `checkpoint.copyTo`, while the run is suspended or after it has failed."""
    edit: StageStatus | None = None
    """Preparing the data of an edit, while the run trains on as it was."""

    @property
    def entries(self) -> list[StageStatus]:
        return [entry for _, entry in self if entry]

    @property
    def failed(self) -> StageStatus | None:
        """The stage that has failed the run."""
        return next((each for each in (self.prepare, self.export) if each and each.state == "Failed"), None)

    @property
    def has_work_left(self) -> bool:
        """Apart from an export that waits for training."""
        return any(
            each and not each.is_over
            for each in (self.prepare, self.train and self.export, self.upload, self.edit)
        )

    @property
    def leaves_export(self) -> bool:
        """Whether training pods should leave the export to its stage."""
        return self.export is not None and not self.export.is_over

    def having(self, **entries: StageStatus | None) -> Self:
        return self.model_copy(update=entries)

    def timed(self, now: datetime) -> Self:
        return self.having(**{name: entry.timed(now) for name, entry in self if entry})


class Status(Record):
    """The status of a TrainingRecipe."""

    observed_generation: int = 0
    """The generation of the spec that this describes."""
    phase: Phase = "Pending"
    """The conditions in one word."""
    reason: str | None = None
    """The message in one word. The failures page has an entry for each."""
    message: str = ""
    """What is happening, or what is in the way."""
    conditions: list[Condition] = Field(
        [], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Validated, Prepared, Scheduled, Running, Trained, Exported, EditPending, Suspended, Succeeded and
    Failed."""
    continuation: str | None = None
    """If the run went on from an earlier recipe's checkpoint: the step, that recipe, and what differs."""
    warnings: list[str] = Field([])
    """What deserves a look but does not stop the run."""
    plan: PlanSummary | None = None
    """What the recipe amounts to."""
    launch: LaunchReference | None = None
    """The frozen recipe that is in force."""
    planned: PlannedRun | None = None
    """Until there is a launch: the image, device and claim that it will have."""
    trained_launch: str | None = None
    """The hash of the earlier launch that trained the newest checkpoint, until the one in force has saved."""
    stages: StageStatuses | None = None
    """The work of CPU pods before and after training. Absent for a run that has none."""
    workload: WorkloadReference | None = None
    """What keeps the pods alive."""
    folder: RunFolder | None = None
    """The run's folder, which is one recipe's for as long as that recipe exists."""
    queue: QueueStatus | None = None
    """Its place in line while it waits, or that its nodes are borrowed."""
    moving_from: str | None = None
    """The claim that holds the run's folder, until that has been copied to the one in `folder`."""
    placement: dict[str, Spread] = Field({})
    """How far the groups of each dimension are spread, from where the pods really are."""
    progress: Progress | None = None
    """How far training has come. It is refreshed every 30 seconds."""
    progress_time: datetime | None = None
    """When `progress` was last refreshed."""
    checkpoint: SavedCheckpoint | None = None
    """The newest whole checkpoint."""
    export: ExportReference | None = None
    """The exported model."""
    copy_status: CopyStatus | None = Field(None, alias="copy")
    """The run's copy in `checkpoint.copyTo`."""
    restarts: Restarts = Restarts()
    """Faults so far."""
    goodput: float | None = None
    """The share of the time holding devices that went into steps that were kept."""
    tenure: NodeHold = NodeHold()
    """The run's hold on its devices."""
    avoided_nodes: list[AvoidedNode] = Field([])
    """Nodes that the run keeps off while it has a choice."""
    crashed_pods: list[CrashedPod] | None = None
    """The crashes that count towards recovery.maxRestarts and whose pods are gone."""

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def is_past_training(self) -> bool:
        """Whether the run has ended, or has only its export left."""
        return self.has_ended or (self.stages is not None and self.stages.train is not None)

    @property
    def copy_shortfall(self) -> str | None:
        """What `checkpoint.copyTo` lacks of the newest checkpoint and the export, in words."""
        copy = self.copy_status
        return copy.shortfall(self.checkpoint, has_export=self.export is not None) if copy else None

    @property
    def is_folder_mismatch(self) -> bool:
        """Whether the run has failed because its launcher refused the folder."""
        failed = self.condition("Failed")
        return self.phase == "Failed" and failed is not None and failed.reason == Cause.FOLDER_MISMATCH

    @property
    def may_have_trained(self) -> bool:
        """Whether the run has made a step, or could have with no word of it yet."""
        if self.progress and self.progress.step:
            return True
        running = self.condition("Running")
        is_at_it = running is not None and running.reason in (Reason.TRAINING, Reason.LEADER_UNREACHABLE)
        return is_at_it or (self.checkpoint is not None and not self.is_folder_mismatch)

    @property
    def is_live(self) -> bool:
        """Whether the run is on its nodes and has trained there, or is starting with nothing in its way."""
        running = self.condition("Running")
        is_starting = running is not None and running.reason in (Reason.STARTING, Reason.LEADER_UNREACHABLE)
        return self.phase in ("Running", "Recovering") or (self.phase == "Starting" and is_starting)

    @property
    def trained_hash(self) -> str | None:
        """The hash of the launch that made the run's steps, where that is known."""
        has_trained = self.progress is not None and not self.is_folder_mismatch
        return self.trained_launch or (self.launch.hash if self.launch and has_trained else None)

    def located(self) -> Self:
        """The status with each `location` filled in. During a move, they are on the old claim."""
        if self.folder is None:
            return self
        claim = self.moving_from or self.folder.claim_name
        places = {"folder": self.folder, "checkpoint": self.checkpoint, "export": self.export}
        update = {}
        for name, place in places.items():
            if isinstance(place, RunFolder | SavedCheckpoint | ExportReference):
                folder = RunFolder(claim_name=claim, path=place.path.removeprefix(f"{STORAGE_MOUNT}/"))
                update[name] = place.model_copy(update={"location": folder.locate()})
        return self.model_copy(update=update)

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def differs_beyond_progress(self, other: "Status") -> bool:
        """Whether more differs than what a run that trains has written at intervals."""
        fields = ("progress", "progress_time", "checkpoint", "goodput")
        return self != other.model_copy(update={name: getattr(self, name) for name in fields})

    def holds(self, kind: ConditionType) -> bool:
        """Whether that condition is True."""
        condition = self.condition(kind)
        return condition is not None and condition.status == "True"


@dataclass(frozen=True)
class Event:
    """A Kubernetes event to record on a recipe."""

    reason: str
    message: str
    is_warning: bool = True
