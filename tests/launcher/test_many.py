import asyncio

from benchmarks.many_launchers import crowd, leaders_seat
from kubetron_trainer.launcher.leader.server import lead


def test_one_leader_forms_a_generation_of_2048_and_forms_it_again_after_a_crash(tmp_path):
    seat = leaders_seat(tmp_path, members=2048)

    async def form_twice():
        async with lead(seat) as (_, port), crowd(seat, port) as members:
            first = await members.next_generation()
            members.crash(2047)
            return first, await members.next_generation(), await members.report()

    first, second, report = asyncio.run(form_twice())
    assert (first, second, report.joined, report.absent) == (1, 2, 2048, [])
    assert (report.restarts.count, report.restarts.last.rank) == (1, 2047)
