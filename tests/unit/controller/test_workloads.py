import asyncio
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import Api
from kubetron.controller.kube.workloads import WorkloadClient
from kubetron.manifests import kinds, names
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource, Workload
from tests.unit.controller.api_server import api_server

POD = Pod("pod", "pod", "uid-run", "hash", 0, datetime(2026, 1, 1, tzinfo=UTC))


class Run:
    """A recipe whose Job the test makes on the server, and lets the cache hear of when it chooses."""

    def __init__(self, server, api):
        self.server, self.cache = server, Cache()
        self.client, self.store = WorkloadClient(api, self.cache), self.cache.workloads["Job"]
        self.store.is_served = self.store.is_current = True
        status = {"workload": {"kind": "Job", "name": "run"}}
        recipe = kinds.RECIPE.new({"name": "run", "namespace": "team"}, status=status)
        self.resource = RecipeResource.of(server.put(kinds.RECIPE.plural, recipe))

    def make_job(self, owner="uid-run"):
        metadata = {"name": "run", "namespace": "team", "labels": {names.UID_LABEL: owner}}
        return Workload.of(self.server.put("jobs", kinds.JOB.new(metadata, spec={})))

    def hear(self, workload):
        self.store.set("team", "run", workload)

    async def read(self):
        """The workload, and how many calls that took."""
        self.server.requests.clear()
        return await self.client.get(self.resource), len(self.server.requests)


@pytest.fixture
def with_run(monkeypatch, tmp_path):
    async def main(scenario):
        async with api_server(monkeypatch, tmp_path) as server, Api(1) as api:
            await scenario(Run(server, api))

    return lambda scenario: asyncio.run(main(scenario))


def test_it_asks_the_server_only_until_the_cache_has_heard_of_its_own_write(with_run):
    async def scenario(run):
        assert await run.read() == (None, 0)
        run.client.expect_change("uid-run")
        job = run.make_job()
        assert [await run.read(), await run.read()] == [(job, 1), (job, 1)]
        run.hear(job)
        assert [await run.read(), await run.read()] == [(job, 1), (job, 0)]
        await run.client.delete(run.resource, job)
        assert await run.read() == (None, 1)

    with_run(scenario)


def test_it_asks_when_the_pods_or_the_watch_say_that_the_cache_may_be_behind(with_run):
    async def scenario(run):
        job = run.make_job()
        run.cache.put_pod(POD)
        assert await run.read() == (job, 1)
        run.hear(job)
        run.server.delete("jobs", "run")
        assert await run.read() == (job, 0)
        run.store.is_current = False
        assert await run.read() == (None, 1)
        run.store.is_current = True
        run.cache.put_pod(replace(POD, is_deleting=True))
        assert await run.read() == (None, 1)

    with_run(scenario)


def test_the_workload_of_an_earlier_recipe_of_that_name_is_not_the_runs(with_run):
    async def scenario(run):
        run.hear(run.make_job(owner="uid-earlier"))
        assert await run.read() == (None, 0)

    with_run(scenario)
