"""The status of a TrainingRecipe."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from kubetron.report import Progress, Record, Restarts, SavedCheckpoint

type Phase = Literal["Pending", "Starting", "Running", "Recovering", "Suspended", "Succeeded", "Failed"]
type ConditionType = Literal["Validated", "Scheduled", "Running", "Suspended", "Succeeded", "Failed"]
type Truth = Literal["True", "False", "Unknown"]


class Condition(Record):
    type: ConditionType
    """What the condition is about."""
    status: Truth
    """Whether it holds."""
    reason: str
    """Why, in one word. The troubleshooting page has an entry for each."""
    message: str
    """Why, in full."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int
    """The generation of the spec that it describes."""


class PlanSummary(Record):
    parameters: int
    """The model's parameters."""
    layout: str
    """The parallel sizes, such as `tp8 pp8 vp2 cp4 dp2`."""


class WorkloadReference(Record):
    kind: str
    """JobSet, PyTorchJob or Job."""
    name: str
    """Its name, which is also its pods' `kubetron.dev/recipe` label."""


class LaunchReference(Record):
    hash: str
    """The hash of the resolved recipe, which ends the name of the ConfigMap that holds it."""
    spec_digest: str
    """The hash of the spec that it was resolved from."""


class Status(Record):
    observed_generation: int = 0
    """The generation of the spec that this describes."""
    phase: Phase = "Pending"
    """The conditions in one word."""
    message: str = ""
    """What is happening, or what is in the way."""
    conditions: list[Condition] = Field(
        [], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Validated, Scheduled, Running, Suspended, Succeeded and Failed."""
    warnings: list[str] = Field([])
    """What deserves a look but does not stop the run."""
    plan: PlanSummary | None = None
    """What the recipe amounts to."""
    launch: LaunchReference | None = None
    """The frozen recipe that is in force."""
    workload: WorkloadReference | None = None
    """What keeps the pods alive."""
    progress: Progress | None = None
    """How far training has come. It is refreshed every 30 seconds."""
    progress_time: datetime | None = None
    """When `progress` was last refreshed."""
    checkpoint: SavedCheckpoint | None = None
    """The newest whole checkpoint."""
    restarts: Restarts = Restarts()
    """Faults so far."""

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: ConditionType) -> bool:
        condition = self.condition(kind)
        return condition is not None and condition.status == "True"
