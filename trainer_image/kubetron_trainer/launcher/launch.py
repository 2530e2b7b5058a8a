"""One launcher, from start to exit code."""

import asyncio
import signal
from dataclasses import replace

from kubetron_trainer.launcher.ending import conclude
from kubetron_trainer.launcher.folder import read_result
from kubetron_trainer.launcher.member import Member
from kubetron_trainer.launcher.protocol import End
from kubetron_trainer.launcher.seat import Seat
from kubetron_trainer.launcher.server import lead

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


async def launch(seat: Seat) -> int:
    if result := read_result(seat.folder, seat.identity):
        return conclude(seat, End(report=result, is_stored=True), None)
    if seat.index != 0:
        return conclude(seat, await _take_part(Member(seat)), None)
    async with lead(seat) as (leader, port):
        own_seat = replace(seat, leader_host="127.0.0.1", leader_port=port)
        end = await _take_part(Member(own_seat, is_leader_stale=lambda: leader.is_superseded))
        return conclude(seat, end, None if leader.is_superseded else leader.report)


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
