"""The events that a change of status deserves. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass

from kubetron.controller.observation import Observation
from kubetron.controller.reasons import Reason, Why
from kubetron.controller.status import Status

RANK_ORDER_LOST = "the pods are not on their nodes in rank order, so traffic crosses more links than it need"


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    is_warning: bool = True


def find_news(seen: Observation, after: Status, why: Why) -> Iterator[Event]:
    before, refusal = seen.resource.status, seen.admission.refusal
    old, new = before.condition("Validated"), after.condition("Validated")
    if new and (old is None or (old.reason, old.message) != (new.reason, new.message)):
        yield Event(new.reason, new.message, is_warning=refusal is not None)
    yield from (Event("CheckRecipe", text) for text in after.warnings if text not in before.warnings)
    yield from (
        Event(entry.reason, entry.message)
        for entry in after.avoided_nodes
        if entry not in before.avoided_nodes
    )
    fault = after.restarts.last
    if fault and after.restarts.count > before.restarts.count:
        yield Event("Restarted", f"{fault.cause}: {fault}")
    old, new = before.condition("Scheduled"), after.condition("Scheduled")
    if new and new.reason == Reason.PODS_SCHEDULED and (old is None or old.message != new.message):
        yield from placement_warnings(seen)
    was = before.condition("Running")
    if why != refusal and (was is None or was.reason != why.reason):
        yield Event(why.reason.value, why.message, why.is_trouble)


def placement_warnings(seen: Observation) -> Iterator[Event]:
    if seen.achieved:
        yield from (Event("SlowPlacement", text) for text in seen.achieved.warnings)
        if seen.achieved.is_rank_order_lost:
            yield Event("RankOrderLost", RANK_ORDER_LOST)
