"""The leader's decisions: when a generation opens, how it ended, and when the run is over."""

import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from kubetron.report import Activity, Cause, Fault, Outcome, Report
from kubetron_trainer import generations
from kubetron_trainer.files import write_atomically
from kubetron_trainer.launcher import folder
from kubetron_trainer.launcher.hiccups import despite_hiccups
from kubetron_trainer.launcher.ledger import Ledger
from kubetron_trainer.launcher.protocol import (
    Abort,
    Dismiss,
    Done,
    End,
    Join,
    Leaving,
    News,
    Rejoin,
    Start,
    ToLeader,
    ToMember,
)
from kubetron_trainer.launcher.seat import Seat
from kubetron_trainer.launcher.verdict import root_cause

MAX_WARNINGS = 10
TRACEBACK = "traceback.txt"
BEFORE_THE_FIRST_STEP = (Activity.STARTING, Activity.PREPARING_DATA, Activity.LOADING)

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Peer:
    """One member's connection."""

    send: Callable[[ToMember], None]
    join: Join | None = None


@dataclass
class Generation:
    working: set[Peer]
    members: set[Peer]
    answers: list[Done] = field(default_factory=list)
    someone_is_leaving: bool = False
    is_aborted: bool = False
    is_abandoned: bool = False
    """Aborted with nothing wrong, so whatever the workers raise as they die is no fault."""


