"""Which claims the operator deletes after their recipe. tests/e2e/test_files.py has the real Job."""

import asyncio
from datetime import timedelta

import pytest

from kubetron.controller import empty_claims
from kubetron.controller.empty_claims import EmptyClaimCollector
from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import ApiError
from kubetron.manifests import kinds, names
from kubetron.manifests.claim_pod import FILES_LABEL
from kubetron.manifests.render import new_claim
from kubetron.recipe.merge import merge
from kubetron.report import now
from tests.support.recipes import launch_of, tiny
from tests.unit.controller.recipes import Operator

UNBOUND = merge(new_claim(launch_of(tiny())), {"metadata": {"uid": "c", "resourceVersion": "7"}})
BOUND = merge(UNBOUND, {"spec": {"volumeName": "v"}, "status": {"phase": "Bound"}})
DELETED, KEPT, INSPECTED = ("delete", kinds.PVC, "7"), ("patch", kinds.PVC), ("create", kinds.JOB)
FORGOTTEN = ("delete", kinds.JOB, None)
NOW = now()


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    """The cases' Jobs are made when the tests are collected, which is long before they run."""
    monkeypatch.setattr(empty_claims, "now", lambda: NOW)


class Server:
    def __init__(self, objects):
        self.objects, self.writes, self.listed = objects, [], []

    async def serves(self, kind):
        return False

    async def get(self, kind, *_):
        return self.objects.get(kind)

    async def list(self, kind, *_, **selectors):
        self.listed.append(kind)
        if kind in self.objects:
            yield self.objects[kind]

    async def create(self, body):
        self.writes.append(("create", kinds.Kind.of(body)))

    async def patch(self, kind, *_):
        self.writes.append(("patch", kind))

    async def delete(self, kind, *_, version=None):
        self.writes.append(("delete", kind, version))


def job(condition, seconds_ago=0):
    time = (NOW - timedelta(seconds=seconds_ago)).isoformat()
    metadata = {"name": "j", "namespace": "team", "uid": "j", "creationTimestamp": time}
    status = {"conditions": [{"type": condition, "status": "True"}], "completionTime": time}
    return {kinds.JOB: {"metadata": metadata, "spec": {}, "status": status}}


def pod(labels):
    volumes = [{"persistentVolumeClaim": {"claimName": "first-checkpoints"}}]
    return {kinds.POD: {"metadata": {"labels": labels}, "spec": {"volumes": volumes}}}


def recipe(name, **spec):
    return {kinds.RECIPE: {"metadata": {"name": name}, "spec": spec}}


CASES = {
    "never bound": (UNBOUND, {}, [DELETED]),
    "being restored": (merge(UNBOUND, {"spec": {"dataSource": {"name": "snapshot"}}}), {}, []),
    "bound": (BOUND, {}, [INSPECTED]),
    "seen empty": (BOUND, job("Complete"), [FORGOTTEN, DELETED]),
    "seen empty before the operator was away": (BOUND, job("Complete", 20), [FORGOTTEN]),
    "not seen empty": (BOUND, job("Failed"), [FORGOTTEN, KEPT]),
    "never let in by Kueue": (BOUND, job("Suspended", 1801), [FORGOTTEN, KEPT]),
    "the run's pod is still there": (BOUND, pod(names.MANAGED_BY), []),
    "a copy has begun": (BOUND, job("Complete") | pod({FILES_LABEL: "cp"}), [FORGOTTEN]),
    "a user's pod has it": (UNBOUND, pod({}), [KEPT]),
    "applied again": (BOUND, job("Complete") | recipe("first"), [FORGOTTEN]),
    "named by another": (UNBOUND, recipe("second", volumes=[{"claimName": "first-checkpoints"}]), []),
}


@pytest.mark.parametrize(("claim", "objects", "writes"), CASES.values(), ids=CASES)
def test_a_claim_is_deleted_only_when_it_surely_holds_nothing(claim, objects, writes):
    server, cache = Server(objects | {kinds.PVC: claim}), Cache()
    cache.profiles.set("", "default", {"defaults": {"image": "trainer:1"}})
    asyncio.run(EmptyClaimCollector(server, cache, [None]).collect())
    assert server.writes == writes


def test_a_claim_that_another_run_uses_is_not_polled():
    operator = Operator()
    operator.edit("second")
    user = pod(names.MANAGED_BY | {names.UID_LABEL: operator.recipes["second"].owner.uid})
    collector = EmptyClaimCollector(Server(user | {kinds.PVC: BOUND}), operator.cache, [None])
    assert not asyncio.run(collector.collect())


def test_waiting_for_the_job_lists_no_pods_or_recipes():
    server = Server(job("Suspended") | {kinds.PVC: BOUND})
    assert asyncio.run(EmptyClaimCollector(server, Cache(), [None]).collect())
    assert (server.listed, server.writes) == ([kinds.PVC], [])


def test_a_claim_that_may_not_be_deleted_holds_up_no_other():
    class Refusing(Server):
        async def delete(self, *given, **version):
            await super().delete(*given, **version)
            raise ApiError(403, "a policy forbids it")

    server = Refusing({kinds.PVC: UNBOUND})
    assert not asyncio.run(EmptyClaimCollector(server, Cache(), ["one", "two"]).collect())
    assert server.writes == [DELETED, DELETED]
