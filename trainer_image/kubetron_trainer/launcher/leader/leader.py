"""The leader's decisions: who is let in, when a generation opens, and when it is wound down.

They wait for the volume, so all but `report` run on one thread beside the event loop.
"""

import time

from kubetron.report import Activity, Cause, Fault, Report
from kubetron_trainer.launcher import protocol
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader import failure_policy
from kubetron_trainer.launcher.leader.failure_policy import FailurePolicy, Finish, Restart
from kubetron_trainer.launcher.leader.generation import Generation
from kubetron_trainer.launcher.leader.rendezvous import Participant, Participants, Rendezvous
from kubetron_trainer.launcher.leader.state import FencedWriter, RunTracker, silence
from kubetron_trainer.launcher.protocol import Dismiss, Done, Join, Leaving, Liveness, ToLeader, WorkerUpdate
from kubetron_trainer.ports import free_port
from kubetron_trainer.storage.fence import SupersededError

WITH_STEPS_TO_SAVE = (Activity.TRAINING, Activity.EVALUATING, Activity.SAVING)


class Leader:
    def __init__(self, seat: LauncherConfig) -> None:
        self.is_superseded = False
        self._seat = seat
        self._archive, self._roll = FencedWriter(seat.run_dir), Participants()
        self._door = Rendezvous(seat, self._archive, self._roll)
        self.chronicle = RunTracker(seat, self._archive)
        self._aftermath = FailurePolicy(seat, self._archive, self.chronicle)
        self._generation: Generation | None = None
        self._expiry: Fault | None = None
        self._opens_at = 0.0

    @property
    def report(self) -> Report:
        joined = len(self._roll.seated if self._generation else self._roll.ready)
        return self.chronicle.report.model_copy(update={"joined": joined, "absent": self._roll.absent})

    def begin(self) -> None:
        """Once the folder is this run's."""
        self._archive.claim_first()
        self._door.announce_leader()
        self.chronicle.load()
        self._advance()

    def end(self, failure: Fault | None) -> None:
        try:
            self._door.shut(self.chronicle.end(failure))
        except SupersededError as error:
            self._give_way(error)

    def expire(self, fault: Fault) -> None:
        """Has the workers save, and then fails the run."""
        self._expiry = fault
        if self._generation:
            self._wind_down(self._generation)
            self._generation.tell_all(protocol.Stop())
        self._advance()

    def retire(self) -> None:
        if not self._door.is_shut:
            self._door.shut(Dismiss(reason="pod 0 is leaving", is_final=False))

    def tick(self) -> None:
        try:
            if self._archive.generation and not self._door.is_shut:
                self._archive.ensure_newest()
        except SupersededError as error:
            self._give_way(error)
        self._advance()

    def hear(self, peer: Participant, message: ToLeader) -> None:
        generation = self._generation
        if isinstance(message, Join):
            peer.join = message
            self._admit(peer)
        elif self._door.is_shut or not self._roll.has(peer):
            return
        elif isinstance(message, Leaving):
            self._let_go(peer)
        elif generation and peer in generation.members:
            match message:
                case WorkerUpdate():
                    self.chronicle.note(message)
                case Liveness():
                    generation.note(peer, message)
                case Done():
                    generation.collect(peer, message)
        self._advance()

    def lose(self, peer: Participant, last_heard: float, *, fell_silent: bool) -> None:
        if self._door.is_shut or not self._roll.has(peer):
            return
        self._roll.unseat(peer, last_heard)
        if self._generation and peer in self._generation.members:
            index, node = peer.join.index, peer.join.node
            vanished = Fault(cause=Cause.POD_LOST, message=f"pod {index} was lost", node=node)
            self._generation.lose(peer, silence(index, node) if fell_silent else vanished)
        self._advance()

    def _admit(self, peer: Participant) -> None:
        join, rival = peer.join, self._roll.seated.get(peer.join.index)
        if rival and rival is not peer and not self._door.refusal(join):
            rival.send(protocol.replaced(join.index))
            self.lose(rival, time.monotonic(), fell_silent=join.leader_fell_silent)
        if refusal := self._door.refusal(join):  # asked again: losing the rival may have ended the run
            peer.send(refusal)
        else:
            self._roll.seat(peer)

    def _let_go(self, peer: Participant) -> None:
        peer.said_goodbye, self._opens_at = True, 0
        self.chronicle.pod_is_leaving(peer.join)
        if self._generation and peer in self._generation.members:
            self._wind_down(self._generation)
        else:
            self._roll.unseat(peer, time.monotonic())
            peer.send(Dismiss(reason="leaving", is_final=True))

    def _wind_down(self, generation: Generation) -> None:
        generation.someone_is_leaving = True
        if self.chronicle.activity not in WITH_STEPS_TO_SAVE:
            generation.abandon()

    def _advance(self) -> None:
        if self._door.is_shut or not self._archive.generation:
            return
        if self._generation:
            self._generation.abort_if_stalled()
            if self._generation.is_over:
                self._close(self._generation)
        elif self._expiry:
            self.end(self._expiry)
        elif len(self._roll.ready) == self._seat.members and time.monotonic() >= self._opens_at:
            self._open()

    def _open(self) -> None:
        self._generation = generation = Generation(self._roll.ready)
        self._roll.ready.clear()
        joins = [peer.join for peer in generation.members]
        self._door.record(joins)
        self.chronicle.generation_opened(joins)
        generation.tell_all(protocol.Start(generation=self._archive.generation, store_port=free_port()))

    def _close(self, generation: Generation) -> None:
        try:
            sequel = self._aftermath.settle(generation, self._expiry)
        except SupersededError as error:
            self._give_way(error)
            return
        match sequel:
            case Finish(failure):
                self.end(failure)
            case Restart(fault):
                self._restart(generation, fault)

    def _restart(self, generation: Generation, fault: Fault | None) -> None:
        self._generation = None
        for member in generation.members:
            member.send(protocol.Rejoin())
        self.chronicle.generation_closed(fault)
        if fault:
            pause = failure_policy.seconds_to_move(self._seat, self.chronicle.ledger, fault)
            self._opens_at = time.monotonic() + pause

    def _give_way(self, error: SupersededError) -> None:
        self.is_superseded = True
        self._door.shut(Dismiss(reason=str(error), is_final=False))
