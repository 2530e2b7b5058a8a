import asyncio

from benchmarks.many_launchers import leader_config, simulate_agents
from kubetron_trainer.launcher.leader.server import serve_leader
from kubetron_trainer.launcher.run_key import RunKey


def test_one_leader_forms_a_generation_of_2048_and_forms_it_again_after_a_crash(tmp_path):
    config = leader_config(tmp_path, agent_count=2048)
    key = RunKey.generate(config)

    async def form_twice():
        async with serve_leader(config, key) as (_, port), simulate_agents(config, key, port) as agents:
            first = await agents.next_generation()
            agents.crash(2047)
            return first, await agents.next_generation(), await agents.report()

    first, second, report = asyncio.run(form_twice())
    assert (first, second, report.joined, report.absent) == (1, 2, 2048, [])
    assert (report.restarts.count, report.restarts.last.rank) == (1, 2047)
