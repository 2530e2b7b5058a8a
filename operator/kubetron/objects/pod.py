"""Views of pods: the runs' own, and the room that any pod takes on its node."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Self

from pydantic import ValidationError

from kubetron.manifests import names
from kubetron.manifests.backends.job import TRACKING_FINALIZER
from kubetron.manifests.backends.registry import BACKENDS, trainer_among
from kubetron.manifests.placers.kubetron import GATE
from kubetron.manifests.placers.pod_group import AXES_ANNOTATION, SUBGROUP_GATE
from kubetron.placement.cluster import Amounts, pod_requests
from kubetron.recipe.base import Json
from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE, NODE_ANNOTATION
from kubetron.recipe.pod_template import items_at, map_at, required_terms
from kubetron.recipe.schema.spec import RECIPE_KIND
from kubetron.report import Report
from kubetron.stages import StageReport

MAX_LOG_TAIL = 1000
JOB_LABEL = "batch.kubernetes.io/job-name"
CRASH_REASONS = ("Error", "OOMKilled", "StartError")
PREEMPTED = ("DisruptionTarget", "True", "PreemptionByScheduler")
ENDED = ("Succeeded", "Failed")


@dataclass(frozen=True, slots=True)
class PodIssue:
    """Why a pod does not run, as Kubernetes gives the reason and the message."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Crash:
    """A death of the launcher's container, which no launcher could report."""

    time: datetime
    count: int
    is_out_of_memory: bool


@dataclass(frozen=True, slots=True)
class Pod:
    """One of a run's pods."""

    name: str
    uid: str
    recipe_uid: str
    launch_hash: str
    index: int
    created: datetime
    node: str | None = None
    address: str | None = None
    is_deleting: bool = False
    has_ended: bool = False
    """Whether it has succeeded or failed, and so holds no device."""
    running_since: datetime | None = None
    """Set while its launcher runs."""
    exit_code: int | None = None
    report: Report | None = None
    """What its launcher left as the termination message."""
    issue: PodIssue | None = None
    crash: Crash | None = None
    gated_terms: list[Json] | None = None
    """Its required node affinity, while it is behind Kubetron's gate."""
    pinned_to: str | None = None
    subgroup_axes: tuple[str, ...] | None = None
    """The axes that its subgroup goes by, while it waits behind a gate to be labeled with that."""
    is_preempted: bool = False
    """Whether a scheduler has said that it takes the pod's node for another."""
    is_tracked: bool = False
    """Whether it has the Job controller's finalizer."""
    is_orphan: bool = False
    """Only its recipe owns it: the chart was uninstalled while it ran."""
    bound_at: datetime | None = None
    finished_at: datetime | None = None
    deleted_at: datetime | None = None
    grace_ends_at: datetime | None = None
    """When its grace period ends, once it is being deleted."""
    has_only_sidecars: bool = False
    """Whether the trainer has exited for good, and another plain container keeps the pod running."""
    was_oom_killed: bool = False
    """Whether the kernel has killed any of the trainer's processes, even if the launcher lived to report."""
    memory_limit: str | None = None
    requests: Amounts | None = None
    """With all that admission has added."""
    node_fields: Json = field(default_factory=dict)
    """Its `nodeSelector` and `tolerations`, likewise."""

    @property
    def is_gated(self) -> bool:
        return self.gated_terms is not None

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
        labels = metadata.get("labels", {})
        index = next((labels[b.index_label] for b in BACKENDS.values() if b.index_label in labels), "")
        containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        trainer = trainer_among(containers, labels)
        state = trainer.get("state", {})
        report = _parse_report(trainer, Report)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            recipe_uid=labels.get(names.UID_LABEL, ""),
            launch_hash=labels.get(names.LAUNCH_LABEL, ""),
            index=int(index) if index.isdecimal() else -1,
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            node=spec.get("nodeName"),
            address=status.get("podIP"),
            is_deleting="deletionTimestamp" in metadata,
            has_ended=status.get("phase") in ENDED,
            running_since=_time(state.get("running", {}).get("startedAt")),
            exit_code=state.get("terminated", {}).get("exitCode"),
            report=report,
            issue=None if report else _issue(status, containers),
            crash=None if report or "deletionTimestamp" in metadata else _crash(status, trainer),
            gated_terms=required_terms(spec) if {"name": GATE} in spec.get("schedulingGates", []) else None,
            pinned_to=_pinned_to(metadata),
            subgroup_axes=_subgroup_axes(metadata, spec),
            is_preempted="deletionTimestamp" in metadata and _is_preempted(status),
            is_tracked=TRACKING_FINALIZER in metadata.get("finalizers", []),
            is_orphan=[owner["kind"] for owner in metadata.get("ownerReferences", [])] == [RECIPE_KIND],
            bound_at=_time(_scheduled_condition(status).get("lastTransitionTime"))
            if spec.get("nodeName")
            else None,
            deleted_at=_deleted_at(metadata),
            grace_ends_at=_time(metadata.get("deletionTimestamp")),
            finished_at=_time(state.get("terminated", {}).get("finishedAt")),
            has_only_sidecars=_has_only_sidecars(body, trainer),
            was_oom_killed=_last_exit(trainer).get("reason") == "OOMKilled",
            memory_limit=_memory_limit(spec, trainer),
            requests=_requests(spec),
            node_fields=node_fields(spec),
        )


