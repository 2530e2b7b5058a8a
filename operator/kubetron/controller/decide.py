"""From an observation to the new status, its events and the next action. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from kubetron.controller.observation import Observation
from kubetron.controller.reasons import MAX_MESSAGE_LENGTH, Reason, Why
from kubetron.controller.state import Action, State, find_state
from kubetron.controller.status import (
    Condition,
    ConditionType,
    LaunchReference,
    PlanSummary,
    Status,
    Truth,
    WorkloadReference,
)
from kubetron.manifests.names import base_name
from kubetron.manifests.workload import WORKLOAD_TYPES
from kubetron.parallelism.grid import Grid
from kubetron.planning.parameters import total_parameters
from kubetron.recipe.section import Json
from kubetron.report import Progress, Restarts

PROGRESS_INTERVAL = timedelta(seconds=30)
TRAINING_POLL_SECONDS = 10
CHANGING_POLL_SECONDS = 2


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    is_warning: bool


@dataclass(frozen=True)
class Decision:
    status: Status
    events: list[Event]
    action: Action
    look_again_seconds: float | None


def decide(seen: Observation) -> Decision:
    state, before = find_state(seen), seen.resource.status
    refusal = seen.admission.refusal
    fields = {
        "observed_generation": seen.resource.generation,
        "phase": state.phase,
        "message": (refusal or state.why).message[:MAX_MESSAGE_LENGTH],
        "conditions": list(_conditions(seen, state)),
    }
    status = before.model_copy(update=fields | _launch_fields(seen) | _fault_fields(seen, state))
    status = _with_progress(seen, status, is_transition=status != before)
    return Decision(status, _events(before, status, state, refusal), state.action, _look_again(seen, state))


def _conditions(seen: Observation, state: State) -> Iterator[Condition]:
    before = seen.resource.status
    for kind, truth, why in _verdicts(seen, state):
        old = before.condition(kind)
        yield Condition(
            type=kind,
            status=truth,
            reason=why.reason.value,
            message=why.message[:MAX_MESSAGE_LENGTH],
            last_transition_time=old.last_transition_time if old and old.status == truth else seen.now,
            observed_generation=seen.resource.generation,
        )


def _verdicts(seen: Observation, state: State) -> Iterator[tuple[ConditionType, Truth, Why]]:
    if refusal := seen.admission.refusal:
        yield "Validated", "False", refusal
    else:
        yield "Validated", "True", Why(Reason.VALID, "the recipe passes every check")
    if state.is_scheduled:
        yield "Scheduled", "True", Why(Reason.PODS_SCHEDULED, "every pod has a node")
    else:
        yield "Scheduled", "False", state.why
    if state.why.reason is Reason.LEADER_UNREACHABLE:
        yield "Running", "Unknown", state.why
    else:
        yield "Running", "True" if state.why.reason is Reason.TRAINING else "False", state.why
    reopened = Why(Reason.REOPENED, "an edit reopened the run")
    lapses: dict[ConditionType, Why] = {
        "Suspended": Why(Reason.RESUMED, "the run is not suspended"),
        "Succeeded": reopened,
        "Failed": reopened,
    }
    for kind, lapse in lapses.items():
        if state.phase == kind:
            yield kind, "True", state.why
        elif seen.resource.status.condition(kind):
            yield kind, "False", lapse


def _launch_fields(seen: Observation) -> Json:
    fields: Json = {}
    if described := seen.admission.in_force or seen.admission.wanted:
        recipe = described.recipe
        fields["plan"] = PlanSummary(parameters=total_parameters(recipe), layout=str(Grid.of(recipe)))
        earlier = seen.resource.status
        is_same_launch = earlier.launch is not None and earlier.launch.hash == described.hash
        heard = (
            text
            for report in seen.reports
            if report.identity.hash == described.hash
            for text in report.warnings
        )
        kept = earlier.warnings if is_same_launch else []
        fields["warnings"] = list(dict.fromkeys([*described.warnings, *kept, *heard]))
    if launch := seen.admission.in_force:
        fields["launch"] = LaunchReference(hash=launch.hash, spec_digest=launch.spec_digest)
        kind = WORKLOAD_TYPES[launch.backend].kind
        fields["workload"] = WorkloadReference(kind=kind.name, name=base_name(launch.owner))
    return fields


def _fault_fields(seen: Observation, state: State) -> Json:
    known = [seen.resource.status.restarts, *(report.restarts for report in seen.reports)]
    if state.fault:
        return {"restarts": Restarts(count=max(restarts.count for restarts in known), last=state.fault)}
    faulted = [
        (restarts.last.time, restarts.count, restarts) for restarts in reversed(known) if restarts.last
    ]
    return {"restarts": max(faulted, key=lambda entry: entry[:2])[2]} if faulted else {}


def _with_progress(seen: Observation, status: Status, *, is_transition: bool) -> Status:
    """A transition is written at once and takes progress along; progress alone waits its turn."""
    progress, checkpoint = status.progress, status.checkpoint
    for report in seen.reports:
        # A leader that is running knows best, even when it has had to go back. A note left by one that
        # has gone may be older than the status.
        is_authority = report is seen.leader_report or report is seen.result
        if report.progress and (is_authority or not progress or report.progress.step > progress.step):
            progress = _rounded(report.progress)
        if report.checkpoint and (is_authority or not checkpoint or report.checkpoint.step > checkpoint.step):
            checkpoint = report.checkpoint
    if (progress, checkpoint) == (status.progress, status.checkpoint):
        return status
    is_due = status.progress_time is None or seen.now - status.progress_time >= PROGRESS_INTERVAL
    if not (is_due or is_transition or status.phase != "Running"):
        return status
    return status.model_copy(
        update={"progress": progress, "checkpoint": checkpoint, "progress_time": seen.now}
    )


def _rounded(progress: Progress) -> Progress:
    """kubectl prints every digit that it is given. metrics.jsonl has them all."""
    return progress.model_copy(
        update={name: round(value, 4) for name, value in progress if isinstance(value, float)}
    )


def _events(before: Status, after: Status, state: State, refusal: Why | None) -> list[Event]:
    events = []
    old, new = before.condition("Validated"), after.condition("Validated")
    if new and (old is None or (old.reason, old.message) != (new.reason, new.message)):
        events.append(Event(new.reason, new.message, is_warning=refusal is not None))
    events += [
        Event("CheckRecipe", text, is_warning=True) for text in after.warnings if text not in before.warnings
    ]
    fault = after.restarts.last
    if fault and after.restarts.count > before.restarts.count:
        events.append(Event("Restarted", f"{fault.cause}: {fault}", is_warning=True))
    was = before.condition("Running")
    if state.why != refusal and (was is None or was.reason != state.why.reason):
        events.append(Event(state.why.reason.value, state.why.message, state.why.is_trouble))
    return events


def _look_again(seen: Observation, state: State) -> float | None:
    refusal = seen.admission.refusal
    if state.is_settled:
        # What the API server refused, it may accept later, and no watch would say so.
        return (
            TRAINING_POLL_SECONDS
            if refusal and refusal.reason in (Reason.REJECTED, Reason.NAME_IN_USE)
            else None
        )
    is_steady = state.why.reason is Reason.TRAINING or (state.why.is_trouble and state.phase == "Pending")
    return TRAINING_POLL_SECONDS if is_steady else CHANGING_POLL_SECONDS
