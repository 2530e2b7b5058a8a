import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from kubetron.controller.kube.client import Api, ApiError
from kubetron.controller.queue.store import ReservationStore
from kubetron.controller.queue.types import Reservation
from tests.support.recipes import OWNER
from tests.unit.controller.api_server import api_server, until

FIRST = Reservation(OWNER, "hash", ("a",), {"pods": 1000})
LATE = {
    "PUT": lambda store: store.write(replace(FIRST, nodes=("late",))),
    "DELETE": lambda store: store.erase(OWNER),
}


@pytest.mark.parametrize("method", LATE)
def test_a_write_that_arrives_after_a_later_leaders_changes_nothing(monkeypatch, tmp_path, method):
    async def scenario():
        async with api_server(monkeypatch, tmp_path) as server, Api(2) as api:
            store, may_arrive = ReservationStore(api), asyncio.Event()
            await store.write(FIRST)

            async def delay(request):
                if request.method == method and len(server.times_of(method)) == 1:
                    await may_arrive.wait()

            server.spoil = delay
            late = asyncio.create_task(LATE[method](store))
            await until(lambda: server.times_of(method))
            await store.write(newer := replace(FIRST, nodes=("b",)))
            may_arrive.set()
            with suppress(ApiError):
                await late
            assert await store.read() == [newer]
            await store.erase(OWNER)
            await store.erase(OWNER)
            assert await store.read() == []

    asyncio.run(scenario())
