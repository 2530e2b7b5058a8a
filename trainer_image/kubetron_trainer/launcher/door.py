"""Which pods the leader lets in, and how it sends them away."""

from kubetron_trainer.launcher.archive import Archive
from kubetron_trainer.launcher.protocol import Dismiss, End, Join, replaced
from kubetron_trainer.launcher.roll import Roll
from kubetron_trainer.launcher.roster import Roster
from kubetron_trainer.launcher.seat import Seat


class Door:
    def __init__(self, seat: Seat, archive: Archive, roll: Roll) -> None:
        self._seat, self._archive, self._roll = seat, archive, roll
        self._roster = Roster()
        self._farewell: End | Dismiss | None = None

    @property
    def is_shut(self) -> bool:
        return self._farewell is not None

    def announce_leader(self) -> None:
        seat, before = self._seat, Roster.load(self._seat.folder)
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
