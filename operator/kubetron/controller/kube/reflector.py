"""Lists a kind and then follows its watch, as client-go's reflector does, and says when it is behind.

kopf tells its handlers neither what was deleted while a watch was down, nor that it is down. So it would
take a periodic list of every pod to trust it with the kinds that other controllers own.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from kubetron.controller.kube.client import Api, ApiError, ThrottledError
from kubetron.manifests.kinds import Kind
from kubetron.recipe.base import Json

WATCH_SECONDS = 60  # the server then ends the watch, which proves that the connection lives
GRACE_SECONDS = 10
UNSERVED_SECONDS = 15
FIRST_RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 30

logger = logging.getLogger(__name__)


class ObjectKey(NamedTuple):
    """What is known of an object that has gone. A cluster-scoped one has the namespace ""."""

    namespace: str
    name: str


@dataclass(eq=False)
class Reflector[K]:
    """Tells `on_object` of each object that is listed or changed, and of each that has gone, with None."""

    api: Api
    kind: Kind
    key_of: Callable[[Json], K]
    on_object: Callable[[K, Json | None], None]
    on_state: Callable[[], None]
    """Called when `is_current` or `is_served` may have changed."""
    namespace: str | None = None
    selectors: Mapping[str, str] = field(default_factory=dict)
    is_optional: bool = False
    """Whether the cluster may lack the kind."""
    is_current: bool = False
    is_served: bool = False
    _has_tried: bool = False
    _keys: set[K] = field(default_factory=set)

    @property
    def is_awaited(self) -> bool:
        """Whether the operator should wait for it. A broken add-on must not stop the runs that use none."""
        return not (self.is_current or (self.is_optional and self._has_tried))

    async def run(self) -> None:
        """Runs for ever. After any error it lists again."""
        where = f" in {self.namespace}" if self.namespace else ""
        await keep_trying(f"watch {self.kind.plural}{where}", self._list_and_watch)

    async def _list_and_watch(self) -> None:
        try:
            while (version := await self._list()) is None:
                await asyncio.sleep(UNSERVED_SECONDS)
            while True:
                version = await self._watch(version)
        finally:
            self.is_current, self._has_tried = False, True
            self.on_state()

    async def _list(self) -> str | None:
        """Returns the list's resource version, or None if the kind is not served."""
        gone, version = set(self._keys), None
        try:
            async for page in self.api.pages(self.kind, self.namespace, **self.selectors):
                version = page["metadata"]["resourceVersion"]
                for body in page["items"]:
                    gone.discard(key := self.key_of(body))
                    self._tell(key, body)
        except ApiError as error:
            is_absent = self.is_optional and error.status == HTTPStatus.NOT_FOUND
            # A namespace that is deleted takes the operator's role in it along.
            if version or not (is_absent or (self.namespace and error.status == HTTPStatus.FORBIDDEN)):
                raise
        for key in gone:
            self._tell(key, None)
        self.is_current, self.is_served = True, version is not None
        self.on_state()
        return version

    async def _watch(self, version: str) -> str:
        """Follows one watch to its end. Returns the last resource version."""
        events = self.api.watch(self.kind, self.namespace, version, WATCH_SECONDS, **self.selectors)
        started, first = time.monotonic(), version
        async with asyncio.timeout(WATCH_SECONDS + GRACE_SECONDS), aclosing(events):
            async for event in events:
                body = event["object"]
                version = body["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._tell(self.key_of(body), None if event["type"] == "DELETED" else body)
        # With events it is no failure: the server drops a watch that is read too slowly.
        if version == first and time.monotonic() - started < FIRST_RETRY_SECONDS:
            raise ConnectionError("the watch was closed at once")
        return version

    def _tell(self, key: K, body: Json | None) -> None:
        if body is None:
            self._keys.discard(key)
        else:
            self._keys.add(key)
        try:
            self.on_object(key, body)
        except Exception:  # one object must not stop the watch
            logger.exception("Cannot read %s %s", self.kind.name, key)


def name_of(body: Json) -> ObjectKey:
    return ObjectKey(body["metadata"].get("namespace", ""), body["metadata"]["name"])


def uid_of(body: Json) -> str:
    return str(body["metadata"]["uid"])


async def keep_trying(purpose: str, attempt: Callable[[], Awaitable[None]]) -> None:
    """Calls `attempt` until it returns, with a back-off that starts afresh after a long attempt."""
    wait = FIRST_RETRY_SECONDS
    while True:
        started = time.monotonic()
        try:
            return await attempt()
        except Exception as error:
            if time.monotonic() - started > WATCH_SECONDS:
                wait = FIRST_RETRY_SECONDS
            asked = error.seconds if isinstance(error, ThrottledError) else 0
            seconds = max(asked, wait * random.uniform(0.5, 1))  # or all watches come back at once
            logger.warning("Cannot %s (%r); trying again in %.1f s", purpose, error, seconds)
        await asyncio.sleep(seconds)
        wait = min(2 * wait, MAX_RETRY_SECONDS)
