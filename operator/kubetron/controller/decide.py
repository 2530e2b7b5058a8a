"""From an observation to the new status, its events and the next action. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass

from kubetron.controller.course import find_state
from kubetron.controller.figures import fault_fields, plan_summary, with_progress
from kubetron.controller.losses import avoided_nodes, find_losses
from kubetron.controller.news import Event, find_news, placement_warnings
from kubetron.controller.observation import Observation
from kubetron.controller.orders import Order, find_orders
from kubetron.controller.reasons import MAX_MESSAGE_LENGTH, Reason, Why
from kubetron.controller.state import Action, State
from kubetron.controller.status import (
    Condition,
    ConditionType,
    LaunchReference,
    Status,
    Tenure,
    Truth,
    WorkloadReference,
)
from kubetron.controller.tenure import clocked, incomplete_since, seconds_left
from kubetron.manifests.backends.registry import WORKLOAD_TYPES
from kubetron.manifests.names import base_name
from kubetron.placement.score import Spread
from kubetron.recipe.base import Json

STEADY_POLL_SECONDS = 10
CHANGING_POLL_SECONDS = 2
SLOW_START_SECONDS = 30
# Their causes may go away with no edit, and no watch would say so.
PASSING_REFUSALS = (Reason.REJECTED, Reason.NAME_IN_USE, Reason.LAUNCH_UNREADABLE)


@dataclass(frozen=True)
class Decision:
    status: Status
    events: list[Event]
    action: Action
    orders: list[Order]
    look_again_seconds: float | None


def decide(seen: Observation) -> Decision:
    state, before = find_state(seen), seen.resource.status
    refusal, losses = seen.admission.refusal, find_losses(seen)
    fields = {
        "observed_generation": seen.resource.generation,
        "phase": state.phase,
        "message": (refusal or state.why).message[:MAX_MESSAGE_LENGTH],
        "conditions": list(_conditions(seen, state)),
        "placement": _placement(seen),
        "tenure": _tenure(seen, state),
        "avoided_nodes": avoided_nodes(seen, losses),
    }
    status = before.model_copy(update=fields | _launch_fields(seen) | fault_fields(seen, state))
    status = with_progress(seen, status, is_transition=status != before)
    events, orders = (
        list(find_news(seen, status, state.why)),
        find_orders(seen, losses, wants_pods=state.wants_pods),
    )
    return Decision(status, events, state.action, orders, _look_again(seen, state))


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
        remarks = ["every pod has a node", *(event.message for event in placement_warnings(seen))]
        yield "Scheduled", "True", Why(Reason.PODS_SCHEDULED, "; ".join(remarks))
    else:
        yield "Scheduled", "False", state.why
    if state.why.reason is Reason.LEADER_UNREACHABLE:
        yield "Running", "Unknown", state.why
    else:
        yield (
            "Running",
            "True" if state.why.reason in (Reason.TRAINING, Reason.EXPORTING) else "False",
            state.why,
        )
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
        earlier = seen.resource.status
        is_same_launch = earlier.launch is not None and earlier.launch.hash == described.hash
        fields["plan"] = plan_summary(seen, described)
        heard = (
            text
            for report in seen.reports
            if report.identity.hash == described.hash
            for text in report.warnings
        )
        kept = earlier.warnings if is_same_launch else []
        fields["warnings"] = list(dict.fromkeys([*described.warnings, *kept, *heard]))
    if launch := seen.admission.in_force:
        if seen.resource.status.launch and seen.resource.status.launch.hash != launch.hash:
            fields["export"] = None
        fields["launch"] = LaunchReference(hash=launch.hash, spec_digest=launch.spec_digest)
        kind = WORKLOAD_TYPES[launch.backend].kind
        fields["workload"] = WorkloadReference(kind=kind.name, name=base_name(launch.owner))
    return fields


def _placement(seen: Observation) -> dict[str, Spread]:
    """It stays through the replacement of a pod, and after the end."""
    status = seen.resource.status
    if seen.achieved:
        return dict(seen.achieved.dimensions)
    return {} if seen.is_vacated and not (status.has_ended or seen.result) else status.placement


def _tenure(seen: Observation, state: State) -> Tenure:
    tenure = clocked(seen)
    is_counting = state.is_incomplete and not state.release
    return tenure.model_copy(
        update={
            "incomplete_since": incomplete_since(seen) if is_counting else None,
            "release": None if state.why.reason is Reason.TRAINING else state.release or tenure.release,
        }
    )


def _look_again(seen: Observation, state: State) -> float | None:
    refusal, launch, reason = seen.admission.refusal, seen.admission.in_force, state.why.reason
    if state.is_settled or (seen.verdict and state.phase == "Queued" and not state.is_incomplete):
        return STEADY_POLL_SECONDS if refusal and refusal.reason in PASSING_REFUSALS else None
    if reason is Reason.TRAINING and launch:
        left = seconds_left(seen, launch)
        return min(
            STEADY_POLL_SECONDS, launch.recipe.recovery.node_loss_seconds / 3, left or STEADY_POLL_SECONDS
        )
    is_stuck = state.why.is_trouble and state.phase == "Pending" and state.action is not Action.STOP
    is_steady = (
        is_stuck or reason is Reason.WAITING_FOR_KUEUE or _is_slow_to_start(seen)
    ) and not state.release
    return STEADY_POLL_SECONDS if is_steady else CHANGING_POLL_SECONDS


def _is_slow_to_start(seen: Observation) -> bool:
    """There is no launcher to ask, as during a long pull, and the watch will tell when one starts."""
    waited = [0 if pod.running_since else (seen.now - pod.created).total_seconds() for pod in seen.gang]
    return min(waited, default=0) > SLOW_START_SECONDS
