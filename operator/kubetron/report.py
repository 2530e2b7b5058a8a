"""What launchers report to the operator: over HTTP while they run, and in result.json when they end.

An operator and a trainer image may be of different releases, so unknown keys are ignored and new ones
need a default. The loss curve is small enough for a status: `step:loss` pairs, on one line.
"""

import math
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

FORMAT_VERSION = 1
LEADER_PORT = 29400
REPORT_PATH = "/report"
MAX_LISTED = 64  # of absent launchers, and of suspect nodes
MAX_POINTS = 64  # of the loss curve


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


class Record(BaseModel):
    """Immutable JSON data with camelCase keys, which ignores the keys that it does not know."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        allow_inf_nan=False,
        frozen=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
    )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class VersionedRecord(Record):
    """A record that is stored, and so says which format it has."""

    format_version: int = FORMAT_VERSION


class Identity(Record):
    """What tells one launch from every other, so that a stale pod or result is never believed."""

    uid: str
    hash: str
    attempt: int


class Activity(StrEnum):
    """What the workers are doing. Each activity has a deadline of its own."""

    JOINING = "Joining"
    STARTING = "Starting"
    DOWNLOADING = "Downloading"
    WAITING_TO_DOWNLOAD = "WaitingToDownload"
    PREPARING_DATA = "PreparingData"
    LOADING = "Loading"
    TRAINING = "Training"
    EVALUATING = "Evaluating"
    SAVING = "Saving"
    EXPORTING = "Exporting"


class Outcome(StrEnum):
    """How a run has ended."""

    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Cause(StrEnum):
    """Why the workers stopped. docs/failures.md has an entry for each."""

    WORKER_ERROR = "WorkerError"
    WORKER_KILLED = "WorkerKilled"
    STALLED = "Stalled"
    CONTAINER_CRASHED = "ContainerCrashed"
    POD_LOST = "PodLost"
    NODE_LOST = "NodeLost"
    INTERRUPTED = "Interrupted"
    OUT_OF_MEMORY = "OutOfMemory"
    NON_FINITE_LOSS = "NonFiniteLoss"
    DIVERGED = "Diverged"
    BAD_DATA = "BadData"
    BAD_CONFIGURATION = "BadConfiguration"
    DOWNLOAD_FAILED = "DownloadFailed"
    NO_DEVICE = "NoDevice"
    STORAGE_ERROR = "StorageError"
    DAMAGED_CHECKPOINT = "DamagedCheckpoint"
    FOLDER_MISMATCH = "FolderMismatch"
    DEADLINE_EXCEEDED = "DeadlineExceeded"

    @property
    def is_exempt_from_budget(self) -> bool:
        """Whether it is not the run's doing, and so is not charged to recovery.maxRestarts."""
        return self in (Cause.POD_LOST, Cause.NODE_LOST, Cause.INTERRUPTED, Cause.DAMAGED_CHECKPOINT)

    @property
    def gives_up_checkpoints(self) -> bool:
        """Whether the next attempt may start from an earlier checkpoint than the last, or from none."""
        return self in (Cause.NON_FINITE_LOSS, Cause.DIVERGED)

    @property
    def is_retried(self) -> bool:
        return self.is_exempt_from_budget or self in (
            Cause.WORKER_ERROR,
            Cause.WORKER_KILLED,
            Cause.STALLED,
            Cause.STORAGE_ERROR,
            Cause.DOWNLOAD_FAILED,
        )


class Progress(Record):
    """How far training has come, and how fast it goes."""

    step: int
    """The last step done."""
    steps: int
    """Steps in all."""
    loss: float | None = None
    """The training loss at that step."""
    validation_loss: float | None = None
    """The latest validation loss."""
    test_loss: float | None = None
    """The loss on the test split, once training has ended."""
    tokens_per_second: float | None = None
    """Recent throughput, over all devices."""
    step_seconds: float | None = None
    """The mean time of recent steps."""
    seconds_since_step: int | None = None
    """Only in a long step or evaluation, once a minute while micro-batches pass: the time since `step`."""
    peak_memory_gib: float | None = Field(None, alias="peakMemoryGiB")
    """The most that any device has allocated since the workers started. On the CPU, the most that any
    worker has had resident."""
    gpu: str | None = None
    """Rank 0's GPU, as its driver names it."""
    mfu: float | None = None
    """The model's FLOPs at that throughput, as a share of the GPUs' peak. It needs a GPU that the planner
    knows."""
    eta: datetime | None = None
    """When training should end, at the recent pace."""
    loss_curve: str | None = None
    """Up to 64 samples of the training loss over the whole run, as `step:loss` with spaces between."""


