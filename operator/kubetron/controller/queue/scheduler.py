"""The gang scheduler's loop, and the ConfigMaps that record its reservations.

The one loop that hands out nodes. A run hears of its nodes only once they are on record.

Keeps each assignment in a ConfigMap, so that an operator that restarts promises nothing twice.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Literal

from pydantic import ValidationError

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.queue.cycle import SchedulingCycle, Snapshot
from kubetron.controller.queue.types import QueueEntry, Reservation, ScheduleResult, Seats
from kubetron.manifests import kinds, names
from kubetron.objects.pod import Pod
from kubetron.objects.status import Reason, StatusReason
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.report import Record

MIN_PAUSE_SECONDS = 0.05
RETRY_SECONDS = 2
ROLL_CALL_SECONDS = 30
REWORDINGS_PER_SECOND = 5

logger = logging.getLogger(__name__)

FILE = "assignment.json"


class ReservationStore:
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
            if (namespace, name) == (stored.owner.namespace, names.assignment_name(stored.owner)):
                found.append(Reservation(stored.owner, stored.launch_hash, (*stored.nodes,), stored.requests))
        return found

    async def write(self, assignment: Reservation) -> None:
        owner = assignment.owner
        stored = StoredReservation(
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


class GangScheduler:
    def __init__(self, cache: Cache, register: ReservationStore, notify: Callable[[str], None]) -> None:
        """`notify` is called with the UID of each recipe that has a new verdict."""
        self._cache, self._register, self._notify = cache, register, notify
        self._tickets: dict[str, QueueEntry] = {}
        self._verdicts: dict[str, ScheduleResult] = {}
        self._assignments: dict[str, Reservation] = {}
        self._recorded: dict[str, Reservation] = {}
        self._vacated: set[str] = set()
        self._unheard: set[str] = set()
        self._is_stirred = asyncio.Event()
        self._reword_at = 0.0
        self._reminder: asyncio.TimerHandle | None = None

    async def restore(self) -> None:
        """Once the cache is filled, and before any recipe is reconciled."""
        for assignment in await self._register.read():
            resource = self._cache.recipes.get(assignment.owner.uid)
            if resource and resource.owner == assignment.owner:
                self._assignments[assignment.owner.uid] = self._recorded[assignment.owner.uid] = assignment
        self._unheard = set(self._cache.recipes)

    def post(self, ticket: QueueEntry) -> ScheduleResult | None:
        """None until a round has seen this very ticket."""
        uid = ticket.owner.uid
        self._unheard.discard(uid)
        self._vacated.discard(uid)
        if self._tickets.get(uid) != ticket:
            self._tickets[uid] = ticket
            self.stir()
        verdict = self._verdicts.get(uid)
        return verdict if verdict and verdict.ticket == ticket else None

    def withdraw(self, uid: str, *, is_vacated: bool) -> None:
        """A run keeps its nodes until it has vacated them."""
        self._unheard.discard(uid)
        self._verdicts.pop(uid, None)
        had_ticket = self._tickets.pop(uid, None) is not None
        if is_vacated and (had_ticket or uid in self._assignments):  # a round may be granting it one now
            self._vacated.add(uid)
        if had_ticket or uid in self._vacated:
            self.stir()

    def expects(self, pod: Pod) -> bool:
        """A pod that only takes the room promised to it changes no verdict, and needs no round."""
        verdict = self._verdicts.get(pod.recipe_uid)
        if verdict is None or verdict.obstacle or pod.has_ended or pod.is_deleting:
            return False
        is_promised = pod.launch_hash == verdict.ticket.launch_hash and 0 <= pod.index < len(verdict.nodes)
        return is_promised and (pod.node or pod.pinned_to) in (None, verdict.nodes[pod.index])

    def stir(self) -> None:
        self._is_stirred.set()

    async def serve(self) -> None:
        # After a restart the queue is rebuilt in no order, and whoever came back first must not jump it.
        with suppress(TimeoutError):
            async with asyncio.timeout(ROLL_CALL_SECONDS):
                while self._unheard:
                    await asyncio.sleep(MIN_PAUSE_SECONDS)
        while True:
            await self._is_stirred.wait()
            self._is_stirred.clear()
            started = time.process_time()
            try:
                await self.play_round()
            except Exception:
                logger.exception("A round of the queue failed; trying again in %d s", RETRY_SECONDS)
                self._stir_later()
            # The solver's thread shares the interpreter with the watches, which need their half.
            await asyncio.sleep(max(MIN_PAUSE_SECONDS, time.process_time() - started))

    async def play_round(self) -> None:
        if self._is_at_rest():
            return
        snapshot = self._snapshot()
        played = await asyncio.to_thread(lambda: SchedulingCycle(snapshot).play())
        # Erased before anything is written, so that the record never has two runs on one device.
        for uid, assignment in self._assignments.items():
            if uid not in played.assignments:
                await self._erase(assignment)
        self._assignments = played.assignments
        self._vacated &= self._assignments.keys()
        reworded = []
        for uid, verdict in played.verdicts.items():
            verdict = await self._record(verdict)
            if verdict.rewords(self._verdicts.get(uid)):
                reworded.append(verdict)
            else:
                self._tell(verdict)
        self._reword(reworded)

    def _tell(self, verdict: ScheduleResult) -> None:
        uid = verdict.ticket.owner.uid
        if uid in self._tickets and self._verdicts.get(uid) != verdict:
            self._verdicts[uid] = verdict
            self._notify(uid)

    def _reword(self, verdicts: list[ScheduleResult]) -> None:
        """Any pod can change the count of free nodes, which is in the status of every run that waits."""
        if not verdicts:
            return
        if (wait := self._reword_at - time.monotonic()) > 0:
            self._stir_later(wait)
            return
        self._reword_at = time.monotonic() + len(verdicts) / REWORDINGS_PER_SECOND
        for verdict in verdicts:
            self._tell(verdict)

    async def _erase(self, assignment: Reservation) -> None:
        uid = assignment.owner.uid
        self._recorded.pop(uid, None)
        self._verdicts.pop(uid, None)
        try:
            await self._register.erase(assignment.owner)
        except ApiError as error:
            if not error.is_refusal:
                raise
            # One namespace's policy must not stop the queue. After a restart the run gives it up again.
            logger.warning("Cannot erase the assignment of %s: %s", assignment.owner.default_folder, error)

    async def _record(self, verdict: ScheduleResult) -> ScheduleResult:
        uid = verdict.ticket.owner.uid
        assignment = self._assignments.get(uid)
        if assignment is None or self._recorded.get(uid) == assignment:
            return verdict
        self._recorded.pop(uid, None)  # a write that fails may still have happened
        try:
            await self._register.write(assignment)
        except ApiError as error:  # one namespace's quota must not stop the queue
            self._stir_later()
            return replace(
                verdict,
                nodes=(),
                obstacle=StatusReason(Reason.CREATE_FAILED, f"cannot record its nodes: {error}"),
            )
        self._recorded[uid] = assignment
        return verdict

    def _is_at_rest(self) -> bool:
        """Every pod in the cluster stirs the loop, and while all runs are seated none of them matters."""
        for uid, ticket in self._tickets.items():
            verdict = self._verdicts.get(uid)
            if verdict is None or verdict.ticket != ticket or verdict.obstacle:
                return False
            if self._seats(ticket) != dict(enumerate(verdict.nodes)) or ticket.suspects & {*verdict.nodes}:
                return False
        return not self._vacated & self._assignments.keys()

    def _snapshot(self) -> Snapshot:
        kept = {uid: held for uid, held in self._assignments.items() if uid not in self._vacated}
        return Snapshot(
            nodes=sorted(self._cache.nodes.values(), key=lambda node: node.name),
            tenants=list(self._cache.tenants.values()),
            tickets=dict(self._tickets),
            assignments=kept,
            seats={uid: self._seats(ticket) for uid, ticket in self._tickets.items()},
        )

    def _seats(self, ticket: QueueEntry) -> Seats:
        return {
            pod.index: pod.node
            for pod in self._cache.pods_of(ticket.owner.uid)
            if pod.node and pod.launch_hash == ticket.launch_hash and not (pod.has_ended or pod.is_deleting)
            if 0 <= pod.index < ticket.demand.pods
        }

    def _stir_later(self, seconds: float = RETRY_SECONDS) -> None:
        """One reminder, the earliest, is enough: the round that it starts sets the next."""
        loop, known = asyncio.get_running_loop(), self._reminder
        if known and loop.time() < known.when() <= loop.time() + seconds:
            return
        if known:
            known.cancel()
        self._reminder = loop.call_later(seconds, self.stir)


class StoredReservation(Record):
    format_version: Literal[1] = 1
    owner: Owner
    launch_hash: str
    nodes: list[str]
    requests: dict[str, int]
    """Of each pod, in thousandths."""
