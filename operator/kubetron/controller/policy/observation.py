"""The input of the policy for one recipe, and the state that the policy finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from functools import cached_property

from kubetron.controller.queue.types import ScheduleResult
from kubetron.controller.settings import PROGRESS_SECONDS
from kubetron.manifests.placers.base import Placer
from kubetron.manifests.placers.pod_group import PodGroupPlacer
from kubetron.manifests.placers.registry import PLACERS, placer_for, placer_of_route
from kubetron.objects.pod import Pod, PodIssue
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.objects.status import SHORTAGES, Phase, Reason, Release, RunFolder, StageStatuses, StatusReason
from kubetron.placement.cluster import Node
from kubetron.placement.score import PlacementScore
from kubetron.planning.hardware import NodeLabels
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.runtime import PlacerName
from kubetron.recipe.schema.stages import StageSettings
from kubetron.report import Fault, Report, SavedCheckpoint
from kubetron.stages import StageName, StageReport


@dataclass(frozen=True)
class LaunchCheck:
    """What came of checking a recipe's spec."""

    in_force: Launch | None = None
    """What the pods should run. A refused edit leaves the one before it."""
    wanted: Launch | None = None
    """What the spec asks for, unless it is refused."""
    refusal: StatusReason | None = None
    folder: RunFolder | None = None
    """The launch's folder, and whose it is. None leaves the status's as it is."""
    is_barred: bool = False
    """Whether the refusal is of `in_force` too, which keeps the workload that it has and gets no other."""
    edit_obstacle: StatusReason | None = None
    """Why `wanted` could not start now. A live run goes on with `in_force` until it could."""
    left_claim: str | None = None
    """The claim of the launch before, if a new one has the same folder on another."""
    parent_wait: StatusReason | None = None
    """Why the run waits for another recipe. `wanted` is then None if it cannot even be checked yet."""
    is_awaited: bool = False
    """Whether another recipe has yet to start after this one."""
    replaced: Launch | None = None
    """The launch before, if `in_force` is new."""


@dataclass(frozen=True)
class StageCheck:
    """The stages of a run, brought up to date."""

    statuses: StageStatuses = field(default_factory=StageStatuses)
    settings: StageSettings = field(default_factory=StageSettings)
    report: StageReport | None = None
    """The latest from the stage that is at work, or has just ended."""


@dataclass(frozen=True)
class StorageCheck:
    """What came of bringing a run's claim up to date."""

    warnings: Sequence[str] = ()
    blocker: StatusReason | None = None
    """Why no workload may be made yet."""
    has_moved: bool = False
    """Whether the run's folder has just reached its new claim."""

    @property
    def is_moving(self) -> bool:
        return self.blocker is not None and self.blocker.reason is Reason.MOVING_FOLDER


@dataclass(frozen=True)
class Diagnostics:
    """What the cluster says about pods that have not started. It is asked only while there are some."""

    workload_event: PodIssue | None = None
    pod_event: PodIssue | None = None
    unbound_claim: str | None = None
    is_namespace_ending: bool = False
    placer_message: str | None = None
    """Why the placer keeps the workload suspended, or the pods of its PodGroup pending."""
    is_pod_group_lost: bool = False
    has_lost_pod_to_scheduler: bool = False
    """Whether the PodGroup's scheduler has evicted a pod since the others got their nodes."""


