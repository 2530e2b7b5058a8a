"""A live run that an edit makes larger, and the queue."""

import asyncio
from dataclasses import replace

import pytest

from kubetron.controller.kube.cache import Cache
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.objects.pod import Pod, PodUsage
from tests.unit.controller.queues import node, queue_entry
from tests.unit.controller.runs import START

SMALL, LARGE = queue_entry("run", 1, age=5), queue_entry("run", 2, age=5)


class NoStore:
    async def write(self, reservation):
        pass

    async def erase(self, owner):
        pass


async def nodes_of(scheduler, entry):
    scheduler.submit(entry)
    await scheduler.run_cycle()
    return scheduler.submit(entry).nodes


async def on_one_of_two_nodes():
    cache = Cache()
    for name in ("a1", "a2"):
        cache.set_node(name, node(name))
    scheduler = GangScheduler(cache, NoStore(), notify=lambda uid: None)
    (name,) = await nodes_of(scheduler, SMALL)
    cache.put_pod(pod := Pod("p", "u", "run", SMALL.launch_hash, 0, START, name))
    cache.set_pod_usage("u", PodUsage(name, SMALL.demand.requests, "run", is_lasting=False))
    await nodes_of(scheduler, replace(SMALL, has_workload=True))
    return scheduler, cache, pod


def test_no_other_run_takes_the_new_nodes_while_it_saves():
    async def main():
        scheduler, cache, pod = await on_one_of_two_nodes()
        assert await scheduler.reserve_for_edit(LARGE)
        assert await nodes_of(scheduler, queue_entry("older", 1, age=9)) == ()
        cache.drop_pod(pod)
        cache.set_pod_usage(pod.uid, None)
        assert sorted(await nodes_of(scheduler, LARGE)) == ["a1", "a2"]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("other", "may_grow"),
    [
        (queue_entry("waits behind", 2), True),
        (queue_entry("waits ahead", 2, age=9), False),
        (queue_entry("has no pod yet", 1), False),
    ],
)
def test_it_grows_only_where_its_place_in_line_allows(other, may_grow):
    async def main():
        scheduler, _, pod = await on_one_of_two_nodes()
        await nodes_of(scheduler, other)
        assert await scheduler.reserve_for_edit(LARGE) == may_grow
        if not may_grow:
            assert await nodes_of(scheduler, replace(SMALL, has_workload=True)) == (pod.node,)
            assert await scheduler.reserve_for_edit(replace(SMALL, launch_hash="another rate"))

    asyncio.run(main())


def test_an_edit_that_another_pod_keeps_off_its_own_node_reserves_another():
    async def main():
        scheduler, cache, pod = await on_one_of_two_nodes()
        cache.set_pod_usage("database", PodUsage(pod.node, {"cpu": 40_000}))
        requests = {**SMALL.demand.requests, "cpu": 32_000}
        hungry = replace(SMALL, launch_hash="more", demand=replace(SMALL.demand, requests=requests))
        assert await scheduler.reserve_for_edit(hungry)
        assert await nodes_of(scheduler, queue_entry("older", 1, age=9)) == ()

    asyncio.run(main())
