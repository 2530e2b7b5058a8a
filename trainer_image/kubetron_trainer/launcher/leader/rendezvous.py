"""Which pods have joined the leader, which are missing, and which are turned away.

Who is connected to the leader, who is ready for a generation, and who is missing.

Which pods the leader lets in, and how it sends them away.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import nsmallest

from kubetron.report import MAX_LISTED, Absence
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.leader.state import FencedWriter
from kubetron_trainer.launcher.protocol import Dismiss, End, Join, ToMember, absence, replaced
from kubetron_trainer.launcher.roster import Roster


@dataclass(eq=False)
class Participant:
    """One member's connection, with the latest of its joins."""

    send: Callable[[ToMember], None]
    join: Join
    said_goodbye: bool = False


class Participants:
    def __init__(self) -> None:
        self.seated: dict[int, Participant] = {}
        self.ready: set[Participant] = set()
        self._last_heard: dict[int, float] = {}
        self._expected: set[int] = set()
        self._expected_since = self._expected_by = 0.0

    @property
    def absent(self) -> list[Absence]:
        """The longest absent first. Any thread may ask."""
        late = self._expected.copy() if time.monotonic() > self._expected_by else ()
        missing = dict.fromkeys(late, self._expected_since) | self._last_heard.copy()
        longest = nsmallest(MAX_LISTED, ((heard, index) for index, heard in missing.items()))
        return [absence(index, heard) for heard, index in longest]

    def expect(self, indexes: Iterable[int], seconds: float) -> None:
        """The members of the leader before, which are absent if they have not joined by then."""
        self._expected_since, self._expected_by = time.monotonic(), time.monotonic() + seconds
        self._expected = set(indexes) - self.seated.keys()

    def has(self, peer: Participant) -> bool:
        return self.seated.get(peer.join.index) is peer

    def seat(self, peer: Participant) -> None:
        self.seated[peer.join.index] = peer
        self.ready.add(peer)
        self._expected.discard(peer.join.index)
        self._last_heard.pop(peer.join.index, None)

    def unseat(self, peer: Participant, last_heard: float) -> None:
        del self.seated[peer.join.index]
        self.ready.discard(peer)
        if not peer.said_goodbye:
            self._last_heard[peer.join.index] = last_heard


class Rendezvous:
    def __init__(self, seat: LauncherConfig, archive: FencedWriter, roll: Participants) -> None:
        self._seat, self._archive, self._roll = seat, archive, roll
        self._roster = Roster()
        self._farewell: End | Dismiss | None = None

    @property
    def is_shut(self) -> bool:
        return self._farewell is not None

    def announce_leader(self) -> None:
        seat, before = self._seat, Roster.load(self._seat.run_dir)
        if before.identity == seat.identity:
            self._roll.expect(
                (index for index in before.pods if 0 < index < seat.members), seat.silence_seconds
            )
        self._keep(before.with_leader(seat.identity, seat.pod, seat.address))

    def record(self, joins: list[Join]) -> None:
        self._keep(self._roster.with_holders({join.index: join.pod for join in joins}))

    def refusal(self, join: Join) -> End | Dismiss | None:
        if join.identity != self._seat.identity or not 0 <= join.index < self._seat.members:
            return Dismiss(reason="that leader belongs to another launch", is_final=False)
        if self._farewell:
            return _fitted(self._farewell, join)
        rival = self._roll.seated.get(join.index)
        if self._roster.has_replaced(join.index, join.pod) or (rival and rival.join.started > join.started):
            return replaced(join.index)
        return None

    def shut(self, farewell: End | Dismiss) -> None:
        self._farewell = farewell
        for peer in self._roll.seated.values():
            peer.send(_fitted(farewell, peer.join))

    def _keep(self, roster: Roster) -> None:
        if not self._seat.is_alone and roster != self._roster:
            self._roster = roster
            self._archive.keep(roster.store)


def _fitted(farewell: End | Dismiss, join: Join) -> End | Dismiss:
    """The leader's own member has no other leader to look for."""
    is_own = isinstance(farewell, Dismiss) and join.index == 0
    return farewell.model_copy(update={"is_final": True}) if is_own else farewell
