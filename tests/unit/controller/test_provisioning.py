"""When a run asks the autoscaler for nodes, what it says of that, and who gets the nodes that come."""

import asyncio
import json
from dataclasses import replace
from datetime import timedelta

import pytest

from kubetron.controller.kube.cache import Cache
from kubetron.controller.kube.client import ApiError
from kubetron.controller.policy.observation import LaunchCheck, Observation
from kubetron.controller.policy.provisioning import awaited_nodes
from kubetron.controller.provisioner import Provisioner
from kubetron.controller.queue.new_nodes import keep_new_nodes
from kubetron.controller.queue.scheduling_cycle import ASK_FOR_LESS, BEING_VACATED
from kubetron.controller.queue.types import AwaitedNodes, ScheduleResult
from kubetron.manifests.render import pod_spec
from kubetron.objects.provisioning import ProvisioningRequest
from kubetron.objects.status import Reason, StatusReason
from kubetron.placement.demand import Demand
from kubetron.planning.gpu_labels import INSTANCE_LABEL
from tests.unit.controller.queues import Queue, node, queue_entry
from tests.unit.controller.runs import START, Run

CANNOT_FIT = StatusReason(Reason.CANNOT_FIT, f"too few; {ASK_FOR_LESS}")


class Asking:
    """A run of two pods, its Provisioner, and as much of an API server as that needs."""

    def __init__(self):
        self.run, self.cache, self.objects = Run().training(), Cache(), {}
        self.now, self.refusal, self.is_in_quota, self.nodes = START, None, True, {}
        self.store = self.cache.provisioning_requests
        self.store.is_served = self.store.is_current = True
        self.provisioner = Provisioner(self, self.cache, lambda *_: self.is_in_quota)

    async def create(self, body):
        if self.refusal and body["kind"] == "ProvisioningRequest":
            raise ApiError(403, self.refusal)
        made = body | {"metadata": body["metadata"] | {"uid": "u", "creationTimestamp": self.now.isoformat()}}
        self.objects[body["kind"], body["metadata"]["name"]] = made
        return made

    async def delete(self, kind, _namespace, name, _uid=None):
        del self.objects[kind.name, name]

    def the(self, kind):
        (body,) = (body for (each, _), body in self.objects.items() if each == kind)
        return body

    @property
    def request(self):
        return ProvisioningRequest.of(self.the("ProvisioningRequest"))

    def answer(self, kind, status="True", reason="Because"):
        body = self.the("ProvisioningRequest")
        condition = {
            "type": kind,
            "status": status,
            "reason": reason,
            "lastTransitionTime": self.now.isoformat(),
        }
        body.setdefault("status", {"conditions": []})["conditions"].append(condition)
        self.store.set(body["metadata"]["namespace"], body["metadata"]["name"], self.request)

    def see(self, why=CANNOT_FIT, after=0, pods=(), nodes=(), is_queued=True):
        self.now += timedelta(seconds=after)
        launch = self.run.launch
        entry = replace(queue_entry("run", 2), demand=Demand.of(launch.recipe, pod_spec(launch), []))
        seen = Observation(
            self.run.resource, LaunchCheck(launch, launch), self.now, pods=pods, nodes=self.nodes
        )
        seen = replace(seen, schedule_result=ScheduleResult(entry, nodes, why))
        return asyncio.run(self.provisioner.update(seen, is_queued=is_queued))[0].schedule_result.wait_reason


@pytest.fixture
def asking():
    return Asking()


def test_the_whole_run_is_asked_for_once_with_no_claim_or_variable(asking):
    why = asking.see()
    first = asking.request
    assert (why.reason, first.pods) == (Reason.WAITING_FOR_NODES, 2)
    assert why.message == f"too few; ProvisioningRequest {first.name} asks for room for 2 pods"
    template = json.dumps(asking.the("PodTemplate")["template"])
    assert not any(word in template for word in ('"env"', '"volume', '"schedulingGates"'))
    asking.see(after=5)
    assert asking.request == first


