"""The queue's loop, with a register that can fail at any write."""

import asyncio
from dataclasses import replace

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import ApiError
from kubetron.controller.queue.scheduler import GangScheduler
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Status
from tests.unit.controller.gangs import node, ticket
from tests.unit.controller.runs import START

OLDER, NEWER = ticket("older", 2, age=5), ticket("newer", 2)


class Register:
    def __init__(self):
        self.stored, self.error = {}, None

    async def read(self):
        return list(self.stored.values())

    async def write(self, assignment):
        """An error after the write is the worst kind: a timeout."""
        self.stored[assignment.owner.uid] = assignment
        assert len(self.stored) == 1, "two runs are on record for the same nodes"
        if self.error:
            raise self.error

    async def erase(self, owner):
        self.stored.pop(owner.uid, None)


async def operator(register, cache=None):
    cache = cache or Cache()
    for name in ("a1", "a2"):
        cache.set_node(name, node(name))
    for each in (OLDER, NEWER):
        cache.put_recipe(RecipeResource(each.owner, "1", 1, {}, Status(), START))
    dispatcher = GangScheduler(cache, register, notify=lambda uid: None)
    await dispatcher.restore()
    return dispatcher


async def nodes_of(dispatcher, *tickets):
    for each in tickets:
        dispatcher.post(each)
    await dispatcher.play_round()
    return [len(dispatcher.post(each).nodes) for each in tickets]


def test_an_operator_that_restarts_before_any_pod_exists_keeps_its_promise():
    async def main():
        register = Register()
        assert await nodes_of(await operator(register), NEWER) == [2]
        assert await nodes_of(await operator(register), OLDER, NEWER) == [0, 2]

    asyncio.run(main())


def test_a_run_hears_of_no_nodes_until_they_are_on_record_and_nobody_else_gets_them():
    async def main():
        register = Register()
        dispatcher, register.error = await operator(register), ApiError(504, "timeout")
        assert await nodes_of(dispatcher, NEWER) == [0]
        register.error = None
        assert await nodes_of(dispatcher, OLDER, NEWER) == [0, 2]

    asyncio.run(main())


def test_nodes_pass_on_only_when_they_are_vacated():
    async def main():
        dispatcher = await operator(Register())
        await nodes_of(dispatcher, OLDER)
        dispatcher.withdraw("older", is_vacated=False)
        assert await nodes_of(dispatcher, NEWER) == [0]
        dispatcher.withdraw("older", is_vacated=True)
        assert await nodes_of(dispatcher, NEWER) == [2]

    asyncio.run(main())


def test_after_a_restart_the_first_run_to_be_reconciled_does_not_jump_the_queue():
    async def main():
        register = Register()
        dispatcher = await operator(register)
        serving = asyncio.create_task(dispatcher.serve())
        dispatcher.post(NEWER)
        await asyncio.sleep(0.3)
        while dispatcher.post(OLDER) is None:
            await asyncio.sleep(0.01)
        serving.cancel()
        assert register.stored.keys() == {"older"}

    asyncio.run(main())


def test_a_long_queue_is_reworded_at_a_measured_pace_but_granted_at_once():
    async def main():
        cache, waiting = Cache(), [ticket(f"run-{number}", 6) for number in range(200)]
        dispatcher = await operator(Register(), cache)

        async def with_nodes(*names):
            for name in names:
                cache.set_node(name, node(name))
            await nodes_of(dispatcher, *waiting)
            return dispatcher.post(waiting[0])

        assert "2 have" in (await with_nodes()).obstacle.message
        assert "3 have" in (await with_nodes("a3")).obstacle.message
        assert "3 have" in (await with_nodes("a4")).obstacle.message
        assert len((await with_nodes("a5", "a6")).nodes) == 6

    asyncio.run(main())


def test_only_a_pod_that_strays_from_its_promise_needs_a_round():
    async def main():
        dispatcher = await operator(Register())
        gated = Pod("pod", "pod-uid", "older", OLDER.launch_hash, 0, START)
        assert not dispatcher.expects(gated)
        await nodes_of(dispatcher, OLDER)
        own, other = dispatcher.post(OLDER).nodes
        assert all(dispatcher.expects(replace(gated, **it)) for it in ({}, {"pinned_to": own}, {"node": own}))
        strays = [
            {"node": other},
            {"is_deleting": True},
            {"has_ended": True},
            {"index": 2},
            {"launch_hash": ""},
        ]
        assert not any(dispatcher.expects(replace(gated, **stray)) for stray in strays)

    asyncio.run(main())
