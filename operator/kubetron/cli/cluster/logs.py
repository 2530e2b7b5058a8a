"""Finds the pod of a rank or a stage, and prints its log or follows it through new pods and stages."""

import json
import re
import sys
import time
from dataclasses import dataclass, replace
from datetime import datetime

from kubetron.cli.cluster import runs
from kubetron.cli.cluster.client import RETRY_SECONDS, ClusterClient, NotFoundError, ServerUnreachableError
from kubetron.cli.options import UsageError
from kubetron.cli.views.status import ending_fault, printable, reasons
from kubetron.manifests import kinds, names
from kubetron.manifests.backends.job import INDEX_LABEL
from kubetron.manifests.backends.registry import BACKENDS_BY_KIND, trainer_among
from kubetron.manifests.kinds import POD
from kubetron.objects.pod import JOB_LABEL, Pod
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import StageStatus, Status
from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE
from kubetron.recipe.pod_contract import CONTAINER

STAMPED = re.compile(rb"(?P<time>\d{4}-\d\d-\d\dT\S+) (?P<text>.*)")
TRAIN = "train"
WHAT_IS_KEPT = "; the run's folder has metrics.jsonl, and any traceback in generations/"


class PodLog:
    """The log of one pod index. Only the log goes to standard output."""

    def __init__(
        self,
        client: ClusterClient,
        run: RecipeResource,
        rank: int | None,
        tail: int | None,
        stage: str | None = None,
    ) -> None:
        """Without a `stage`, it goes from each stage to the next."""
        self._client, self._run, self._tail = client, run, tail
        self._given_stage, self._stage = stage, stage or _stage_that_matters(run.status)
        self._choice = _choose_rank(client, run, rank)
        self._pod_uid: str | None = None
        self._printed_until = b""
        self._notice = ""

    def print_so_far(self) -> None:
        if not (pod := self._pod()):
            raise UsageError(self._absence())
        self._copy(pod)

    def follow(self) -> None:
        """Prints the log as it grows, until the run is over, or the stage that was asked for."""
        while True:
            try:
                self._run = runs.refresh(self._client, self._run)
                self._catch_up()
                if (later := self._next_stage()) != self._stage:
                    self._stage, self._tail = later, None
                    continue
                if self._is_over():
                    return
            except NotFoundError:  # the pod went between the list and the read
                pass
            except ServerUnreachableError as error:
                if runs.is_over(self._run):
                    raise
                self._notify(f"still trying: {error}")
            time.sleep(RETRY_SECONDS)

    def _entry(self) -> StageStatus | None:
        """The stage's status. For `prepare`, that of an edit's data comes first."""
        stages = self._run.status.stages
        if stages is None or self._stage == TRAIN:
            return None
        return stages.export if self._stage == "export" else stages.edit or stages.prepare

    def _is_over(self) -> bool:
        entry = self._entry() if self._given_stage else None
        return runs.is_over(self._run) or (entry is not None and entry.is_over)

    def _next_stage(self) -> str:
        """No stage is passed over that has come and gone between two looks."""
        status = self._run.status
        if self._given_stage:
            return self._stage
        now = _stage_that_matters(status)
        if self._stage == "prepare" and now != "prepare":
            return TRAIN
        has_exported = (
            status.stages and status.stages.train and status.stages.export and status.stages.export.job
        )
        return "export" if has_exported else now

    def _pod(self) -> Pod | None:
        if self._stage == TRAIN:
            return _pod_of(self._client, self._run, self._choice)
        if not ((entry := self._entry()) and entry.job):
            return None
        selector = f"{names.STAGE_OF_LABEL}={self._run.owner.uid},{JOB_LABEL}={entry.job},{INDEX_LABEL}=0"
        started = [
            Pod.of(body) for body in self._client.items(POD, labelSelector=selector) if _has_started(body)
        ]
        return max(started, key=lambda pod: (pod.created, not pod.has_ended), default=None)

    @property
    def _subject(self) -> str:
        return self._choice.why if self._stage == TRAIN else f"the {self._stage} stage"

    def _catch_up(self) -> None:
        pod = self._pod()
        self._choice = replace(self._choice, failed_at=None)  # next, whichever pod has taken its place
        if pod:
            self._copy(pod, follow="true")
        elif self._next_stage() != self._stage:
            return
        elif not self._is_over():
            self._notify(f"waiting for the pod of {self._subject}")
        elif self._pod_uid is None:
            raise UsageError(self._absence())

    def _copy(self, pod: Pod, **query: str) -> None:
        if pod.uid != self._pod_uid:
            self._notify(f"{self._subject}: pod {pod.name} on {pod.node}")
            self._tail = None if self._pod_uid else self._tail  # a replacement's log is all new
            self._pod_uid, self._printed_until = pod.uid, b""
        if seen := self._printed_until:
            query["sinceTime"] = seen.decode()
        elif self._tail is not None:
            query["tailLines"] = str(self._tail)
        container = _container_of(self._run) if self._stage == TRAIN else CONTAINER
        for line in self._client.lines(
            POD, f"/{pod.name}/log", container=container, timestamps="true", **query
        ):
            if not (stamped := STAMPED.fullmatch(line)):  # the kubelet's own complaint
                self._notify(line.decode(errors="replace"))
            elif stamped["time"] > seen:  # sinceTime counts in whole seconds, so some lines come again
                sys.stdout.buffer.write(stamped["text"] + b"\n")
                sys.stdout.buffer.flush()
                self._printed_until = max(self._printed_until, stamped["time"])

    def _absence(self) -> str:
        status, (_, message) = self._run.status, next(reasons(self._run))
        absence = f"no pod has a log of {self._subject}"
        absence += WHAT_IS_KEPT if status.progress and self._stage == TRAIN else ""
        return printable(f"{absence}\n{self._run.owner.name} is {status.phase}: {message}")

    def _notify(self, notice: str) -> None:
        if notice != self._notice:
            print(printable(f"kubetron: {notice}"), file=sys.stderr, flush=True)
        self._notice = notice


