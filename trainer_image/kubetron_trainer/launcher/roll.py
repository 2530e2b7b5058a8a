"""Who is connected to the leader, who is ready for a generation, and who is missing."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import nsmallest

from kubetron.report import MAX_LISTED, Absence
from kubetron_trainer.launcher.protocol import Join, ToMember


@dataclass(eq=False)
class Peer:
    """One member's connection, with the latest of its joins."""

    send: Callable[[ToMember], None]
    join: Join
    said_goodbye: bool = False


class Roll:
    def __init__(self) -> None:
        self.seated: dict[int, Peer] = {}
        self.ready: set[Peer] = set()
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

    def has(self, peer: Peer) -> bool:
        return self.seated.get(peer.join.index) is peer

    def seat(self, peer: Peer) -> None:
        self.seated[peer.join.index] = peer
        self.ready.add(peer)
        self._expected.discard(peer.join.index)
        self._last_heard.pop(peer.join.index, None)

    def unseat(self, peer: Peer, last_heard: float) -> None:
        del self.seated[peer.join.index]
        self.ready.discard(peer)
        if not peer.said_goodbye:
            self._last_heard[peer.join.index] = last_heard


def absence(index: int, last_heard: float) -> Absence:
    return Absence(index=index, seconds=round(time.monotonic() - last_heard, 1))
