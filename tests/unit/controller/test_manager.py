"""A whole replica, against an API server that misbehaves."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import aiohttp
import pytest

from kubetron.controller.kube import client, leader_election, recipe_watch, reflector
from kubetron.controller.kube.cache import Store
from kubetron.controller.manager import Manager
from kubetron.controller.settings import Settings
from kubetron.manifests import kinds, names
from tests.unit.controller.api_server import api_server, failure, until

RECIPES = kinds.RECIPE.plural
WIDGET = kinds.Kind("example.com/v1", "Widget")


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def pod(name, **labels):
    metadata = {"name": name, "namespace": "team", "labels": labels}
    return {"metadata": metadata, "spec": {"nodeName": name, "containers": []}}


def recipe(name):
    return kinds.RECIPE.new({"name": name, "namespace": "team"}, spec={"profile": "missing"})


def has_status(server, name):
    return "status" in server.objects[RECIPES][name]


def busy_nodes(manager):
    return {usage.node for usage in manager._cache.pod_usage.values()}


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    monkeypatch.setattr(reflector, "FIRST_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(reflector, "MAX_RETRY_SECONDS", 0.1)
    monkeypatch.setattr(reflector, "UNSERVED_SECONDS", 0.05)
    monkeypatch.setattr(leader_election, "LEASE_SECONDS", 0)
    monkeypatch.setattr(leader_election, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(client, "PAGE_SIZE", 2)
    monkeypatch.setattr("kubetron.controller.manager.REGISTRY.register", lambda _: None)
    return lambda **options: api_server(monkeypatch, tmp_path, **options)


@asynccontextmanager
async def replica(health="", watch=(), before_start=lambda _manager: None):
    settings = Settings(health, "home", "me", list(watch), 0, False, "text", "info")
    async with AsyncExitStack() as clients, asyncio.TaskGroup() as tasks:
        manager = Manager(settings, clients)
        before_start(manager)
        running = tasks.create_task(manager.run())
        await until(manager._may_write)
        yield manager
        running.cancel()


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6")
def test_it_reaches_an_ipv6_api_server_and_answers_probes_on_both_families(cluster):
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as spare:
        port = spare.getsockname()[1]

    async def scenario():
        async with cluster(host="::1") as server, replica(f"http://0.0.0.0:{port}/healthz"):
            await until(lambda: server.watches(RECIPES))
            async with aiohttp.ClientSession(raise_for_status=True) as session:
                for host in ("127.0.0.1", "[::1]"):
                    for path in ("healthz", "readyz", "metrics"):
                        async with session.get(f"http://{host}:{port}/{path}") as response:
                            assert await response.text()

    asyncio.run(scenario())


@pytest.mark.parametrize("code", [410, 504])
def test_after_a_watch_error_it_finds_what_came_and_went_unseen(cluster, code):
    async def scenario():
        async with cluster() as server:
            for body in (pod("kept"), pod("gone"), pod("labeled", **{names.UID_LABEL: "uid-old"})):
                server.put("pods", body)
            async with replica() as manager:
                await until(lambda: server.watches("pods") == 3)
                assert busy_nodes(manager) == {"kept", "gone", "labeled"}
                del server.objects["pods"]["gone"], server.objects["pods"]["labeled"]
                server.put("pods", pod("new"), is_told=False)
                server.break_watches("pods", code)
                await until(lambda: busy_nodes(manager) == {"kept", "new"})
                assert not manager._cache.pods_of("uid-old")

    asyncio.run(scenario())


def test_a_watch_that_the_server_ends_goes_on_where_it_was_with_no_list(cluster):
    async def scenario():
        async with cluster() as server, replica() as manager:
            await until(lambda: server.watches("nodes"))
            server.requests.clear()
            seen = server.put("nodes", {"metadata": {"name": "before"}})["metadata"]["resourceVersion"]
            server.drop_watches("nodes")
            server.put("nodes", {"metadata": {"name": "between"}})
            await until(lambda: manager._cache.nodes.keys() == {"before", "between"})
            (asked,) = (path for *_, path in server.requests if "/nodes" in path)
            assert f"resourceVersion={seen}" in asked

    asyncio.run(scenario())


def test_only_a_pod_with_a_device_asks_for_a_cycle_at_once(cluster, monkeypatch):
    def asking_for(name, resource):
        body = pod(name)
        body["spec"]["containers"] = [{"name": "main", "resources": {"limits": {resource: "1"}}}]
        return body

    async def scenario():
        async with cluster() as server, replica() as manager:
            asked = []
            for method in ("wake", "wake_for_minor_change"):
                monkeypatch.setattr(manager._scheduler, method, partial(asked.append, method))
            for body in (
                asking_for("web", "cpu"),
                asking_for("web", "cpu"),
                asking_for("gpu", "nvidia.com/gpu"),
            ):
                server.put("pods", body)
            server.delete("pods", "gpu")
            server.delete("pods", "web")
            await until(lambda: len(asked) == 4)
            assert asked == ["wake_for_minor_change", "wake", "wake", "wake_for_minor_change"]

    asyncio.run(scenario())


def test_an_edit_is_reconciled_and_a_write_of_progress_is_not(cluster, monkeypatch):
    async def scenario():
        async with cluster() as server, replica() as manager:
            queued = []
            monkeypatch.setattr(manager._queue, "add", queued.append)
            await until(lambda: server.watches(RECIPES))

            async def reconciles_after(**fields):
                queued.clear()
                version = server.put(RECIPES, recipe("run") | fields)["metadata"]["resourceVersion"]
                await until(lambda: version in {each.version for each in manager._cache.recipes.values()})
                return len(queued)

            progress = {"progress": {"step": 1, "steps": 9}}
            assert await reconciles_after() == 1
            assert await reconciles_after(status=progress) == 0
            assert await reconciles_after(status=progress | {"phase": "Failed"}) == 1
            assert await reconciles_after(status=progress | {"phase": "Failed"}, spec={}) == 1

    asyncio.run(scenario())


def test_kopf_is_started_again_and_the_lease_is_kept(cluster):
    async def scenario():
        async with cluster() as server:
            server.put(RECIPES, recipe("gone"))
            async with replica() as manager:
                await until(lambda: server.watches(RECIPES) and has_status(server, "gone"))
                del server.objects[RECIPES]["gone"]
                server.break_watches(RECIPES, 504)
                await until(lambda: not manager._cache.recipes and server.watches(RECIPES))
                server.put(RECIPES, recipe("after"))
                await until(lambda: has_status(server, "after"))
                assert server.objects["leases"][names.OPERATOR]["spec"]["leaseTransitions"] == 1

    asyncio.run(scenario())


def test_a_deletion_that_kopf_missed_is_found_by_the_next_list(cluster, monkeypatch):
    monkeypatch.setattr(recipe_watch, "RELIST_SECONDS", 0.1)

    async def scenario():
        async with cluster() as server:
            server.put(RECIPES, recipe("gone"))
            async with replica() as manager:
                await until(lambda: has_status(server, "gone"))
                del server.objects[RECIPES]["gone"]
                await until(lambda: not manager._cache.recipes)

    asyncio.run(scenario())


def test_an_expired_page_starts_the_list_again(cluster):
    async def scenario():
        async with cluster() as server:
            expired = [failure(410)]
            server.spoil = lambda request: expired.pop() if expired and "continue" in request.query else None
            for number in range(5):
                server.put("pods", pod(f"n{number}"))
            async with replica() as manager:
                assert (len(busy_nodes(manager)), expired) == (5, [])

    asyncio.run(scenario())


@pytest.mark.parametrize("code", [500, 403])
def test_while_it_cannot_see_the_pods_it_keeps_its_cache_and_its_lease_and_writes_nothing_else(cluster, code):
    async def scenario():
        async with cluster() as server:
            server.put("pods", pod("kept"))
            async with replica() as manager:
                await until(lambda: server.watches("pods") == 3 and server.watches(RECIPES))
                server.spoil = lambda request: failure(code) if request.path.endswith("/pods") else None
                server.break_watches("pods", 500)
                await until(lambda: not server.watches("pods") and not manager._may_write())
                server.put(RECIPES, recipe("new"))
                await until(lambda: manager._cache.recipes)
                server.requests.clear()
                await until(lambda: len(server.times_of("PUT")) >= 3)
                assert all("/leases/" in path for _, method, path in server.requests if method != "GET")
                assert busy_nodes(manager) == {"kept"}
                server.spoil = lambda _request: None
                await until(lambda: has_status(server, "new"))

    asyncio.run(scenario())


def test_an_optional_kind_holds_nothing_up_and_is_found_once_it_is_installed(cluster):
    store, changed = Store(WIDGET, lambda body: body["size"], is_optional=True), []

    def watch_widgets(manager):
        manager._informers._watch(store, changed.append, is_namespaced=True)

    async def scenario():
        async with cluster() as server:
            server.spoil = lambda request: failure(500) if "widgets" in request.path else None
            async with replica(watch=["team"], before_start=watch_widgets):
                assert not store.is_current
                server.spoil = lambda request: failure(404) if "widgets" in request.path else None
                await until(lambda: store.is_current)
                assert not store.is_served
                server.put("widgets", {"metadata": {"name": "a", "namespace": "team"}, "size": 1})
                server.spoil = lambda _request: None
                await until(lambda: store.is_served)
                assert (store.get("team", "a"), list(store), changed) == (1, [1], [("team", "a")])
                server.delete("widgets", "a")
                await until(lambda: not store.in_namespace("team"))
                assert all("/namespaces/team/" in path for *_, path in server.requests if "widgets" in path)

    asyncio.run(scenario())