@dataclass(frozen=True, slots=True)
class StagePod:
    """One pod of a prepare or export stage."""

    recipe_uid: str
    job: str
    pod: Pod
    report: StageReport | None = None
    """What it left as the termination message."""

    @property
    def is_live(self) -> bool:
        return not (self.pod.has_ended or self.pod.is_deleting or self.pod.exit_code is not None)

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, status, pod = body["metadata"], body.get("status", {}), Pod.of(body)
        labels = metadata.get("labels", {})
        trainer = trainer_among(status.get("containerStatuses", []), labels)
        # A report of a passing error is a crash too, and so is an init container's.
        exits = (_crash(status, each) for each in (trainer, *status.get("initContainerStatuses", [])))
        has_exited = (pod.has_ended or pod.exit_code is not None) and not pod.is_deleting
        crash = next(filter(None, exits), None) if has_exited else None
        pod = replace(pod, crash=crash, report=None)
        return cls(
            labels.get(names.STAGE_OF_LABEL, ""),
            labels.get(JOB_LABEL, ""),
            pod,
            _parse_report(trainer, StageReport),
        )


@dataclass(frozen=True, slots=True)
class PodUsage:
    """The room that a pod, a run's or any other, takes on a node."""

    node: str
    requests: Amounts
    recipe_uid: str | None = None
    is_lasting: bool = True
    """Whether it may stay for ever: it is no run's or stage's, and is not being deleted."""

    @classmethod
    def of(cls, body: Json, *, is_of_a_run: bool = False) -> Self | None:
        """None for a pod that takes no room. Raises ValueError for a malformed quantity.

        A pod takes room from when it is bound, nominated by the scheduler or pinned, until it has ended.
        """
        metadata, status = body.get("metadata") or {}, body.get("status") or {}
        labeled_uid = (metadata.get("labels") or {}).get(names.UID_LABEL)
        pinned_to = _pinned_to(metadata) if labeled_uid else None
        node = body["spec"].get("nodeName") or status.get("nominatedNodeName") or pinned_to
        if status.get("phase") in ENDED or not node:
            return None
        recipe_uid = labeled_uid if is_of_a_run else None
        is_of_a_stage = names.STAGE_OF_LABEL in (metadata.get("labels") or {})
        is_lasting = not (recipe_uid or is_of_a_stage) and "deletionTimestamp" not in metadata
        return cls(str(node), pod_requests(body["spec"]), recipe_uid, is_lasting)


def node_fields(spec: Json) -> Json:
    """Where a RuntimeClass, or a namespace's settings, tell admission to put a pod."""
    return {key: spec[key] for key in ("nodeSelector", "tolerations") if key in spec}


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _deleted_at(metadata: Json) -> datetime | None:
    grace_ends_at = _time(metadata.get("deletionTimestamp"))
    return grace_ends_at and grace_ends_at - timedelta(seconds=metadata.get("deletionGracePeriodSeconds", 0))


