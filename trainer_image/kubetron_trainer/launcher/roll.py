"""Who is connected to the leader, who is ready for a generation, and who is missing."""

import time
from collections.abc import Callable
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

    @property
    def absent(self) -> list[Absence]:
        """The longest absent first. Any thread may ask."""
        longest = nsmallest(MAX_LISTED, ((heard, index) for index, heard in self._last_heard.copy().items()))
        return [absence(index, heard) for heard, index in longest]

    def has(self, peer: Peer) -> bool:
        return self.seated.get(peer.join.index) is peer

    def seat(self, peer: Peer) -> None:
        self.seated[peer.join.index] = peer
        self.ready.add(peer)
        self._last_heard.pop(peer.join.index, None)

    def unseat(self, peer: Peer, last_heard: float) -> None:
        del self.seated[peer.join.index]
        self.ready.discard(peer)
        if not peer.said_goodbye:
            self._last_heard[peer.join.index] = last_heard


def absence(index: int, last_heard: float) -> Absence:
    return Absence(index=index, seconds=round(time.monotonic() - last_heard, 1))