class SavedCheckpoint(Record):
    """A checkpoint that has been committed."""

    step: int
    """The step that it holds."""
    path: str
    """Its folder, as the trainer sees it."""
    location: str | None = None
    """In a status: that folder as `pvc/CLAIM:PATH`, for `kubetron cp` and initFrom.checkpoint."""
    time: datetime
    """When it was complete."""
    trained_seconds: float = 0
    """The time that its steps took."""


class CopyStatus(Record):
    """How far a run's copy in `checkpoint.copyTo` has come."""

    url: str
    """Where the copy is."""
    step: int | None = None
    """The step of its newest checkpoint, which a run that loses its volume goes on from."""
    time: datetime | None = None
    """When that checkpoint was saved."""
    export: str | None = None
    """The URL of the export, once it has been copied."""
    pending_since: datetime | None = None
    """Since when the copy has lacked the newest checkpoint, or the export."""
    error: str | None = None
    """Why the last try failed. Training goes on, and so do the tries."""

    def shortfall(self, checkpoint: SavedCheckpoint | None, *, has_export: bool = False) -> str | None:
        """What the copy of a run that has stopped lacks, in words."""
        lacking = [f"step {checkpoint.step}"] if checkpoint and checkpoint.step != self.step else []
        lacking += ["the export"] if has_export and not self.export else []
        if not lacking:
            return None
        has = (
            f", which ends at step {self.step}"
            if self.step and checkpoint and checkpoint.step != self.step
            else ""
        )
        return (
            f"{' and '.join(lacking)} did NOT reach {self.url}{has}{f': {self.error}' if self.error else ''}"
        )


class Fault(Record):
    """One failure of a worker, a pod or a node."""

    cause: Cause
    """The kind of fault."""
    message: str
    """The error."""
    rank: int | None = None
    """The rank that failed first."""
    node: str | None = None
    """The node that it ran on."""
    time: datetime = Field(default_factory=now)
    """When it happened."""

    def __str__(self) -> str:
        rank = None if self.rank is None else f"rank {self.rank}"
        place = " on ".join(filter(None, [rank, self.node]))
        return f"{place}: {self.message}" if place else self.message


class Restarts(Record):
    """How often a run has restarted, and why."""

    count: int = 0
    """How often the workers have been restarted after a fault."""
    by_cause: dict[str, int] = Field({})
    """The same count, for each cause."""
    lost_steps: int = 0
    """Steps that were made and had to be made again."""
    last: Fault | None = None
    """The latest fault, whether or not a restart followed."""


class Absence(Record):
    """A launcher that had joined, went silent without leaving, and is not back."""

    index: int
    seconds: float
    """Since it was last heard."""


class Report(VersionedRecord):
    """A launcher's account of its run."""

    identity: Identity
    outcome: Outcome | None = None
    activity: Activity = Activity.JOINING
    joined: int = 0
    recovering: bool = False
    progress: Progress | None = None
    checkpoint: SavedCheckpoint | None = None
    restarts: Restarts = Restarts()
    warnings: list[str] = Field([])
    kept_seconds: float = 0
    """Time spent in steps that are kept, over all launches of this UID."""
    absent: list[Absence] = Field([])
    """A follower's report has index 0 here, while it has lost its leader."""
    suspect_nodes: list[str] = Field([])
    """Nodes that are blamed for repeated faults."""
    export: str | None = None
    """The folder of the finished export."""
    copy_status: CopyStatus | None = Field(None, alias="copy")
    continuation: str | None = None
    """That the run goes on from another recipe's checkpoint: the step, and what differs. A later leader
    may not repeat it."""


type Point = tuple[int, float]


def parse_loss_curve(curve: str | None) -> list[Point]:
    """The points of a loss curve. It comes from a user's image, so what is no point is passed over."""
    points: dict[int, float] = {}
    for pair in (curve or "").split():
        step, _, loss = pair.partition(":")
        with suppress(ValueError):
            points[int(step)] = float(loss)
    return sorted((step, loss) for step, loss in points.items() if math.isfinite(loss))


def append_loss_point(curve: str | None, step: int, loss: float | None) -> str | None:
    """A loss curve that ends at `step`, so a run that has gone back forgets the steps that it lost."""
    points = [point for point in parse_loss_curve(curve) if point[0] < step]
    if loss is not None:
        points.append((step, loss))
    while len(points) > MAX_POINTS:
        # The point that leaves the smallest gap, which keeps both ends and spaces the rest about evenly.
        del points[min(range(1, len(points) - 1), key=lambda at: points[at + 1][0] - points[at - 1][0])]
    return " ".join(f"{step}:{loss:.5g}" for step, loss in points) or None