def _has_only_sidecars(body: Json, trainer: Json) -> bool:
    exited = trainer.get("state", {}).get("terminated")
    is_restarted = (
        body["spec"].get("restartPolicy") == "OnFailure" and "deletionTimestamp" not in body["metadata"]
    )
    if exited is None or is_restarted:
        return False
    return any(
        "terminated" not in each.get("state", {}) for each in items_at(body, "status", "containerStatuses")
    )


def _memory_limit(spec: Json, trainer: Json) -> str | None:
    own = (each for each in items_at(spec, "containers") if each.get("name") == trainer.get("name"))
    limits = (map_at(owner, "resources", "limits").get("memory") for owner in [*own, spec])
    return next(filter(None, limits), None)


def _requests(spec: Json) -> Amounts | None:
    try:
        return pod_requests(spec)
    except ValueError:  # too large a quantity, in a pod that only has a run's labels
        return None


def _pinned_to(metadata: Json) -> str | None:
    node: str | None = metadata.get("annotations", {}).get(NODE_ANNOTATION)
    return node


def _subgroup_axes(metadata: Json, spec: Json) -> tuple[str, ...] | None:
    if {"name": SUBGROUP_GATE} not in spec.get("schedulingGates", []):
        return None
    return tuple(metadata.get("annotations", {}).get(AXES_ANNOTATION, "").split(","))


def _is_preempted(status: Json) -> bool:
    return any(
        (item["type"], item["status"], item.get("reason")) == PREEMPTED
        for item in status.get("conditions", [])
    )


def _scheduled_condition(status: Json) -> Json:
    return next((item for item in status.get("conditions", []) if item["type"] == "PodScheduled"), {})


def _last_exit(container: Json) -> Json:
    exits: list[Json | None] = [container.get(key, {}).get("terminated") for key in ("state", "lastState")]
    return exits[0] or exits[1] or {}


def _parse_report[R: (Report, StageReport)](container: Json, kind: type[R]) -> R | None:
    message = _last_exit(container).get("message", "")
    try:
        return kind.model_validate_json(message) if message else None
    except ValidationError:  # the tail of a log
        return None


def _crash(status: Json, trainer: Json) -> Crash | None:
    exited = _last_exit(trainer)
    is_disrupted = any(item["type"] == "DisruptionTarget" for item in status.get("conditions", []))
    was_stopped = exited.get("exitCode") in (0, INTERRUPTED_EXIT_CODE)
    if (
        is_disrupted
        or was_stopped
        or exited.get("reason") not in CRASH_REASONS
        or not exited.get("finishedAt")
    ):
        return None
    # Kubeflow restarts a container in its pod, where the Job controller makes another pod.
    count = max(1, trainer.get("restartCount", 0) + ("running" not in trainer.get("state", {})))
    return Crash(datetime.fromisoformat(exited["finishedAt"]), count, exited["reason"] == "OOMKilled")


def _issue(status: Json, containers: list[Json]) -> PodIssue | None:
    if (condition := _scheduled_condition(status)).get("status") == "False":
        is_gated = condition.get("reason") == "SchedulingGated"
        return None if is_gated else PodIssue(condition.get("reason", ""), condition.get("message", ""))
    if status.get("phase") == "Failed" and status.get("reason"):  # the kubelet refused or evicted it
        return PodIssue(status["reason"], status.get("message", ""))
    for container in containers:
        state, exited = container.get("state", {}), _last_exit(container)
        if "running" not in state and exited.get("exitCode"):
            tail = exited.get("message", "").strip()[-MAX_LOG_TAIL:]
            message = f"container {container['name']} exited with code {exited['exitCode']}"
            return PodIssue(exited.get("reason", "Error"), f"{message}: {tail}" if tail else message)
        if (waiting := state.get("waiting", {})).get("message"):
            return PodIssue(waiting.get("reason", ""), waiting["message"])
    return None
