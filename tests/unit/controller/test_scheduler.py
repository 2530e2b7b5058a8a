"""The queue's loop, with a store that can fail at any write."""

import asyncio
from dataclasses import replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import ApiError
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, Status
from tests.unit.controller.api_server import until
from tests.unit.controller.queues import node, queue_entry
from tests.unit.controller.runs import START

OLDER, NEWER = queue_entry("older", 2, age=5), queue_entry("newer", 2)
URGENT, RUNNING = queue_entry("urgent", 2, priority=1), replace(NEWER, has_workload=True)


class FakeStore:
    def __init__(self):
        self.stored, self.error, self.refused = {}, None, None

    async def read(self):
        return list(self.stored.values())

    async def write(self, reservation):
        """An error after the write is the worst kind: a timeout."""
        if reservation.owner.uid == self.refused:
            raise ApiError(403, "exceeded quota")
        self.stored[reservation.owner.uid] = reservation
        uids = self.stored.keys() - {"urgent"}
        assert len(uids) <= 1, "two runs are on record for the same nodes"
        if self.error:
            raise self.error

    async def erase(self, owner):
        self.stored.pop(owner.uid, None)


async def operator(store, cache=None):
    cache = cache or Cache()
    for name in ("a1", "a2"):
        cache.set_node(name, node(name))
    for each in (OLDER, NEWER, URGENT):
        cache.put_recipe(RecipeResource(each.owner, "1", 1, {}, Status(), START))
    scheduler = GangScheduler(cache, store, notify=lambda uid: None)
    await scheduler.restore()
    return scheduler


async def nodes_of(scheduler, *entries):
    for each in entries:
        scheduler.submit(each)
    await scheduler.run_cycle()
    return [len(scheduler.submit(each).nodes) for each in entries]


def test_an_operator_that_restarts_before_any_pod_exists_keeps_its_reservation():
    async def main():
        store = FakeStore()
        assert await nodes_of(await operator(store), NEWER) == [2]
        assert await nodes_of(await operator(store), OLDER, NEWER) == [0, 2]

    asyncio.run(main())


def test_a_run_hears_of_no_nodes_until_they_are_on_record_and_nobody_else_gets_them():
    async def main():
        store = FakeStore()
        scheduler, store.error = await operator(store), ApiError(504, "timeout")
        assert await nodes_of(scheduler, NEWER) == [0]
        store.error = None
        assert await nodes_of(scheduler, OLDER, NEWER) == [0, 2]

    asyncio.run(main())


def test_nodes_pass_on_only_when_they_are_vacated():
    async def main():
        scheduler = await operator(FakeStore())
        await nodes_of(scheduler, OLDER)
        scheduler.withdraw("older", is_vacated=False)
        assert await nodes_of(scheduler, NEWER) == [0]
        scheduler.withdraw("older", is_vacated=True)
        assert await nodes_of(scheduler, NEWER) == [2]

    asyncio.run(main())


def test_after_a_restart_the_first_run_to_be_reconciled_does_not_jump_the_queue():
    async def main():
        store = FakeStore()
        scheduler = await operator(store)
        serving = asyncio.create_task(scheduler.serve())
        scheduler.withdraw("urgent", is_vacated=True)
        scheduler.submit(NEWER)
        await asyncio.sleep(0.3)
        while scheduler.submit(OLDER) is None:
            await asyncio.sleep(0.01)
        serving.cancel()
        assert store.stored.keys() == {"older"}

    asyncio.run(main())


def test_a_long_queue_gets_new_messages_at_a_limited_rate_but_nodes_at_once():
    async def main():
        cache, waiting = Cache(), [queue_entry(f"run-{number}", 6) for number in range(200)]
        scheduler = await operator(FakeStore(), cache)

        async def with_nodes(*names):
            for name in names:
                cache.set_node(name, node(name))
            await nodes_of(scheduler, *waiting)
            return scheduler.submit(waiting[0])

        assert "2 have" in (await with_nodes()).wait_reason.message
        assert "3 have" in (await with_nodes("a3")).wait_reason.message
        assert "3 have" in (await with_nodes("a4")).wait_reason.message
        assert "2 have" in scheduler.submit(waiting[-1]).wait_reason.message
        assert len((await with_nodes("a5", "a6")).nodes) == 6

    asyncio.run(main())


def test_no_nodes_are_given_out_while_the_cache_is_behind():
    async def main():
        cache, store = Cache(), FakeStore()
        scheduler = await operator(store, cache)
        for each in (NEWER, URGENT):
            scheduler.withdraw(each.owner.uid, is_vacated=True)
        cache.current.clear()
        scheduler.submit(OLDER)
        serving = asyncio.create_task(scheduler.serve())
        await asyncio.sleep(0.2)
        assert not store.stored
        cache.current.set()
        await until(lambda: store.stored)
        serving.cancel()

    asyncio.run(main())


def test_only_a_pod_that_strays_from_its_reservation_needs_a_cycle():
    async def main():
        scheduler = await operator(FakeStore())
        gated = Pod("pod", "pod-uid", "older", OLDER.launch_hash, 0, START)
        assert not scheduler.expects(gated)
        await nodes_of(scheduler, OLDER)
        own, other = scheduler.submit(OLDER).nodes
        assert all(scheduler.expects(replace(gated, **it)) for it in ({}, {"pinned_to": own}, {"node": own}))
        strays = [
            {"node": other},
            {"is_deleting": True},
            {"has_ended": True},
            {"index": 2},
            {"launch_hash": ""},
        ]
        assert not any(scheduler.expects(replace(gated, **stray)) for stray in strays)

    asyncio.run(main())


def test_a_preemption_outlives_a_restart_and_the_nodes_go_to_the_preemptor():
    async def main():
        store = FakeStore()
        scheduler = await operator(store)
        assert await nodes_of(scheduler, RUNNING) == [2]
        assert await nodes_of(scheduler, RUNNING, URGENT) == [0, 0]
        scheduler = await operator(store)
        ahead = replace(OLDER, priority=9, may_preempt=False)
        assert await nodes_of(scheduler, ahead, RUNNING, URGENT) == [0, 0, 0]
        assert scheduler.submit(RUNNING).wait_reason.reason is Reason.PREEMPTED
        assert await nodes_of(scheduler, ahead, NEWER, URGENT) == [0, 0, 2]
        assert store.stored.keys() == {"urgent"}

    asyncio.run(main())


def test_nobody_stops_for_a_run_whose_nodes_cannot_be_recorded_and_nobody_stays_by_refusing_the_record():
    async def main():
        store = FakeStore()
        scheduler = await operator(store)
        await nodes_of(scheduler, RUNNING)
        store.refused = "urgent"
        for _ in range(2):
            assert await nodes_of(scheduler, RUNNING, URGENT) == [2, 0]
        store.refused = "newer"
        await nodes_of(scheduler, RUNNING, URGENT)
        assert scheduler.submit(RUNNING).wait_reason.reason is Reason.PREEMPTED

    asyncio.run(main())
