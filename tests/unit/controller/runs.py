"""A run on a virtual clock, and the records that describe it."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from kubetron.controller.policy.decide import decide
from kubetron.controller.policy.observation import LaunchCheck, Observation
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.objects.status import Status
from kubetron.recipe.merge import merge
from kubetron.report import Activity, Cause, Fault, Progress, Report
from tests.support.recipes import OWNER, launch_of, tiny

START = datetime(2026, 1, 1, tzinfo=UTC)
FAULT = Fault(cause=Cause.OUT_OF_MEMORY, message="no room", rank=1, node="n1", time=START)


def ended(pods, final_report):
    return tuple(
        replace(pod, has_ended=True, running_since=None, exit_code=0, report=final_report) for pod in pods
    )


class Run:
    """Feeds each decision's status into the next."""

    def __init__(self, nodes=2, placer="scheduler", **sections):
        batch = {"steps": 100, "globalBatchSize": 24}
        spec = tiny(resources={"nodes": nodes}, training=batch, scheduling={"placer": placer}, **sections)
        self.resource = RecipeResource(OWNER, "1", 1, spec, Status(), START)
        self.launch, self.now = launch_of(spec), START
        self.workload = Workload("w", OWNER.uid, self.launch.hash, START, route=placer)
        self.pods = tuple(
            Pod(f"p{i}", f"u{i}", OWNER.uid, self.launch.hash, i, START, f"n{i}", running_since=START)
            for i in range(nodes)
        )

    def report(self, step=1, **fields):
        defaults = {"identity": self.launch.identity, "activity": Activity.TRAINING}
        return Report(progress=Progress(step=step, steps=100), **defaults | fields)

    def see(self, after=0, **facts):
        self.now += timedelta(seconds=after)
        facts = {"workload": self.workload, "pods": self.pods} | facts
        decision = decide(
            Observation(self.resource, LaunchCheck(self.launch, self.launch), self.now, **facts)
        )
        self.resource = replace(self.resource, status=decision.status)
        return decision

    def edit(self, **sections):
        spec = merge(self.resource.spec, sections)
        self.resource = replace(self.resource, spec=spec, generation=self.resource.generation + 1)
        return launch_of(spec)

    def training(self):
        self.see(leader_report=self.report())
        return self
