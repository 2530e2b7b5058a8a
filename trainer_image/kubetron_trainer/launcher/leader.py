"""The leader's decisions: when a generation opens, how it ended, and when the run is over."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from kubetron.report import Activity, Cause, Fault, Report
from kubetron_trainer import generations
from kubetron_trainer.files import write_atomically
from kubetron_trainer.launcher.chronicle import Chronicle, storage_fault
from kubetron_trainer.launcher.hiccups import despite_hiccups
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
from kubetron_trainer.ports import free_port

TRACEBACK = "traceback.txt"
BEFORE_THE_FIRST_STEP = (Activity.STARTING, Activity.PREPARING_DATA, Activity.LOADING)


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
        self.chronicle = Chronicle(seat)
        self.is_superseded = False
        self._seat = seat
        self._joined: dict[int, Peer] = {}
        self._number: int | None = None
        self._generation: Generation | None = None
        self._farewell: End | Dismiss | None = None

    @property
    def report(self) -> Report:
        joined = len(self._generation.members if self._generation else self._joined)
        return self.chronicle.report.model_copy(update={"joined": joined})

    def begin(self) -> None:
        """Once the folder is this run's."""
        self._number = despite_hiccups(generations.claim_first, self._seat.folder)
        self.chronicle.load()
        self._open_if_complete()

    def end(self, failure: Fault | None, *, may_write: bool = True) -> None:
        self._dismiss_all(self.chronicle.end(failure, may_write=may_write))

    def hear(self, peer: Peer, message: ToLeader) -> None:
        generation = self._generation
        if isinstance(message, Join):
            self._admit(peer, message)
        elif generation is None or peer not in generation.members:
            if isinstance(message, Leaving):
                self.lose(peer)
        elif isinstance(message, News):
            self.chronicle.note(message)
        elif isinstance(message, Leaving):
            generation.someone_is_leaving = True
            if self.chronicle.report.activity in BEFORE_THE_FIRST_STEP and not generation.is_aborted:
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
        self.chronicle.generation_opened()
        start = Start(generation=self._number, store_port=free_port())
        for member in members:
            member.send(start)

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
            self.end(None)
        elif failure := (fault if fault and not self.chronicle.allows_restart(fault) else unwritable):
            self.end(failure)
        else:
            self._generation = None
            self.chronicle.generation_closed(fault)
            for member in generation.members:
                member.send(Rejoin())

    def _dismiss_all(self, farewell: End | Dismiss) -> None:
        self._farewell = farewell
        for member in {*self._joined.values(), *(self._generation.members if self._generation else ())}:
            member.send(farewell)
