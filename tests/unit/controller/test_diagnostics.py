"""How a placer is asked why it keeps a workload suspended."""

import asyncio
from dataclasses import replace

import pytest

from kubetron.controller.observe.diagnostics import gather_diagnostics
from kubetron.manifests.placers.registry import PLACERS
from tests.unit.controller.runs import Run

NO_QUOTA = {"type": "QuotaReserved", "status": "False", "message": "insufficient quota"}


class KueueApi:
    def __init__(self, api_version):
        self.api_version = api_version

    async def serves(self, kind):
        return kind.api_version == self.api_version

    async def list(self, kind, namespace, **selectors):
        assert (kind.api_version, kind.name, namespace) == (self.api_version, "Workload", "team")
        assert selectors == {"labelSelector": "kueue.x-k8s.io/job-uid=w"}
        yield {
            "metadata": {"creationTimestamp": ""},
            "spec": {"queueName": "team"},
            "status": {"conditions": [NO_QUOTA]},
        }


def message_of(placer, api_version):
    run = Run(placer=placer)
    suspended = replace(run.workload, is_suspended=True)
    diagnostics = asyncio.run(
        gather_diagnostics(KueueApi(api_version), None, run.launch, PLACERS[placer], suspended, [])
    )
    return run.see(workload=suspended, pods=(), diagnostics=diagnostics).status.message


@pytest.mark.parametrize("version", ["v1beta1", "v1beta2"])
def test_kueues_reason_is_read_at_whichever_version_is_served(version):
    assert message_of("kueue", f"kueue.x-k8s.io/{version}") == "Kueue: insufficient quota"


def test_a_cluster_without_kueue_says_so():
    assert message_of("kueue", None).startswith("Kueue is not installed")


@pytest.mark.parametrize("placer", ["kubetron", "scheduler"])
def test_under_a_placer_that_suspends_nothing_something_else_is_blamed(placer):
    assert message_of(placer, "kueue.x-k8s.io/v1beta2").startswith("something else has suspended")