class Leader:
    def __init__(self, seat: Seat) -> None:
        self.is_superseded = False
        self._seat = seat
        self._ledger = Ledger(identity=seat.identity)
        self._report = Report(identity=seat.identity)
        self._joined: dict[int, Peer] = {}
        self._number: int | None = None
        self._generation: Generation | None = None
        self._farewell: End | Dismiss | None = None

    @property
    def report(self) -> Report:
        joined = len(self._generation.members if self._generation else self._joined)
        return self._report.model_copy(update={"joined": joined, "restarts": self._ledger.restarts})

    def begin(self) -> None:
        """Once the folder is this run's."""
        self._number = despite_hiccups(generations.claim_first, self._seat.folder)
        self._ledger = despite_hiccups(Ledger.load, self._seat.folder, self._seat.identity)
        if node := self._ledger.leader_node:
            self._restart_after(Fault(cause=Cause.POD_LOST, message="pod 0 was lost", node=node))
        self._open_if_complete()

    def fail(self, fault: Fault, *, may_write: bool = True) -> None:
        self._ledger = self._ledger.with_failure(fault).with_leader(None)
        self._end(Outcome.FAILED, may_write=may_write)

    def hear(self, peer: Peer, message: ToLeader) -> None:
        generation = self._generation
        if isinstance(message, Join):
            self._admit(peer, message)
        elif generation is None or peer not in generation.members:
            if isinstance(message, Leaving):
                self.lose(peer)
        elif isinstance(message, News):
            self._note(message)
        elif isinstance(message, Leaving):
            generation.someone_is_leaving = True
            if self._report.activity in BEFORE_THE_FIRST_STEP and not generation.is_aborted:
                generation.is_abandoned = True  # there is nothing to save, so nothing to wait for
                self._abort(generation)
        else:
            self._collect(generation, peer, message)

    def lose(self, peer: Peer) -> None:
        if peer.join is None:
            return
        if self._joined.get(peer.join.index) is peer:
            del self._joined[peer.join.index]
        if self._generation:
            fault = Fault(
                cause=Cause.POD_LOST, message=f"pod {peer.join.index} was lost", node=peer.join.node
            )
            self._collect(self._generation, peer, Done(fault=fault))

    def _admit(self, peer: Peer, join: Join) -> None:
        if join.identity != self._seat.identity or not 0 <= join.index < self._seat.members:
            peer.send(Dismiss(reason="that leader belongs to another launch", is_final=False))
            return
        if self._farewell:
            peer.send(self._farewell)
            return
        present = [*self._joined.values(), *(self._generation.working if self._generation else ())]
        rival = next((p for p in present if p is not peer and p.join and p.join.index == join.index), None)
        replaced = Dismiss(reason=f"a newer pod has index {join.index}", is_final=True)
        if rival and rival.join and rival.join.started > join.started:
            peer.send(replaced)
            return
        if rival:
            rival.send(replaced)
            self.lose(rival)
        peer.join = join
        self._joined[join.index] = peer
        self._open_if_complete()

    def _open_if_complete(self) -> None:
        if (
            self._number is None
            or self._generation
            or self._farewell
            or len(self._joined) < self._seat.members
        ):
            return
        members = set(self._joined.values())
        self._joined.clear()
        self._generation = Generation(working=set(members), members=members)
        self._update(activity=Activity.STARTING)
        self._keep(self._ledger.with_leader(self._seat.node))
        start = Start(generation=self._number, store_port=_free_port())
        for member in members:
            member.send(start)

    def _note(self, news: News) -> None:
        if news.activity:
            self._update(activity=news.activity)
        if news.activity is Activity.TRAINING:
            self._update(recovering=False)
        if news.progress:
            self._update(progress=news.progress)
        if news.checkpoint:
            self._update(checkpoint=news.checkpoint)
            self._keep(self._ledger.with_checkpoint(news.checkpoint.step))
        if news.warning:
            self.warn(news.warning)

    def warn(self, warning: str) -> None:
        if warning not in self._report.warnings and len(self._report.warnings) < MAX_WARNINGS:
            logger.warning("warning: %s", warning)
            self._update(warnings=[*self._report.warnings, warning])

    def _collect(self, generation: Generation, peer: Peer, answer: Done) -> None:
        if peer not in generation.working:
            return
        generation.working.remove(peer)
        generation.answers.append(answer)
        if not generation.working:
            self._close(generation)
        elif answer.fault and not generation.is_aborted:
            self._abort(generation)

    def _abort(self, generation: Generation) -> None:
        generation.is_aborted = True
        for member in generation.working:
            member.send(Abort())

    def _close(self, generation: Generation) -> None:
        assert self._number is not None
        answers = [] if generation.is_abandoned else generation.answers
        cause = root_cause(answers, someone_is_leaving=generation.someone_is_leaving)
        fault = cause.fault if cause else None
        if cause and cause.traceback:
            with suppress(OSError):
                write_atomically(
                    generations.path(self._seat.folder, self._number) / TRACEBACK, cause.traceback
                )
        unwritable = None
        try:
            # At once, and even if none follows: it fences any worker of this one that lives on.
            self._number = despite_hiccups(generations.claim_after, self._seat.folder, self._number)
        except generations.SupersededError as error:
            self.is_superseded = True
            self._dismiss_all(Dismiss(reason=str(error), is_final=False))
            return
        except OSError as error:
            unwritable = storage_fault(self._seat, error)
        if all(answer.finished for answer in generation.answers):
            self._ledger = self._ledger.with_leader(None)
            self._end(Outcome.SUCCEEDED)
        elif fault and not self._ledger.allows_restart(fault, self._seat.launch.recipe.recovery.max_restarts):
            self.fail(fault)
        elif unwritable:
            self.fail(unwritable)
        else:
            self._regroup(generation, fault)

    def _regroup(self, generation: Generation, fault: Fault | None) -> None:
        self._generation = None
        self._update(activity=Activity.JOINING, recovering=True)
        if fault:
            self._restart_after(fault)
        else:
            self._keep(self._ledger.with_leader(None))
        for member in generation.members:
            member.send(Rejoin())

    def _restart_after(self, fault: Fault) -> None:
        logger.warning("restarting after %s: %s", fault.cause, fault)
        self._update(recovering=True)
        self._keep(self._ledger.with_restart(fault).with_leader(None))

    def _end(self, outcome: Outcome, *, may_write: bool = True) -> None:
        self._update(outcome=outcome)
        is_stored = False
        if may_write:
            try:
                despite_hiccups(folder.write_result, self._seat.folder, self.report)
                is_stored = True
                self._ledger.store(self._seat.folder)
            except OSError as error:
                logger.error("cannot write to %s: %s", self._seat.folder, error)
        self._dismiss_all(End(report=self.report, is_stored=is_stored))

    def _dismiss_all(self, farewell: End | Dismiss) -> None:
        self._farewell = farewell
        for member in {*self._joined.values(), *(self._generation.members if self._generation else ())}:
            member.send(farewell)

    def _update(self, **fields: object) -> None:
        self._report = self._report.model_copy(update=fields)

    def _keep(self, ledger: Ledger) -> None:
        if ledger != self._ledger:
            self._ledger = ledger
            with suppress(OSError):  # a full volume is the workers' to report; the count lives on in memory
                ledger.store(self._seat.folder)


def storage_fault(seat: Seat, error: OSError) -> Fault:
    fix = f"the volume needs room, and must be writable by user {os.getuid()}"
    message = f"cannot write to {seat.folder}: {error}; {fix}"
    return Fault(cause=Cause.STORAGE_ERROR, message=message, node=seat.node)


def _free_port() -> int:
    with socket.create_server(("", 0)) as probe:
        return int(probe.getsockname()[1])
