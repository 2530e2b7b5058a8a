"""Which runs the hook lets train on. tests/e2e has the uninstall itself."""

import asyncio

import pytest

from kubetron.controller.uninstall import detach_runs
from kubetron.manifests import kinds, names
from kubetron.manifests.backends import job
from kubetron.manifests.render import render
from tests.support.recipes import launch_of, tiny

CREATED = {"creationTimestamp": "2026-01-01T00:00:00Z"}


class Cluster:
    def __init__(self, backend, pods):
        self.workload = render(launch_of(tiny(resources={"nodes": 2}, scheduling={"backend": backend})))[-1]
        self.workload["metadata"] |= CREATED | {"uid": "w"}
        self.pods, self.spared, self.deleted = pods, [], []

    async def serves(self, kind):
        return kind == kinds.Kind.of(self.workload)

    async def list(self, kind, *_, **__):
        for body in self.pods if kind == kinds.POD else [self.workload]:
            yield body

    async def patch(self, _kind, _namespace, name, _patch):
        self.spared.append(name)

    async def delete(self, _kind, _namespace, _name, uid):
        self.deleted.append(uid)


def pod(index, node="a", exit_code=None, **metadata):
    metadata |= CREATED | {"name": f"p{index}", "uid": f"u{index}", "labels": {job.INDEX_LABEL: str(index)}}
    status = {}
    if exit_code is not None:
        container = {"name": "trainer", "state": {"terminated": {"exitCode": exit_code}}}
        status = {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [container]}
    return {"metadata": metadata, "spec": {"nodeName": node}, "status": status}


@pytest.mark.parametrize("backend", ["job", "jobset", "trainjob"])
@pytest.mark.parametrize(
    ("others", "trains_on"),
    [
        ([pod(1)], True),
        ([pod(1, exit_code=0)], True),
        ([pod(1, exit_code=143), pod(1)], True),
        ([], False),
        ([pod(1, node=None)], False),
        ([pod(1, exit_code=143)], False),
        ([pod(1, deletionTimestamp="2026-01-01T00:01:00Z")], False),
    ],
    ids=["whole", "finishing", "replaced", "missing", "waiting", "failed", "leaving"],
)
def test_only_a_whole_gang_outlives_its_workload(backend, others, trains_on):
    cluster = Cluster(backend, [pod(0), *others])
    asyncio.run(detach_runs(cluster))
    assert (set(cluster.spared), cluster.deleted) == ({"p0", "p1"} if trains_on else set(), ["w"])


def test_a_stages_job_is_left_to_end():
    cluster = Cluster("job", [pod(0), pod(1)])
    cluster.workload["metadata"]["labels"][names.STAGE_LABEL] = "prepare"
    asyncio.run(detach_runs(cluster))
    assert (cluster.spared, cluster.deleted) == ([], [])
