"""Finds out what the cluster's Kueue does with a workload, from dry runs.

Its configuration is a ConfigMap in a namespace that the operator may not read. But its webhook suspends each
workload that it will manage: one in a queue, if it manages that kind; and one in no queue, if the namespace
has a LocalQueue named `default`, or `manageJobsWithoutQueueName` is on.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Hashable

from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.policy.observation import Observation
from kubetron.manifests.backends.registry import BACKENDS
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.placers.kueue import QUEUE_LABEL, WORKLOAD_KINDS
from kubetron.manifests.placers.registry import PLACERS, placer_for
from kubetron.manifests.render import workload
from kubetron.objects.status import Reason, RefusedError, StatusReason
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.runtime import AUTO_BACKENDS, BackendName, PlacerName

KEPT_SECONDS = 10
TWO_PLACERS = StatusReason(
    Reason.REJECTED,
    "spec.scheduling.placer: Kueue admits every workload in this namespace, so Kubetron cannot choose"
    " the nodes too; use auto or kueue",
)


class KueueProbe:
    """Asks Kueue's webhook. An answer serves a whole namespace for some seconds."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._answers: dict[Hashable, tuple[float, bool]] = {}

    async def with_managed_backend(self, launch: Launch, served: Collection[BackendName]) -> Launch:
        """A new run's launch, with the first kind of `auto` that Kueue manages, if it manages any."""
        if launch.recipe.scheduling.backend == "auto" and await self._is_installed():
            for name in AUTO_BACKENDS:
                if name in served and await self._suspends(launch, name, is_queued=True) is not False:
                    return launch.model_copy(update={"backend": name})
        return launch

    async def refuse_two_placers(self, launch: Launch) -> None:
        """Raises RefusedError if the recipe asks for Kubetron's placer where Kueue takes the run too."""
        if launch.recipe.scheduling.placer == "kubetron" and await self._takes(launch):
            raise RefusedError(Reason.REJECTED, TWO_PLACERS.message)

    async def default_for(self, launch: Launch) -> PlacerName:
        """The placer of `auto` for a launch that has no workload yet, and is in no queue."""
        return "kueue" if await self._takes(launch) else "kubetron"

    async def _takes(self, launch: Launch, *, afresh: bool = False) -> bool | None:
        """Whether Kueue takes the run, or its Job, although it names no queue. None if no dry run passes."""
        if not await self._is_installed():
            return False
        answers = [
            await self._suspends(launch, name, is_queued=False, afresh=afresh)
            for name in BACKENDS[launch.backend].tried_as
        ]
        return any(answers) or (None if None in answers else False)

    async def default_placer(self, seen: Observation, *, afresh: bool = False) -> PlacerName:
        """The placer of `auto` for a recipe in no queue. A workload that runs keeps the one that it has."""
        launch, resource, made = seen.launch_check.in_force, seen.resource, seen.workload
        if launch is None or not placer_for(launch, resource.labels).uses_operator_queue:
            return "kubetron"
        is_taken = None
        if not (resource.status.is_past_training or resource.is_suspended) and (
            made is None or made.is_suspended
        ):
            is_taken = await self._takes(launch, afresh=afresh)
        if is_taken is None:
            is_taken = made is not None and made.route == PLACERS["kueue"].route(resource.labels)
        return "kueue" if is_taken else "kubetron"

    async def _is_installed(self) -> bool:
        async def ask() -> bool:
            return any([await self._api.serves(kind) for kind in WORKLOAD_KINDS])

        return bool(await self._answer("installed", ask))

    async def _suspends(
        self, launch: Launch, backend: BackendName, *, is_queued: bool, afresh: bool = False
    ) -> bool | None:
        async def ask() -> bool | None:
            body = workload(
                launch.model_copy(update={"backend": backend}), PLACERS["scheduler"], PlacerContext()
            )
            body["metadata"]["name"] = f"rehearsal-{launch.hash}"
            body["metadata"]["labels"] |= {QUEUE_LABEL: "default"} if is_queued else {}
            try:
                admitted = await self._api.create(body, dry_run=True)
            except ApiError:  # the real attempt will report it
                return None
            return BACKENDS[backend].is_suspended(admitted["spec"])

        return await self._answer((launch.owner.namespace, backend, is_queued), ask, afresh=afresh)

    async def _answer(
        self, key: Hashable, ask: Callable[[], Awaitable[bool | None]], *, afresh: bool = False
    ) -> bool | None:
        """The answer that is kept, or else a new one. None is never kept, as it may be about one recipe."""
        now = time.monotonic()
        self._answers = {key: kept for key, kept in self._answers.items() if now - kept[0] < KEPT_SECONDS}
        if key in self._answers and not afresh:
            return self._answers[key][1]
        if (answer := await ask()) is not None:
            self._answers[key] = now, answer
        return answer
