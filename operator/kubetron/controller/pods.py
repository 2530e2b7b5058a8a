"""Carries out the orders for single pods."""

import asyncio
import logging
from http import HTTPStatus

from kubetron.controller.api import Api, ApiError
from kubetron.controller.cache import Cache
from kubetron.controller.orders import Order, Pin, Remove
from kubetron.controller.pod_records import Pod
from kubetron.manifests import kinds
from kubetron.manifests.backends.job import TRACKING_FINALIZER
from kubetron.manifests.placers.base import pin
from kubetron.recipe.base import Json

CALLS_AT_ONCE = 8  # leaves connections for other runs while a large gang is released

logger = logging.getLogger(__name__)


class PodCare:
    def __init__(self, api: Api, cache: Cache) -> None:
        self._api, self._cache = api, cache

    async def carry_out(self, namespace: str, orders: list[Order]) -> None:
        turns = asyncio.Semaphore(CALLS_AT_ONCE)

        async def in_turn(order: Order) -> None:
            async with turns:
                await self._obey(namespace, order)

        async with asyncio.TaskGroup() as tasks:
            for order in orders:
                tasks.create_task(in_turn(order))

    async def _obey(self, namespace: str, order: Order) -> None:
        pod = order.pod
        if isinstance(order, Pin):
            await self._patch(namespace, pod, pin(pod.uid, pod.gated_terms or [], order.node))
            return
        if pod.is_tracked:
            metadata = {"uid": pod.uid, "$deleteFromPrimitiveList/finalizers": [TRACKING_FINALIZER]}
            await self._patch(namespace, pod, {"metadata": metadata})
        if isinstance(order, Remove):
            await self._api.delete(kinds.POD, namespace, pod.name, pod.uid, by_force=order.by_force)

    async def _patch(self, namespace: str, pod: Pod, patch: Json) -> None:
        try:
            patched = await self._api.patch(kinds.POD, namespace, pod.name, patch)
        except ApiError as error:
            # The pod has gone, or another has its name. The watch will say so.
            if error.status not in (
                HTTPStatus.NOT_FOUND,
                HTTPStatus.CONFLICT,
                HTTPStatus.UNPROCESSABLE_ENTITY,
            ):
                raise
            logger.info("Cannot patch pod %s/%s: %s", namespace, pod.name, error)
            return
        self._cache.update_pod(pod, Pod.of(patched))
