"""Slim records of the cluster's objects: all that the pure functions see, and all that the cache keeps."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

from pydantic import ValidationError

from kubetron.controller.status import Status
from kubetron.manifests import names, pytorchjob
from kubetron.manifests.workload import WORKLOAD_TYPES
from kubetron.recipe.launch import Owner
from kubetron.recipe.pod_contract import CONTAINER, INTERRUPTED_EXIT_CODE
from kubetron.recipe.section import Json
from kubetron.recipe.spec import DEFAULT_PROFILE
from kubetron.report import Report

MAX_LOG_TAIL = 1000
CRASH_REASONS = ("Error", "OOMKilled", "StartError")


@dataclass(frozen=True)
class RecipeResource:
    owner: Owner
    version: str
    generation: int
    spec: Json
    status: Status
    is_deleting: bool = False

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata = body["metadata"]
        return cls(
            owner=Owner(name=metadata["name"], namespace=metadata["namespace"], uid=metadata["uid"]),
            version=metadata["resourceVersion"],
            generation=metadata["generation"],
            spec=body.get("spec") or {},
            status=Status.model_validate(body.get("status") or {}),
            is_deleting="deletionTimestamp" in metadata,
        )

    @property
    def profile(self) -> str:
        return str(self.spec.get("profile") or DEFAULT_PROFILE)

    @property
    def is_suspended(self) -> bool:
        return self.spec.get("suspend") is True


@dataclass(frozen=True)
class Workload:
    uid: str
    recipe_uid: str | None
    launch_hash: str | None
    created: datetime
    is_deleting: bool = False
    is_complete: bool = False
    failure: str | None = None

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, labels = body["metadata"], body["metadata"].get("labels", {})
        conditions = (body.get("status") or {}).get("conditions") or []
        holding = {item["type"]: item.get("message", "") for item in conditions if item["status"] == "True"}
        return cls(
            uid=metadata["uid"],
            recipe_uid=labels.get(names.UID_LABEL),
            launch_hash=labels.get(names.LAUNCH_LABEL),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            is_deleting="deletionTimestamp" in metadata,
            is_complete=bool(
                holding.keys() & {"Complete", "Completed", "Succeeded"}
            ),  # one word for each kind
            failure=holding.get("Failed"),
        )


@dataclass(frozen=True, slots=True)
class Trouble:
    """A reason and a message in Kubernetes' words."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Crash:
    """The launcher's container died by itself, so no launcher could count it."""

    time: datetime
    count: int
    is_out_of_memory: bool


@dataclass(frozen=True, slots=True)
class Pod:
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
    """It holds no device any more."""
    running_since: datetime | None = None
    """Set while its launcher runs."""
    exit_code: int | None = None
    report: Report | None = None
    """What its launcher left as the termination message."""
    trouble: Trouble | None = None
    crash: Crash | None = None

    @classmethod
    def of(cls, body: Json) -> Self:
        metadata, status = body["metadata"], body.get("status", {})
        labels = metadata.get("labels", {})
        index = next((labels[t.index_label] for t in WORKLOAD_TYPES.values() if t.index_label in labels), "")
        containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        trainer: Json = next((c for c in containers if c["name"] in (CONTAINER, pytorchjob.CONTAINER)), {})
        state = trainer.get("state", {})
        report = _parse_report(_last_exit(trainer).get("message", ""))
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            recipe_uid=labels.get(names.UID_LABEL, ""),
            launch_hash=labels.get(names.LAUNCH_LABEL, ""),
            index=int(index) if index.isdecimal() else -1,
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            node=body["spec"].get("nodeName"),
            address=status.get("podIP"),
            is_deleting="deletionTimestamp" in metadata,
            has_ended=status.get("phase") in ("Succeeded", "Failed"),
            running_since=datetime.fromisoformat(state["running"]["startedAt"])
            if "running" in state
            else None,
            exit_code=state.get("terminated", {}).get("exitCode"),
            report=report,
            trouble=None if report else _trouble(status, containers),
            crash=None if report or "deletionTimestamp" in metadata else _crash(status, trainer),
        )


def _last_exit(container: Json) -> Json:
    exits: list[Json | None] = [container.get(key, {}).get("terminated") for key in ("state", "lastState")]
    return exits[0] or exits[1] or {}


def _parse_report(message: str) -> Report | None:
    try:
        return Report.model_validate_json(message)
    except ValidationError:  # the tail of a log, or nothing
        return None


def _crash(status: Json, trainer: Json) -> Crash | None:
    exited = _last_exit(trainer)
    is_disrupted = any(item["type"] == "DisruptionTarget" for item in status.get("conditions", []))
    was_asked = exited.get("exitCode") in (0, INTERRUPTED_EXIT_CODE)
    if is_disrupted or was_asked or exited.get("reason") not in CRASH_REASONS or not exited.get("finishedAt"):
        return None
    # Kubeflow restarts a container in its pod, where the Job controller makes another pod.
    count = max(1, trainer.get("restartCount", 0) + ("running" not in trainer.get("state", {})))
    return Crash(datetime.fromisoformat(exited["finishedAt"]), count, exited["reason"] == "OOMKilled")


def _trouble(status: Json, containers: list[Json]) -> Trouble | None:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return Trouble(condition.get("reason", ""), condition.get("message", ""))
    if status.get("phase") == "Failed" and status.get("reason"):  # the kubelet refused or evicted it
        return Trouble(status["reason"], status.get("message", ""))
    for container in containers:
        state, exited = container.get("state", {}), _last_exit(container)
        if "running" not in state and exited.get("exitCode"):
            tail = exited.get("message", "").strip()[-MAX_LOG_TAIL:]
            message = f"container {container['name']} exited with code {exited['exitCode']}"
            return Trouble(exited.get("reason", "Error"), f"{message}: {tail}" if tail else message)
        if (waiting := state.get("waiting", {})).get("message"):
            return Trouble(waiting.get("reason", ""), waiting["message"])
    return None
