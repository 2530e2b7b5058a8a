"""Reads and writes Kubernetes events."""

import logging
from datetime import datetime

from kubetron.controller.api import Api, ApiError
from kubetron.controller.news import Event
from kubetron.controller.pod_records import Trouble
from kubetron.manifests import kinds, names
from kubetron.recipe.launch import Owner
from kubetron.recipe.section import Json
from kubetron.report import now

MAX_EVENT_LENGTH = 1024

logger = logging.getLogger(__name__)


async def record_event(api: Api, owner: Owner, event: Event) -> None:
    logger.log(logging.WARNING if event.is_warning else logging.INFO, "%s: %s", event.reason, event.message)
    time = now().isoformat()
    body = kinds.EVENT.new(
        {"generateName": f"{names.base_name(owner)}-", "namespace": owner.namespace},
        involvedObject={"apiVersion": kinds.RECIPE.api_version, "kind": kinds.RECIPE.name, **owner.to_json()},
        type="Warning" if event.is_warning else "Normal",
        reason=event.reason,
        message=event.message[:MAX_EVENT_LENGTH],
        source={"component": "kubetron"},
        firstTimestamp=time,
        lastTimestamp=time,
        count=1,
    )
    try:
        await api.create(body)
    except ApiError as error:  # the status says the same
        logger.warning("Cannot record an event: %s", error)


async def last_event(
    api: Api, namespace: str, selector: str, since: datetime | None = None
) -> Trouble | None:
    events = [event async for event in api.list(kinds.EVENT, namespace, fieldSelector=selector)]
    last = max(events, key=_time, default=None)
    if last is None or (since and _time(last) < since):
        return None
    return Trouble(last.get("reason", ""), last.get("message", ""))


def _time(event: Json) -> datetime:
    return datetime.fromisoformat(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
