"""Reads and writes Kubernetes events."""

import asyncio
import logging
from datetime import datetime

from kubetron.controller.kube.client import Api, ApiError
from kubetron.manifests import kinds, names
from kubetron.objects.pod import PodIssue
from kubetron.objects.status import Event
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.report import now

MAX_EVENT_LENGTH = 1024
KEPT_PER_SECOND_SPENT = 30
MAX_KEPT_SECONDS = 30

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
) -> PodIssue | None:
    """The newest event that matches a field selector, unless it is older than `since`."""
    events = [event async for event in api.list(kinds.EVENT, namespace, fieldSelector=selector)]
    last = max(events, key=_time, default=None)
    if last is None or (since and _time(last) < since):
        return None
    return PodIssue(last.get("reason", ""), last.get("message", ""))


class WarningIndex:
    """Which objects have a Warning event, from one short-lived list for each namespace.

    The API server has no index of events, so it reads all of a namespace's to answer any question.
    """

    def __init__(self, api: Api) -> None:
        self._api = api
        self._lists: dict[str, asyncio.Task[set[str]]] = {}

    async def has_warning(self, namespace: str, uid_or_name: str) -> bool:
        if namespace not in self._lists:
            self._lists[namespace] = asyncio.create_task(self._list(namespace))
        return uid_or_name in await asyncio.shield(self._lists[namespace])

    async def _list(self, namespace: str) -> set[str]:
        loop, selector = asyncio.get_running_loop(), "type=Warning,reason!=FailedScheduling"
        started = loop.time()
        try:
            events = self._api.list(kinds.EVENT, namespace, fieldSelector=selector)
            return {event["involvedObject"].get(key, "") async for event in events for key in ("uid", "name")}
        finally:
            kept_seconds = min(MAX_KEPT_SECONDS, KEPT_PER_SECOND_SPENT * (loop.time() - started))
            loop.call_later(kept_seconds, self._lists.pop, namespace)


def _time(event: Json) -> datetime:
    return datetime.fromisoformat(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
