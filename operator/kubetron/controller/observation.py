"""Everything that `decide` knows about one recipe at one moment."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from kubetron.controller.reasons import Why
from kubetron.controller.records import Pod, RecipeResource, Trouble, Workload
from kubetron.recipe.launch import Launch
from kubetron.report import Identity, Report


@dataclass(frozen=True)
class Admission:
    in_force: Launch | None = None
    """What the pods should run. A refused edit leaves the one before it."""
    wanted: Launch | None = None
    """What the spec asks for, unless it is refused."""
    refusal: Why | None = None


@dataclass(frozen=True)
class Clues:
    """What the cluster says about pods that have not started. It is asked only while there are some."""

    workload_event: Trouble | None = None
    pod_event: Trouble | None = None
    unbound_claim: str | None = None
    is_namespace_ending: bool = False


@dataclass(frozen=True)
class Observation:
    resource: RecipeResource
    admission: Admission
    now: datetime
    workload: Workload | None = None
    pods: tuple[Pod, ...] = ()
    departed: Report | None = None
    """The last words of pods that have been deleted."""
    leader_report: Report | None = None
    clues: Clues = Clues()
    obstacle: Why | None = None
    """Why the attempt to start, just now, failed."""

    @cached_property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.has_ended]

    @cached_property
    def has_current_workload(self) -> bool:
        launch, workload = self.admission.in_force, self.workload
        return bool(launch and workload and workload.launch_hash == launch.hash and not workload.is_deleting)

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
        return next((report for report in endings if launch and report.identity == identity_of(launch)), None)


def identity_of(launch: Launch) -> Identity:
    return Identity(uid=launch.owner.uid, hash=launch.hash, attempt=launch.recipe.attempt)
