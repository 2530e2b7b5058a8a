"""One start of all workers, as the leader follows it until every member has answered."""

import math
import time
from collections.abc import Iterable

from kubetron.report import Fault
from kubetron_trainer.launcher.leader.rendezvous import Participant
from kubetron_trainer.launcher.protocol import PARTING_SECONDS, Abort, Done, Liveness, ToMember
from kubetron_trainer.launcher.root_cause import explain, root_cause


class Generation:
    def __init__(self, members: Iterable[Participant]) -> None:
        self.members = set(members)
        self.someone_is_leaving = False
        self._working, self._on_time = set(self.members), set(self.members)
        self._answers: list[Done] = []
        self._is_aborted = self._is_abandoned = False
        self._answered_at = -math.inf

    @property
    def is_over(self) -> bool:
        return not self._working

    @property
    def has_finished(self) -> bool:
        return all(answer.finished for answer in self._answers)

    def cause(self) -> Done | None:
        if self._is_abandoned:
            return None
        stall = explain([sighting for answer in self._answers for sighting in answer.sightings])
        answers = [stall, *self._answers] if stall else self._answers
        return root_cause(answers, someone_is_leaving=self.someone_is_leaving)

    def tell_all(self, message: ToMember) -> None:
        for member in self._working:
            member.send(message)

    def collect(self, peer: Participant, answer: Done) -> None:
        if peer not in self._working:
            return
        self._working.remove(peer)
        self._on_time.discard(peer)
        self._answers.append(answer)
        self._answered_at = time.monotonic()
        if answer.fault:
            self._abort(Abort())

    def lose(self, peer: Participant, fault: Fault) -> None:
        if peer in self._working:
            self.collect(peer, Done(fault=fault))
        elif self._is_aborted:  # its workers went first
            self._answers.append(Done(fault=fault))

    def note(self, peer: Participant, timeliness: Liveness) -> None:
        if peer not in self._working:
            return
        if timeliness.state == "onTime":
            self._on_time.add(peer)
        else:
            self._on_time.discard(peer)
        if timeliness.state == "frozen":
            self._abort(Abort(wants_sightings=True))

    def abort_if_stalled(self) -> None:
        """Ranks wait for one another, so there is a stall only once none is within its deadline."""
        if self._working and not self._on_time and time.monotonic() - self._answered_at > PARTING_SECONDS:
            self._abort(Abort(wants_sightings=True))

    def abandon(self) -> None:
        """Aborts with nothing wrong, so whatever the workers raise as they die is no fault."""
        self._is_abandoned |= not self._is_aborted
        self._abort(Abort())

    def _abort(self, order: Abort) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            self.tell_all(order)
