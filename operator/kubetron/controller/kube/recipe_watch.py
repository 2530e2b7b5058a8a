"""kopf's watch of the recipes, with the lists that find what it does not tell."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import kopf

from kubetron.controller.kube import reflector
from kubetron.controller.kube.client import PAGE_SIZE, Api
from kubetron.controller.kube.reflector import keep_trying, uid_of
from kubetron.manifests import kinds
from kubetron.recipe.base import Json
from kubetron.recipe.schema.spec import GROUP, VERSION

RELIST_SECONDS = 120


class RecipeWatch:
    """Tells `on_recipe` of each recipe by its UID, and of each that has gone, with None.

    kopf ends at any error of a watch, and then cancels every task in its event loop. So it has a loop and a
    thread of its own, and is started again. It also lists again by itself, without saying what was deleted.
    """

    def __init__(
        self, api: Api, on_recipe: Callable[[str, Json | None], None], on_state: Callable[[], None]
    ) -> None:
        self._api, self._on_recipe, self._on_state = api, on_recipe, on_state
        self.is_current = False
        self._uids: set[str] = set()
        self._told_since_listing: set[str] = set()

    async def run(self) -> None:
        await keep_trying(f"watch {kinds.RECIPE.plural}", self._list_and_watch)

    async def _list_and_watch(self) -> None:
        try:
            await self._list()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._run_kopf())
                while True:
                    await asyncio.sleep(RELIST_SECONDS)
                    await self._list()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self.is_current = False
            self._on_state()

    async def _list(self) -> None:
        """What kopf tells while the list is read is newer than the list, and stands."""
        gone = set(self._uids)
        self._told_since_listing.clear()
        async for body in self._api.list(kinds.RECIPE):
            gone.discard(uid := uid_of(body))
            if uid not in self._told_since_listing:
                self._tell(uid, body)
        for uid in gone - self._told_since_listing:
            self._tell(uid, None)
        self.is_current = True
        self._on_state()

    def _tell(self, uid: str, body: Json | None) -> None:
        self._told_since_listing.add(uid)
        if body is None:
            self._uids.discard(uid)
        else:
            self._uids.add(uid)
        self._on_recipe(uid, body)

    async def _run_kopf(self) -> None:
        """Runs kopf with only `on.event`: its other handlers add finalizers, or annotate each object."""
        ours, registry = asyncio.get_running_loop(), kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)

        @kopf.on.event(GROUP, VERSION, kinds.RECIPE.plural, registry=registry)
        async def on_event(event: Any, **_: Any) -> None:
            body = event["object"]
            ours.call_soon_threadsafe(self._tell, uid_of(body), None if event["type"] == "DELETED" else body)

        loop = asyncio.new_event_loop()
        operator = loop.create_task(
            kopf.operator(registry=registry, settings=_kopf_settings(), clusterwide=True, standalone=True)
        )

        def run_in_thread() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner, suppress(asyncio.CancelledError):
                runner.get_loop().run_until_complete(operator)

        try:
            await asyncio.to_thread(run_in_thread)
        finally:
            with suppress(RuntimeError):  # its loop is closed already
                loop.call_soon_threadsafe(operator.cancel)
        raise ConnectionError("kopf has stopped")


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Keeps kopf from copying each object three times an event, for a diff that `on.event` never sees."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return kopf.BodyEssence()

    def fetch(self, **_: Any) -> None:
        return None


def _kopf_settings() -> kopf.OperatorSettings:
    """Settings that cut kopf down to its watch."""
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False  # its log lines are not events worth keeping
    settings.scanning.disabled = True  # it would need to list every CRD and namespace
    settings.process.ultimate_exiting_timeout = None  # or it would kill the process after it has stopped
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.queueing.idle_timeout = 0.1  # until then a task for each object holds its whole body
    settings.networking.error_backoffs = (1, 2)  # then it stops, and the cache is known to be behind
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.reconnect_backoff = 1
    settings.watching.server_timeout = reflector.WATCH_SECONDS
    settings.watching.connect_timeout = reflector.GRACE_SECONDS
    settings.watching.inactivity_timeout = reflector.WATCH_SECONDS + reflector.GRACE_SECONDS
    return settings
