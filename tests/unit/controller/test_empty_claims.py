"""Which claims the operator deletes after their recipe. tests/e2e/test_files.py has the real Job."""

import asyncio
from datetime import timedelta

import pytest

from kubetron.controller.empty_claims import EmptyClaimCollector
from kubetron.controller.kube.cache import Cache
from kubetron.manifests import kinds, names
from kubetron.manifests.claim_pod import FILES_LABEL
from kubetron.manifests.render import new_claim
from kubetron.recipe.merge import merge
from kubetron.report import now
from tests.support.recipes import launch_of, tiny

UNBOUND = merge(new_claim(launch_of(tiny())), {"metadata": {"uid": "c", "resourceVersion": "7"}})
BOUND = merge(UNBOUND, {"spec": {"volumeName": "v"}, "status": {"phase": "Bound"}})
DELETED, KEPT, INSPECTED = ("delete", kinds.PVC, "7"), ("patch", kinds.PVC), ("create", kinds.JOB)
FORGOTTEN = ("delete", kinds.JOB, None)


class Server:
    def __init__(self, objects):
        self.objects, self.writes = objects, []

    async def serves(self, kind):
        return False

    async def get(self, kind, *_):
        return self.objects.get(kind)

    async def list(self, kind, *_, **selectors):
        if kind in self.objects:
            yield self.objects[kind]

    async def create(self, body):
        self.writes.append(("create", kinds.Kind.of(body)))

    async def patch(self, kind, *_):
        self.writes.append(("patch", kind))

    async def delete(self, kind, *_, version=None):
        self.writes.append(("delete", kind, version))


def job(condition, seconds_ago=0):
    time = (now() - timedelta(seconds=seconds_ago)).isoformat()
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
