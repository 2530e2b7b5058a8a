"""Keeps each assignment in a ConfigMap, so that an operator that restarts promises nothing twice."""

import logging
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from typing import Literal

from pydantic import ValidationError

from kubetron.controller.api import Api, ApiError
from kubetron.controller.gangs.tickets import Assignment
from kubetron.manifests import kinds, names
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.report import Record

FILE = "assignment.json"

logger = logging.getLogger(__name__)


class Stored(Record):
    format_version: Literal[1] = 1
    owner: Owner
    launch_hash: str
    nodes: list[str]
    requests: dict[str, int]
    """Of each pod, in thousandths."""


class Register:
    def __init__(self, api: Api, namespaces: Sequence[str] = ()) -> None:
        """No `namespaces` means all."""
        self._api, self._namespaces = api, namespaces

    async def read(self) -> list[Assignment]:
        found = []
        async for body in self._config_maps():
            namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
            try:
                stored = Stored.model_validate_json(body.get("data", {}).get(FILE, ""))
            except ValidationError:
                logger.warning("ConfigMap %s/%s is not an assignment, and is ignored", namespace, name)
                continue
            # Anyone can write a ConfigMap in their own namespace, but not in another's.
            if (namespace, name) == (stored.owner.namespace, names.assignment_name(stored.owner)):
                found.append(Assignment(stored.owner, stored.launch_hash, (*stored.nodes,), stored.requests))
        return found

    async def write(self, assignment: Assignment) -> None:
        owner = assignment.owner
        stored = Stored(
            owner=owner,
            launch_hash=assignment.launch_hash,
            nodes=list(assignment.nodes),
            requests=dict(assignment.requests),
        )
        labels = names.MANAGED_BY | {
            names.RECIPE_LABEL: names.base_name(owner),
            names.ASSIGNMENT_LABEL: owner.uid,
        }
        metadata = names.owned_metadata(owner, names.assignment_name(owner), labels)
        body = kinds.CONFIG_MAP.new(metadata, data={FILE: stored.model_dump_json()})
        try:
            await self._api.replace(body)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            await self._api.create(body)

    async def erase(self, owner: Owner) -> None:
        await self._api.delete(kinds.CONFIG_MAP, owner.namespace, names.assignment_name(owner))

    async def _config_maps(self) -> AsyncIterator[Json]:
        for namespace in [*self._namespaces] or [""]:
            try:
                async for body in self._api.list(
                    kinds.CONFIG_MAP, namespace, labelSelector=names.ASSIGNMENT_LABEL
                ):
                    yield body
            except ApiError as error:
                if not (namespace and error.is_refusal):
                    raise
                # A namespace that is deleted takes the operator's role in it along.
                logger.warning("Cannot read the assignments in %s: %s", namespace, error)
