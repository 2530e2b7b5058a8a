"""How a member finds its leader, or learns from the volume that it need not."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count

import aiohttp
from yarl import URL

from kubetron_trainer.launcher.folder import read_result
from kubetron_trainer.launcher.line import Line
from kubetron_trainer.launcher.protocol import JOIN_PATH, TO_MEMBER, Dismiss, End, ToMember, replaced
from kubetron_trainer.launcher.roster import Roster
from kubetron_trainer.launcher.seat import Seat
from kubetron_trainer.launcher.tasks import in_thread

RETRY_SECONDS = 0.1
CALLS_A_SECOND = 1000  # that a whole gang makes to its resolver and its leader
CONNECT_SECONDS = (1, 1, 1, 5)  # mostly short, since the address of a dead pod does not even refuse
ANSWER_SECONDS = 30
VOLUME_SECONDS = 2
CLOSE_SECONDS = 0.1  # the leader may be dead


class Search:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._attempts = count()
        self._posted_address: str | None = None
        self._looking = in_thread(self._look)

    async def pause(self) -> None:
        mean = RETRY_SECONDS + self._seat.members / CALLS_A_SECOND
        await asyncio.sleep(mean * random.uniform(0.5, 1.5))

    async def reason_to_end(self, leaderless_since: float | None) -> End | Dismiss | None:
        """A pod that is cut off from the volume too gives up once the operator would have."""
        patience = max(self._seat.recovery.gang_seconds, self._seat.recovery.node_loss_seconds)
        if leaderless_since is not None and time.monotonic() - leaderless_since > patience:
            return Dismiss(reason=f"no leader has answered for {patience} s", is_final=True)
        if self._looking.done():
            self._looking = in_thread(self._look)
        done, _ = await asyncio.wait([asyncio.wrap_future(self._looking)], timeout=VOLUME_SECONDS)
        return self._looking.result() if done else None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[Line[ToMember], str]]:
        """Gives the line and the leader's address. Each has a new session, so the name is resolved again."""
        seat, (turn, is_by_address) = self._seat, divmod(next(self._attempts), 2)
        host = self._posted_address if is_by_address and self._posted_address else seat.leader_host
        url = URL.build(scheme="http", host=host, port=seat.leader_port, path=JOIN_PATH)
        patience = CONNECT_SECONDS[0 if is_by_address else turn % len(CONNECT_SECONDS)]
        timeout = aiohttp.ClientTimeout(total=ANSWER_SECONDS, connect=patience)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            connection = await session.ws_connect(url)
            try:
                with Line(connection, TO_MEMBER, seat.silence_seconds) as line:
                    yield line, connection.get_extra_info("peername", [host])[0]
            finally:
                with suppress(TimeoutError):
                    await asyncio.wait_for(connection.close(), CLOSE_SECONDS)

    def _look(self) -> End | Dismiss | None:
        seat = self._seat
        roster = Roster.load(seat.folder)
        if roster.identity == seat.identity and seat.index != 0:
            self._posted_address = roster.leader_address
        return word_on_the_volume(seat, roster)


def word_on_the_volume(seat: Seat, roster: Roster) -> End | Dismiss | None:
    if result := read_result(seat.folder, seat.identity):
        return End(report=result, is_stored=True)
    if roster.has_replaced(seat.index, seat.pod):
        return replaced(seat.index)
    return None