def test_a_request_that_nothing_answers_or_that_is_declined_leaves_the_queues_reason(asking):
    asking.see()
    why = asking.see(after=60)
    assert why.reason == Reason.CANNOT_FIT
    assert "no cluster autoscaler has accepted" in why.message
    asking.answer("Accepted")
    assert asking.see().reason == Reason.WAITING_FOR_NODES
    asking.answer("Provisioned", "False", "CapacityIsNotFound")
    assert asking.see().reason == Reason.CANNOT_FIT
    assert "Provisioned=False (CapacityIsNotFound)" in asking.see().message


def test_each_ending_is_followed_by_another_request_after_a_longer_pause(asking):
    asking.see()
    for ending, pause in [("Failed", 15), ("BookingExpired", 30), ("CapacityRevoked", 60)]:
        asking.answer(ending)
        name = asking.request.name
        assert f"{name} has {ending}=True" in asking.see(after=pause - 1).message
        asking.see(after=1)
        assert asking.the("PodTemplate")["metadata"]["name"] == asking.request.name != name


def test_a_replacement_asks_for_one_node_like_the_others(asking):
    survivor = asking.run.pods[0]
    asking.nodes = {survivor.node: node(survivor.node, **{INSTANCE_LABEL: "p5.48xlarge"})}
    asking.see(pods=(survivor,))
    assert asking.request.pods == 1
    assert "p5.48xlarge" in json.dumps(asking.the("PodTemplate")["template"]["spec"]["affinity"])


def test_a_request_stays_until_the_pods_that_consume_it_are_bound(asking):
    asking.see()
    asking.answer("Provisioned")
    asking.see(None, nodes=("a", "b"))
    assert asking.request.name in asking.provisioner.pod_annotations(asking.run.launch.owner).values()
    asking.see(None, nodes=("a", "b"), pods=asking.run.pods)
    assert asking.objects == {}


@pytest.mark.parametrize(
    "change",
    [
        {"is_queued": False},
        {"why": BEING_VACATED},
        {"why": None, "nodes": ("a", "b")},
        {"why": StatusReason(Reason.OVER_QUOTA, "")},
    ],
)
def test_a_request_goes_once_its_run_has_no_use_for_it(asking, change):
    asking.see()
    asking.see(**change)
    assert asking.objects == {}


def test_nothing_is_asked_beyond_the_quota_or_against_the_profile(asking):
    asking.is_in_quota = False
    assert "ResourceQuota" in asking.see().message
    asking.is_in_quota = True
    asking.cache.profiles.set("", "default", {"provisioning": {"className": "none"}})
    assert (asking.see(), asking.objects) == (CANNOT_FIT, {})
    asking.cache.profiles.set("", "default", {"provisioning": {"className": "own", "parameters": {"a": "1"}}})
    asking.see()
    assert (asking.request.class_name, asking.the("ProvisioningRequest")["spec"]["parameters"]) == (
        "own",
        {"a": "1"},
    )


def test_a_refusal_is_told_leaves_nothing_and_is_not_repeated_at_once(asking):
    asking.refusal = "not here"
    assert "cannot create a ProvisioningRequest: not here" in asking.see().message
    asking.refusal = None
    asking.see(after=29)
    assert asking.objects == {}
    asking.see(after=1)
    assert asking.request.pods == 2


def test_only_a_request_that_brings_nodes_keeps_any(asking):
    asking.see()
    assert awaited_nodes(asking.request, START)
    assert not awaited_nodes(asking.request, START + timedelta(minutes=2))
    asking.answer("Provisioned", reason="CapacityIsFound")
    assert not awaited_nodes(asking.request, START)


def test_new_nodes_wait_for_the_run_that_asked_and_old_ones_do_not():
    queue = Queue("a1")
    asker = queue_entry("asker", 2, awaited=AwaitedNodes(False, START, 2))
    entries = {
        each.owner.uid: each for each in (asker, queue_entry("x", 1, age=9), queue_entry("y", 1, age=8))
    }
    real = list(queue.nodes.values())
    for name in ("b1", "b2"):
        real.append(replace(node(name), created=START))
        nodes, seen = keep_new_nodes(real, entries, queue.reservations)
        queue.nodes = {each.name: each for each in nodes}
        results = queue.run_cycle(*seen.values())
        assert (results["x"].nodes, results["y"].nodes) == (("a1",), ())
    assert results["asker"].nodes == ("b1", "b2")
