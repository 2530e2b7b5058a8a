"""Which replica writes, by a Lease.

The Kubernetes client's own elector cannot hand the lease back, and lets a replica that was paused write on.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from http import HTTPStatus

from kubetron.controller.kube.client import Api, ApiError
from kubetron.manifests import kinds, names
from kubetron.recipe.base import Json
from kubetron.report import now

LEASE_SECONDS = 15
WRITE_SECONDS = 10  # after a renewal; the rest of the lease is for writes that are on their way
RENEW_SECONDS = 2

logger = logging.getLogger(__name__)


class LeaseLostError(Exception):
    """Another replica has led since this one did, so what this one remembers is out of date."""


class LeaderElection:
    """One replica's part in the election. It may write only for a short time after each renewal."""

    def __init__(
        self, api: Api, namespace: str, identity: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._api, self._namespace, self._identity, self._clock = api, namespace, identity, clock
        self.won = asyncio.Event()
        self._may_write_until = -math.inf
        self._term: int | None = None
        self._seen, self._seen_at = "", -math.inf

    def may_write(self) -> bool:
        return self._clock() < self._may_write_until

    async def run(self) -> None:
        """Takes and renews the lease. Raises LeaseLostError; an API server that is away only stops writes."""
        while True:
            try:
                await self.try_once()
            except LeaseLostError:
                raise
            except Exception as error:
                logger.warning("Cannot take or renew the lease: %s", error)
            await asyncio.sleep(RENEW_SECONDS)

    async def try_once(self) -> None:
        """Renews the lease, or takes it if it is free."""
        lease = await self._read()
        spec = lease.get("spec") or {}
        is_ours, term = spec.get("holderIdentity") == self._identity, spec.get("leaseTransitions", 0)
        if self._term is not None and not (is_ours and term == self._term):
            self._may_write_until = -math.inf
            raise LeaseLostError(f"the lease has passed to {spec.get('holderIdentity') or 'nobody'}")
        if not (is_ours or self._has_expired(lease)):
            return
        asked_at, stamp = self._clock(), now().strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if not is_ours:
            term += 1
            spec |= {"holderIdentity": self._identity, "acquireTime": stamp, "leaseTransitions": term}
        if await self._write(lease, spec | {"renewTime": stamp, "leaseDurationSeconds": LEASE_SECONDS}):
            self._term, self._may_write_until = term, asked_at + WRITE_SECONDS
            self.won.set()

    async def resign(self) -> None:
        """Releases the lease, so that the other replica need not wait for it to expire."""
        self._may_write_until = -math.inf
        lease = await self._read()
        if (spec := lease.get("spec") or {}).get("holderIdentity") == self._identity:
            await self._write(lease, spec | {"holderIdentity": ""})

    def _has_expired(self, lease: Json) -> bool:
        """Judges by how long this replica has seen it unchanged, since the holder's clock may differ."""
        spec = lease.get("spec") or {}
        if (renewed := spec.get("renewTime", "")) != self._seen:
            self._seen, self._seen_at = renewed, self._clock()
        was_released = bool(renewed) and not spec.get("holderIdentity")
        return was_released or self._seen_at + LEASE_SECONDS <= self._clock()

    async def _read(self) -> Json:
        lease = await self._api.get(kinds.LEASE, self._namespace, names.OPERATOR)
        return lease or kinds.LEASE.new({"name": names.OPERATOR, "namespace": self._namespace})

    async def _write(self, lease: Json, spec: Json) -> bool:
        """False if another replica was quicker."""
        write = self._api.replace if "resourceVersion" in lease["metadata"] else self._api.create
        try:
            await write(lease | {"spec": spec})
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return False
        return True
