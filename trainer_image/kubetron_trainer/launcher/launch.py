"""One launcher, from start to exit code."""

import asyncio
import logging
import signal
from dataclasses import replace

from kubetron_trainer.launcher.ending import conclude
from kubetron_trainer.launcher.member import Member
from kubetron_trainer.launcher.protocol import Dismiss, End
from kubetron_trainer.launcher.reserve import STOP_SIGNALS, Reserve
from kubetron_trainer.launcher.roster import Roster
from kubetron_trainer.launcher.search import word_on_the_volume
from kubetron_trainer.launcher.seat import Seat
from kubetron_trainer.launcher.server import answer_for_follower, lead

logger = logging.getLogger(__name__)


async def launch(seat: Seat, reserve: Reserve) -> int:
    """The caller must then exit without waiting for its children, which end with it."""
    match word_on_the_volume(seat, Roster.load(seat.folder)):
        case End() as end:
            return conclude(seat, end, None)
        case Dismiss(reason=reason):  # before it could take the folder from its successor
            logger.info("%s", reason)
            return conclude(seat, None, None)
    if seat.index != 0:
        member = Member(seat, reserve)
        async with answer_for_follower(seat, lambda: member.report):
            return conclude(seat, await _take_part(member), None)
    async with lead(seat) as (leader, port):
        ending = await _take_part(Member(replace(seat, leader_host="127.0.0.1", leader_port=port), reserve))
    return conclude(seat, ending, None if leader.is_superseded else leader.report)


async def _take_part(member: Member) -> End | None:
    loop = asyncio.get_running_loop()

    def interrupt() -> None:
        member.leave()
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait for the save

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return await member.run()
