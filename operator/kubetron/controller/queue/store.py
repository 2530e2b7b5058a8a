"""Keeps each reservation in a ConfigMap, so that an operator that restarts reserves nothing twice."""

import logging
from collections.abc import AsyncIterator, Sequence
from typing import Literal

from pydantic import ValidationError

from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.queue.types import Reservation
from kubetron.manifests import kinds, names
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.report import Record

FILE = "assignment.json"

logger = logging.getLogger(__name__)


class StoredReservation(Record):
    """A reservation, as its ConfigMap holds it."""

    format_version: Literal[1] = 1
    owner: Owner
    launch_hash: str
    nodes: list[str]
    requests: dict[str, int]
    """Of each pod, in thousandths."""
    is_borrowed: bool | None = None
    is_preempted: bool | None = None


class ReservationStore:
    """The reservations' ConfigMaps, each in its run's namespace.

    Each write names the version that it has read, so one that comes late undoes no later leader's.
    """

    def __init__(self, api: Api, namespaces: Sequence[str] = ()) -> None:
        """No `namespaces` means all."""
        self._api, self._namespaces = api, namespaces

    async def read(self) -> list[Reservation]:
        found = []
        async for body in self._config_maps():
            namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
            try:
                stored = StoredReservation.model_validate_json(body.get("data", {}).get(FILE, ""))
            except ValidationError:
                logger.warning("ConfigMap %s/%s is not an assignment, and is ignored", namespace, name)
                continue
            # Anyone can write a ConfigMap in their own namespace, but not in another's.
            if (namespace, name) == (stored.owner.namespace, names.reservation_name(stored.owner)):
                found.append(
                    Reservation(
                        stored.owner,
                        stored.launch_hash,
                        tuple(stored.nodes),
                        stored.requests,
                        is_borrowed=bool(stored.is_borrowed),
                        is_preempted=bool(stored.is_preempted),
                    )
                )
        return found

    async def write(self, reservation: Reservation) -> None:
        owner = reservation.owner
        stored = StoredReservation(
            owner=owner,
            launch_hash=reservation.launch_hash,
            nodes=list(reservation.nodes),
            requests=dict(reservation.requests),
            is_borrowed=reservation.is_borrowed or None,
            is_preempted=reservation.is_preempted or None,
        )
        labels = names.MANAGED_BY | {
            names.RECIPE_LABEL: names.base_name(owner),
            names.RESERVATION_LABEL: owner.uid,
        }
        metadata = names.owned_metadata(owner, names.reservation_name(owner), labels)
        body = kinds.CONFIG_MAP.new(metadata, data={FILE: stored.model_dump_json(exclude_none=True)})
        if known := await self._get(owner):
            body["metadata"]["resourceVersion"] = known["metadata"]["resourceVersion"]
            await self._api.replace(body)
        else:
            await self._api.create(body)

    async def erase(self, owner: Owner) -> None:
        if known := await self._get(owner):
            name, version = known["metadata"]["name"], known["metadata"]["resourceVersion"]
            await self._api.delete(kinds.CONFIG_MAP, owner.namespace, name, version=version)

    async def _get(self, owner: Owner) -> Json | None:
        return await self._api.get(kinds.CONFIG_MAP, owner.namespace, names.reservation_name(owner))

    async def _config_maps(self) -> AsyncIterator[Json]:
        for namespace in [*self._namespaces] or [""]:
            try:
                async for body in self._api.list(
                    kinds.CONFIG_MAP, namespace, labelSelector=names.RESERVATION_LABEL
                ):
                    yield body
            except ApiError as error:
                if not (namespace and error.is_refusal):
                    raise
                # A namespace that is deleted takes the operator's role in it along.
                logger.warning("Cannot read the assignments in %s: %s", namespace, error)
