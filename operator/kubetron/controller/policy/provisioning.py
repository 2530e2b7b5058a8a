"""When to ask the cluster autoscaler for a run's nodes, when to take that back, and what to say of it."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from kubetron.controller.policy.observation import Observation
from kubetron.controller.queue.scheduling_cycle import ASK_FOR_LESS, BEING_VACATED
from kubetron.controller.queue.types import AwaitedNodes, ScheduleResult
from kubetron.manifests.pod import require_one_of
from kubetron.objects.provisioning import ProvisioningRequest, WantedNodes
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.solver import pluralize
from kubetron.planning.gpu_labels import GKE_LABEL, INSTANCE_LABEL
from kubetron.recipe.schema.spec import Provisioning

ASKS_WHEN = (Reason.CANNOT_FIT, Reason.WAITING_FOR_NODES)
ANSWER_TIME = timedelta(seconds=60)
BOOKING_TIME = timedelta(minutes=10)  # the autoscaler's own
FIRST_BACKOFF_SECONDS = 15
MAX_BACKOFF_SECONDS = 900
FOUND_EXISTING = "CapacityIsFound"


@dataclass(frozen=True)
class RequestPlan:
    """What to do about a run's ProvisioningRequest."""

    keeps: bool = False
    """Whether the one that it has stays."""
    wanted: WantedNodes | None = None
    """What to ask for in its place."""
    attempt: int = 0


def plan_request(
    seen: Observation, request: ProvisioningRequest | None, settings: Provisioning, *, is_queued: bool
) -> RequestPlan:
    """A run asks while it is short of nodes, and until its pods are bound to those that came."""
    result = seen.schedule_result
    if not is_queued or settings.is_off:
        return RequestPlan()
    if result is None:  # no cycle has seen its latest entry
        return RequestPlan(keeps=True)
    if result.wait_reason is None or result.wait_reason == BEING_VACATED:
        return RequestPlan(keeps=request is not None and _is_being_consumed(seen, result, request))
    if result.wait_reason.reason not in ASKS_WHEN:
        # Behind other runs the autoscaler would only find the room that is kept for them.
        is_in_line = result.wait_reason.reason == Reason.WAITING_IN_LINE
        return RequestPlan(keeps=is_in_line and request is not None and not request.ending)
    wanted = _wanted_nodes(seen, result, settings)
    if wanted is None or request is None or request.shape != wanted.shape:
        return RequestPlan(wanted=wanted)
    if request.ending:
        is_due = seen.now >= retry_time(request)
        return RequestPlan(wanted=wanted, attempt=request.attempt + 1) if is_due else RequestPlan(keeps=True)
    if request.pods == wanted.pods or (request.is_provisioned and request.pods > wanted.pods):
        return RequestPlan(keeps=True)
    return RequestPlan(wanted=wanted, attempt=request.attempt)


def retry_time(request: ProvisioningRequest) -> datetime:
    """When a request that has ended is replaced. It stays until then, so a restart forgets no back-off."""
    assert request.ending is not None
    seconds = min(MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2 ** min(request.attempt, 16))
    return request.ending.time + timedelta(seconds=seconds)


def awaited_nodes(request: ProvisioningRequest | None, now: datetime) -> AwaitedNodes | None:
    """Which new nodes are the run's. Some classes add them before they say so, which can also take days."""
    if request is None or request.ending:
        return None
    if provisioned := request.condition("Provisioned"):
        is_coming = provisioned.is_true and provisioned.reason != FOUND_EXISTING
    else:
        is_coming = now - request.created < (BOOKING_TIME if request.conditions else ANSWER_TIME)
    return AwaitedNodes(not request.is_provisioned, request.created, request.pods) if is_coming else None


def with_answer(why: StatusReason, request: ProvisioningRequest, now: datetime) -> StatusReason:
    """Why the run waits, with what the autoscaler has said."""
    name, provisioned = f"ProvisioningRequest {request.name}", request.condition("Provisioned")
    if request.ending:
        return with_remark(
            why, f"{name} has {request.ending}, and another is made at {retry_time(request):%H:%M:%S} UTC"
        )
    if not request.conditions and now - request.created >= ANSWER_TIME:
        advice = f"check that it has --enable-provisioning-requests, and knows the class {request.class_name}"
        return with_remark(why, f"no cluster autoscaler has accepted {name}; {advice}")
    answer = provisioned or request.condition("Accepted")
    remark = f"{name} asks for room for {pluralize(request.pods, 'pod')}"
    found = with_remark(why, f"{remark}, and has {answer}" if answer else remark)
    is_hopeful = why.reason == Reason.CANNOT_FIT and (answer is None or answer.is_true)
    return StatusReason(Reason.WAITING_FOR_NODES, found.message) if is_hopeful else found


def with_remark(why: StatusReason, remark: str) -> StatusReason:
    """The remark takes the place of the advice for a pool that cannot grow."""
    return StatusReason(why.reason, f"{why.message.replace(f'; {ASK_FOR_LESS}', '')}; {remark}")


def _is_being_consumed(seen: Observation, result: ScheduleResult, request: ProvisioningRequest) -> bool:
    """Whether pods are yet to be bound to its nodes. A run that has found others must cause no scale-up."""
    nodes = (seen.nodes.get(name) for name in result.nodes)
    has_brought_nodes = request.is_provisioned or any(
        node and node.created >= request.created for node in nodes
    )
    return has_brought_nodes and not request.ending and len(_bound_nodes(seen)) < len(result.nodes)


def _wanted_nodes(seen: Observation, result: ScheduleResult, settings: Provisioning) -> WantedNodes | None:
    """Room for every pod that has no node. The autoscaler itself counts the room that is free already."""
    launch, demand, bound = seen.launch_check.in_force, result.entry.demand, _bound_nodes(seen)
    if launch is None or len(bound) >= demand.pods:
        return None
    spec = dict(demand.pod_spec)
    if bound and (peer := seen.nodes.get(bound[0])):  # a replacement must have the GPU of the others
        for key in [key for key in (GKE_LABEL, INSTANCE_LABEL) if key in peer.labels][:1]:
            same = {"key": key, "operator": "In", "values": [peer.labels[key]]}
            require_one_of(spec, [{"matchExpressions": [same]}])
    return WantedNodes(launch, spec, demand.pods - len(bound), settings)


def _bound_nodes(seen: Observation) -> list[str]:
    return [pod.node for pod in seen.gang if pod.node and not (pod.has_ended or pod.is_deleting)]
