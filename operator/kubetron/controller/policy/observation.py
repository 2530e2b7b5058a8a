"""The input of the policy for one recipe, and the state that it finds.

Everything that `decide` knows about one recipe at one moment.

The state of a run, as one pass of the controller finds it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from functools import cached_property

from kubetron.controller.queue.types import ScheduleResult
from kubetron.manifests.placers.base import Placer
from kubetron.manifests.placers.registry import placer_for
from kubetron.objects.pod import Pod, PodIssue
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.objects.status import SHORTAGES, Phase, Reason, Release, StatusReason
from kubetron.placement.cluster import Node
from kubetron.placement.score import Achieved
from kubetron.recipe.launch import Launch
from kubetron.report import Fault, Report

PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class LaunchCheck:
    in_force: Launch | None = None
    """What the pods should run. A refused edit leaves the one before it."""
    wanted: Launch | None = None
    """What the spec asks for, unless it is refused."""
    refusal: StatusReason | None = None


@dataclass(frozen=True)
class Diagnostics:
    """What the cluster says about pods that have not started. It is asked only while there are some."""

    workload_event: PodIssue | None = None
    pod_event: PodIssue | None = None
    unbound_claim: str | None = None
    is_namespace_ending: bool = False
    placer_message: str | None = None
    """Why the placer keeps the workload suspended."""


@dataclass(frozen=True)
class Observation:
    resource: RecipeResource
    admission: LaunchCheck
    now: datetime
    workload: Workload | None = None
    pods: tuple[Pod, ...] = ()
    departed: Report | None = None
    """The last words of pods that have been deleted."""
    leader_report: Report | None = None
    follower_report: Report | None = None
    """From a launcher that has lost its leader."""
    clues: Diagnostics = Diagnostics()
    unready_nodes: Mapping[str, datetime] = field(default_factory=dict)
    """Since when, for those that have a pod of this run."""
    is_cluster_dark: bool = False
    """Most of all nodes are not ready."""
    left_out: tuple[str, ...] = ()
    """Nodes that keep faulting and that the run can do without, where another placer chooses."""
    verdict: ScheduleResult | None = None
    achieved: Achieved | None = None
    obstacle: StatusReason | None = None
    """Why the run cannot start, apart from the queue."""
    nodes: Mapping[str, Node] = field(default_factory=dict)
    """All of the cluster's, whose labels tell a new plan what GPUs there are."""
    progress_seconds: int = PROGRESS_SECONDS
    """The least time between two writes of the status that bring only progress."""

    @cached_property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.has_ended]

    @cached_property
    def placer(self) -> Placer | None:
        launch = self.admission.in_force
        return placer_for(launch, self.resource.labels) if launch else None

    @property
    def uses_operator_queue(self) -> bool:
        return self.placer is not None and self.placer.uses_operator_queue

    @cached_property
    def has_current_workload(self) -> bool:
        launch, workload, placer = self.admission.in_force, self.workload, self.placer
        if not (launch and workload and placer) or workload.is_deleting:
            return False
        route = placer.route(self.resource.labels)
        is_as_asked = workload.launch_hash == launch.hash and workload.route == route
        return is_as_asked and not any(pod.node in self.left_out for pod in self.live_pods)

    @property
    def is_vacated(self) -> bool:
        """No pod is on a node, and none is about to be made."""
        workload = self.workload
        return not self.live_pods and (workload is None or workload.is_complete or workload.is_suspended)

    @property
    def shortage(self) -> StatusReason | None:
        """The queue's last word stands until it has a new one, so that a restart writes nothing."""
        if self.verdict:
            return self.verdict.obstacle
        return self.earlier_shortage if self.uses_operator_queue else None

    @property
    def earlier_shortage(self) -> StatusReason | None:
        condition = self.resource.status.condition("Scheduled")
        if condition and condition.reason in SHORTAGES:
            return StatusReason(Reason(condition.reason), condition.message)
        return None

    @cached_property
    def gang(self) -> list[Pod]:
        """The newest pod of each index in the launch that is in force, in rank order."""
        launch = self.admission.in_force
        current = (pod for pod in self.pods if launch and pod.launch_hash == launch.hash)
        newest = {pod.index: pod for pod in sorted(current, key=lambda pod: (pod.created, not pod.has_ended))}
        return [newest[index] for index in sorted(newest)]

    @cached_property
    def reports(self) -> list[Report]:
        """What launchers of this recipe have said, of any launch, the freshest last."""
        heard = [self.departed, *(pod.report for pod in self.pods), self.leader_report]
        return [report for report in heard if report and report.identity.uid == self.resource.owner.uid]

    @cached_property
    def result(self) -> Report | None:
        launch = self.admission.in_force
        endings = (report for report in self.reports if report.outcome)
        return next((report for report in endings if launch and report.identity == launch.identity), None)


class Action(Enum):
    NONE = auto()
    START = auto()
    STOP = auto()


@dataclass(frozen=True)
class RunState:
    phase: Phase
    why: StatusReason
    action: Action = Action.NONE
    is_scheduled: bool = False
    is_settled: bool = False
    """Nothing will change until someone edits something."""
    fault: Fault | None = None
    """One that no launcher could report."""
    wants_pods: bool = False
    is_incomplete: bool = False
    """The run has been given nodes, and not all of its pods are there to use them."""
    release: Release | None = None
    """It has been so for too long."""