@dataclass(frozen=True)
class RankChoice:
    """The rank whose log is shown, and why."""

    index: int
    """Of the pod. The ranks in one share its log."""
    why: str
    failed_at: datetime | None = None
    """The pod that had the index then matters, not its replacement."""


def _stage_that_matters(status: Status) -> str:
    """The stage that runs or has failed. Of a run that has succeeded, it is training."""
    stages = status.stages
    if stages and stages.train:
        return "export" if stages.export and not stages.export.is_done else TRAIN
    return "prepare" if stages and stages.prepare and not stages.prepare.is_done else TRAIN


def _choose_rank(client: ClusterClient, run: RecipeResource, rank: int | None) -> RankChoice:
    if rank is not None:
        return RankChoice(_index_of(client, run, rank), f"rank {rank}")
    status = run.status
    fault = status.restarts.last if status.phase == "Recovering" else ending_fault(status)
    if fault and fault.rank is not None:
        why = f"rank {fault.rank}, which failed ({fault.cause})"
        return RankChoice(_index_of(client, run, fault.rank, may_be_gone=True), why, fault.time)
    if fault and fault.node:
        there = map(Pod.of, _pods(client, run, fieldSelector=f"spec.nodeName={fault.node}"))
        if crashed := [pod for pod in there if pod.crash]:
            return RankChoice(
                crashed[-1].index, f"the launcher that died ({fault.cause})", crashed[-1].created
            )
    return RankChoice(0, "rank 0, which logs the loss")


def _pod_of(client: ClusterClient, run: RecipeResource, choice: RankChoice) -> Pod | None:
    """The chosen index's pod, among those that have a log."""
    if not (workload := run.status.workload):
        return None
    label = BACKENDS_BY_KIND[workload.kind].index_label
    pods = [Pod.of(body) for body in _pods(client, run, f"{label}={choice.index}") if _has_started(body)]
    at_the_time = [pod for pod in pods if choice.failed_at and pod.created <= choice.failed_at]
    return next(reversed(at_the_time or pods), None)


def _container_of(run: RecipeResource) -> str:
    workload = run.status.workload
    return BACKENDS_BY_KIND[workload.kind].container if workload else CONTAINER


def _index_of(client: ClusterClient, run: RecipeResource, rank: int, *, may_be_gone: bool = False) -> int:
    if rank == 0:
        return 0
    if not (launch := run.status.launch):
        raise UsageError(f"{run.owner.name} has no ranks yet; see `kubetron status {run.owner.name}`")
    frozen = client.get(kinds.CONFIG_MAP, names.config_map_name(run.owner, launch.hash))
    # Not as a Launch, which would refuse the fields of a newer operator.
    resources = json.loads(frozen["data"][LAUNCH_FILE])["recipe"]["resources"]
    nodes, devices = int(resources["nodes"]), int(resources["devicesPerNode"])
    if rank >= nodes * devices and not may_be_gone:
        raise UsageError(
            f"--rank {rank}: {run.owner.name} has {nodes} x {devices} = {nodes * devices} ranks;"
            f" use 0 to {nodes * devices - 1}"
        )
    return min(rank // devices, nodes - 1)


def _pods(client: ClusterClient, run: RecipeResource, *labels: str, **selectors: str) -> list[Json]:
    """The run's pods, the oldest first."""
    selector = ",".join([f"{names.UID_LABEL}={run.owner.uid}", *labels])
    found = client.items(kinds.POD, labelSelector=selector, **selectors)
    return sorted(found, key=lambda body: (body["metadata"]["creationTimestamp"], not Pod.of(body).has_ended))


def _has_started(body: Json) -> bool:
    containers = body.get("status", {}).get("containerStatuses", [])
    return bool(trainer_among(containers, body["metadata"]["labels"]).get("containerID"))