@dataclass(frozen=True)
class Observation:
    """Everything that `decide` knows about one recipe at one moment."""

    resource: RecipeResource
    launch_check: LaunchCheck
    now: datetime
    workload: Workload | None = None
    pods: tuple[Pod, ...] = ()
    deleted_pod_report: Report | None = None
    """The termination message of a pod 0 that has been deleted."""
    leader_report: Report | None = None
    follower_report: Report | None = None
    """From a launcher that has lost its leader."""
    diagnostics: Diagnostics = Diagnostics()
    storage: StorageCheck = StorageCheck()
    stages: StageCheck = field(default_factory=StageCheck)
    unready_nodes: Mapping[str, datetime] = field(default_factory=dict)
    """Since when each node that has a pod of this run has not been ready."""
    are_most_nodes_unready: bool = False
    """Of the whole cluster."""
    excluded_nodes: tuple[str, ...] = ()
    """Nodes that keep faulting and that the run can do without, where another placer chooses."""
    schedule_result: ScheduleResult | None = None
    """The queue's answer. None until a cycle has seen the run's entry, and under other placers."""
    placement_score: PlacementScore | None = None
    start_blocker: StatusReason | None = None
    """Why the run cannot start, apart from the queue."""
    nodes: Mapping[str, Node] = field(default_factory=dict)
    """All of the cluster's."""
    node_labels: NodeLabels = ()
    """Of the same nodes. They tell a new plan what GPUs there are."""
    progress_seconds: int = PROGRESS_SECONDS
    """The least time between two writes of the status that bring only progress."""
    default_placer: PlacerName = "kubetron"
    """The placer of `auto` for a recipe in no queue: `kueue` where Kueue takes such workloads too."""
    quota_refusal: StatusReason | None = None
    """Why a ResourceQuota forbids a run of another placer, which then makes no workload."""

    @cached_property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.has_ended]

    @cached_property
    def placer(self) -> Placer | None:
        launch, workload = self.launch_check.in_force, self.workload
        if launch is None:
            return None
        if self.launch_check.is_barred and workload:
            return placer_of_route(workload.route)
        placer = placer_for(launch, self.resource.labels, self.default_placer)
        # A run may have had Volcano's or KAI's label since before that meant anything, and is left alone.
        is_ours = workload and (workload.launch_hash, workload.route) == (launch.hash, "kubetron")
        return PLACERS["kubetron"] if is_ours and isinstance(placer, PodGroupPlacer) else placer

    @property
    def is_preempted(self) -> bool:
        """Whether the scheduler of the run's PodGroup is taking a node from it."""
        is_evicted = self.diagnostics.has_lost_pod_to_scheduler or any(pod.is_preempted for pod in self.gang)
        return is_evicted and isinstance(self.placer, PodGroupPlacer)

    @cached_property
    def settled_pods(self) -> list[Pod]:
        """The gang's pods that have a node, and are not on their way out."""
        return [pod for pod in self.gang if pod.node and not (pod.is_deleting or pod.has_ended)]

    @property
    def uses_operator_queue(self) -> bool:
        return self.placer is not None and self.placer.uses_operator_queue

    @cached_property
    def has_current_workload(self) -> bool:
        """Whether the workload is the one that the launch, its placer and the excluded nodes ask for."""
        launch, workload, placer = self.launch_check.in_force, self.workload, self.placer
        if not (launch and workload and placer) or workload.is_deleting:
            return False
        route = workload.route if self.launch_check.is_barred else placer.route(self.resource.labels)
        is_as_asked = workload.launch_hash == launch.hash and workload.route == route
        return is_as_asked and not any(pod.node in self.excluded_nodes for pod in self.live_pods)

    def is_inherited(self, checkpoint: SavedCheckpoint | None) -> bool:
        """Whether the checkpoint is older than the recipe."""
        return checkpoint is not None and checkpoint.time <= self.resource.created

    @property
    def is_vacated(self) -> bool:
        """Whether no pod is on a node, and none is about to be made."""
        workload = self.workload
        return not self.live_pods and (workload is None or workload.is_complete or workload.is_suspended)

    @property
    def shortage(self) -> StatusReason | None:
        """Why the queue gives the run no nodes.

        The status's reason stands until the queue has a new result, so that a restart writes nothing.
        """
        if self.schedule_result:
            return self.schedule_result.wait_reason
        return self.earlier_shortage if self.uses_operator_queue else self.quota_refusal

    @property
    def earlier_shortage(self) -> StatusReason | None:
        """The shortage that the status has."""
        condition = self.resource.status.condition("Scheduled")
        if condition and condition.reason in SHORTAGES:
            return StatusReason(Reason(condition.reason), condition.message)
        return None

    @cached_property
    def gang(self) -> list[Pod]:
        """The newest pod of each index in the launch that is in force, in rank order."""
        launch = self.launch_check.in_force
        current = (pod for pod in self.pods if launch and pod.launch_hash == launch.hash)
        newest = {pod.index: pod for pod in sorted(current, key=lambda pod: (pod.created, not pod.has_ended))}
        return [newest[index] for index in sorted(newest)]

    @cached_property
    def reports(self) -> list[Report]:
        """The reports of this recipe's launchers, of any launch, the freshest last."""
        known = [self.deleted_pod_report, *(pod.report for pod in self.pods), self.leader_report]
        return [report for report in known if report and report.identity.uid == self.resource.owner.uid]

    @cached_property
    def result(self) -> Report | None:
        """The final report of the launch that is in force, if it has ended."""
        launch = self.launch_check.in_force
        finals = (report for report in self.reports if report.outcome)
        return next((report for report in finals if launch and report.identity == launch.identity), None)


class Action(Enum):
    """What to do with a run's workload."""

    NONE = auto()
    START = auto()
    STOP = auto()


@dataclass(frozen=True)
class RunState:
    """The state of a run, as one reconcile finds it."""

    phase: Phase
    why: StatusReason
    action: Action = Action.NONE
    is_scheduled: bool = False
    is_settled: bool = False
    """Whether nothing will change until someone edits something."""
    fault: Fault | None = None
    """A fault that no launcher could report."""
    wants_pods: bool = False
    stage: StageName | None = None
    """The stage that should have pods, in place of training."""
    is_incomplete: bool = False
    """Whether the run has been given nodes, and not all of its pods are there to use them."""
    release: Release | None = None
    """Set when the gang has been incomplete for too long."""
