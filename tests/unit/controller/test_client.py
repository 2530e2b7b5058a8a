import asyncio

import pytest

from kubetron.controller.kube import client
from kubetron.controller.kube.client import Api, ApiError, ThrottledError, WriteHeldBackError
from kubetron.manifests import kinds
from tests.unit.controller.api_server import api_server, failure, until


def config_map(name):
    return kinds.CONFIG_MAP.new({"name": name, "namespace": "team"})


WRITES = {
    "POST": lambda api: api.create(config_map("new")),
    "PUT": lambda api: api.replace(config_map("PUT")),
    "PATCH": lambda api: api.patch(kinds.CONFIG_MAP, "team", "PATCH", {}),
    "DELETE": lambda api: api.delete(kinds.CONFIG_MAP, "team", "DELETE"),
}
CALLS = WRITES | {"GET": lambda api: api.get(kinds.CONFIG_MAP, "team", "GET")}


@pytest.fixture
def against(monkeypatch, tmp_path):
    def run(scenario, connections=8, **options):
        async def main():
            async with api_server(monkeypatch, tmp_path) as server, Api(connections, **options) as api:
                for name in CALLS:
                    server.put("configmaps", config_map(name))
                await scenario(server, api)

        asyncio.run(main())

    return run


def test_every_verb_waits_as_long_as_it_is_told_and_then_succeeds(against):
    async def scenario(server, api):
        def throttle_once(request):
            return failure(429, **{"Retry-After": "1"}) if len(server.times_of(request.method)) == 1 else None

        server.spoil = throttle_once
        await asyncio.gather(*(call(api) for call in CALLS.values()))
        for first, second in map(server.times_of, CALLS):
            assert second - first >= 1

    against(scenario)


@pytest.mark.parametrize(
    ("code", "headers", "error"),
    [
        (429, {"Retry-After": "300"}, ThrottledError),
        (503, {"Retry-After": "300"}, ThrottledError),
        (500, {}, ApiError),
    ],
)
def test_a_wait_beyond_the_timeout_is_left_to_the_caller_and_other_errors_are_not_retried(
    against, code, headers, error
):
    async def scenario(server, api):
        server.spoil = lambda _request: failure(code, **headers)
        with pytest.raises(error, match=r"300 s|failure 500"):
            await WRITES["POST"](api)
        assert len(server.requests) == 1

    against(scenario)


def test_no_retry_of_a_write_is_sent_after_the_lease(against):
    leads = [True]

    async def scenario(server, api):
        server.spoil = lambda _request: failure(429, **{"Retry-After": "1"})
        calls = asyncio.gather(*(call(api) for call in WRITES.values()), return_exceptions=True)
        await until(lambda: len(server.requests) == len(WRITES))
        leads.clear()
        assert {type(error) for error in await calls} == {WriteHeldBackError}
        assert len(server.requests) == len(WRITES)

    against(scenario, may_write=lambda: bool(leads))


def test_nor_is_a_write_whose_connection_broke_or_that_waited_for_one(against):
    leads = [True]

    async def scenario(server, api):
        await CALLS["GET"](
            api
        )  # the library repeats a PUT that fails on a connection that it has used before

        def hang_up(request):
            leads.clear()
            request.transport.close()
            return failure(500)

        server.spoil = hang_up
        errors = await asyncio.gather(WRITES["PUT"](api), WRITES["DELETE"](api), return_exceptions=True)
        assert {type(error) for error in errors} == {WriteHeldBackError}
        assert [method for _, method, _ in server.requests] == ["GET", "PUT"]

    against(scenario, connections=1, may_write=lambda: bool(leads))


def test_an_answer_about_a_kind_is_kept_only_briefly(against, monkeypatch):
    async def scenario(server, api):
        monkeypatch.setattr(client, "DISCOVERY_SECONDS", 60)
        server.spoil = lambda _request: failure(404)
        assert not await api.serves(kinds.RECIPE)
        server.spoil = lambda _request: None
        assert (await api.serves(kinds.RECIPE), len(server.requests)) == (False, 1)
        monkeypatch.setattr(client, "DISCOVERY_SECONDS", 0)
        assert await api.serves(kinds.RECIPE)

    against(scenario)
