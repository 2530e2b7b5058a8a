"""ResourceQuotas in the queue. tests/cluster compares the arithmetic with the API server's."""

import asyncio
from dataclasses import replace

import pytest

from kubetron.controller.kube.cache import Cache
from kubetron.controller.observe.quotas import DEFAULT_CLASS_ANNOTATION, charge_of
from kubetron.controller.queue.quotas import ChargedRun, QuotaLedger, quota_refusal
from kubetron.manifests import kinds
from kubetron.objects.quota import Quota, QuotaCharge
from kubetron.recipe.quantities import quantity_text, thousandths
from tests.support.quota_pods import LIMIT_RANGE, PODS, QUOTAS, container
from tests.support.recipes import OWNER, launch_of, tiny
from tests.unit.controller.queues import Queue, queue_entry

GPUS = "requests.nvidia.com/gpu"


def quota(hard, used=None, name="q", **spec):
    return Quota.of({"metadata": {"name": name}, "spec": spec, "status": {"hard": hard, "used": used}})


def run(gpus=8, pods=1, namespace="team", **fields):
    charge = QuotaCharge.of({"containers": [container("a", limits={"nvidia.com/gpu": gpus})]}, pods)
    return ChargedRun(namespace, charge, **fields)


def refusal(runs, used, hard=16, reserved=(), leaving=()):
    why = QuotaLedger({"team": [quota({GPUS: hard}, {GPUS: used})]}, runs).refusal("new", reserved, leaving)
    return why and why.message


def test_the_message_has_the_quota_and_the_amounts():
    assert refusal({"new": run(pods=3)}, used=2) == (
        f"needs 24 of {GPUS}, and ResourceQuota q allows 16 in all; ask for less, or have the quota raised"
    )
    assert "allows 16, with 2 in use; it starts when" in refusal({"new": run(pods=2)}, used=2)
    assert refusal({"new": run(pods=2)}, used=0) is None
    assert refusal({"new": run(pods=3, namespace="free")}, used=0) is None


@pytest.mark.parametrize(("made", "used"), [(0, 0), (1, 4), (2, 8), (2, 0)])
def test_a_reserved_run_counts_once_however_many_of_its_pods_exist(made, used):
    others = {"reserved": run(4, 2, pods_made=made), "waiting": run(), "far": run(namespace="other")}
    assert refusal(others | {"new": run(8)}, used, reserved={"reserved", "far"}) is None
    assert "with 8 in use" in refusal(others | {"new": run(9)}, used, reserved={"reserved", "far"})


def test_a_runs_own_pods_do_not_count_against_it():
    assert refusal({"new": run(pods=2, pods_made=1)}, used=8, reserved={"new"}) is None
    assert "with 4 in use" in refusal({"new": run(pods=2, pods_made=1)}, used=12, reserved={"new"})
    assert refusal({"new": run(pods=2, is_relaunching=True)}, used=16) is None


def test_a_run_that_is_to_leave_frees_its_share():
    runs = {"new": run(pods=2), "small": run(pods_made=1)}
    assert refusal(runs, used=8, reserved={"small"})
    assert refusal(runs, used=8, reserved={"small"}, leaving={"small"}) is None


def test_a_quota_that_is_overdrawn_in_something_else_forbids_nothing():
    assert (
        quota_refusal(
            [quota({"requests.amd.com/gpu": 1}, {"requests.amd.com/gpu": 5})], run().charge, counts_use=True
        )
        is None
    )


@pytest.mark.parametrize(
    ("pod", "scopes"),
    [
        ("plain", "notterminating besteffort not-in does-not-exist"),
        ("deadline", "terminating besteffort not-in does-not-exist"),
        ("sidecars", "notterminating notbesteffort not-in does-not-exist"),
        ("cross-namespace", "notterminating besteffort crossnamespacepodaffinity not-in does-not-exist"),
        ("with-class", "notterminating besteffort in exists"),
    ],
)
def test_only_the_quotas_of_its_scopes_cover_a_pod(pod, scopes):
    charge = QuotaCharge.of(PODS[pod], 1)
    covering = [name for name, spec in QUOTAS.items() if quota(name=name, **spec).covers(charge)]
    assert covering == ["all", *scopes.split()]


def test_a_pod_counts_for_the_most_that_its_containers_have_at_once_and_its_overhead():
    each = QuotaCharge.of(PODS["sidecars"] | {"overhead": {"cpu": "10m"}}, 1, [LIMIT_RANGE]).each_pod
    names = ("requests.cpu", "limits.cpu", "memory", "limits.memory", "limits.ephemeral-storage")
    assert [quantity_text(each[name]) for name in names] == ["3010m", "3010m", "2112Mi", "3584Mi", "2G"]


def test_a_quota_on_limits_names_the_container_that_has_none_unless_a_limit_range_gives_one():
    def why(*ranges):
        return quota_refusal(
            [quota({"limits.memory": "1Ti"})], QuotaCharge.of(PODS["plain"], 1, ranges), counts_use=True
        )

    assert "container a sets none; give it resources.limits.memory in spec.podTemplate" in why().message
    assert why(LIMIT_RANGE) is None


@pytest.mark.parametrize("text", ["0", "500m", "2048", "12Gi", "1536Mi", "100G"])
def test_an_amount_is_written_as_users_write_it(text):
    assert quantity_text(thousandths(text)) == text


class Classes:
    """A cluster with default classes, a RuntimeClass, and those of a run's objects that `exist`."""

    def __init__(self, *exist):
        self.exist = exist

    async def get(self, kind, namespace, name):
        if kind == kinds.RUNTIME_CLASS:
            return {"overhead": {"podFixed": {"ephemeral-storage": "1Gi"}}}
        return {} if kind in self.exist else None

    async def list(self, kind):
        marks = {"annotations": {DEFAULT_CLASS_ANNOTATION: "true"}, "creationTimestamp": ""}
        yield {"metadata": {"name": "usual", **marks}, "globalDefault": True}


def test_the_charge_has_the_clusters_defaults_and_the_objects_that_are_still_to_be_made():
    storage = "usual.storageclass.storage.k8s.io/requests.storage"
    spec = tiny(
        storage={"size": "5Gi"},
        scheduling={"backend": "jobset"},
        podTemplate={"spec": {"runtimeClassName": "vm"}},
    )
    cache, limits = Cache(), quota({storage: "4Gi", "count/jobs.batch": 1, "services": 1})
    cache.quotas.set(OWNER.namespace, "q", limits)
    cache.quotas.set(OWNER.namespace, "scoped", quota(**QUOTAS["exists"]))

    def charge(*exist):
        return asyncio.run(charge_of(Classes(*exist), cache, launch_of(spec), with_objects=True))

    assert (charge().priority_class, quantity_text(charge().each_pod["ephemeral-storage"])) == (
        "usual",
        "1Gi",
    )
    assert f"needs 5Gi of {storage}" in quota_refusal([limits], charge(), counts_use=True).message
    assert limits.whole_cost(charge(kinds.PVC, kinds.SERVICE)) == {"count/jobs.batch": 1000}
    assert not replace(limits, scopes=quota(**QUOTAS["exists"]).scopes).whole_cost(charge())


def run_cycle(queue, entries, used=0):
    """Why each run waits, under a quota of 8 GPUs for all but `other`."""
    runs = {each.owner.uid: run(pods=each.demand.pods) for each in entries if each.owner.uid != "other"}
    results = queue.run_cycle(*entries, quotas=QuotaLedger({"team": [quota({GPUS: 8}, {GPUS: used})]}, runs))
    return {uid: result.wait_reason and result.wait_reason.reason for uid, result in results.items()}


def test_runs_over_their_quota_are_promised_no_node_and_hold_none_back():
    queue, sweep = Queue("a1 a2"), [queue_entry(f"sweep-{n}", 1, age=5 - n) for n in range(3)]
    entries = [queue_entry("huge", 2, age=9), *sweep, queue_entry("other", 1)]
    waiting = dict.fromkeys(["huge", "sweep-1", "sweep-2"], "OverQuota")
    for _ in range(2):  # no pod exists yet
        assert run_cycle(queue, entries) == waiting | {"sweep-0": None, "other": None}
    queue.end("sweep-0")
    entries.remove(sweep[0])
    assert run_cycle(queue, entries) == waiting | {"sweep-1": None, "other": None}


def test_a_run_whose_quota_another_pod_took_first_gives_its_nodes_up():
    queue, first, other = Queue("a1"), queue_entry("first", 1, age=5), queue_entry("other", 1)
    assert run_cycle(queue, [first, other]) == {"first": None, "other": "WaitingForNodes"}
    started = replace(first, has_workload=True)
    assert run_cycle(queue, [started, other], used=8)["first"] is None  # its own pod, which is yet to be seen
    refused = replace(started, are_pods_refused=True)
    assert run_cycle(queue, [refused, other], used=1) == {"first": "OverQuota", "other": None}


@pytest.mark.parametrize("selector", [{}, {"rack": "b"}])
def test_smaller_runs_only_borrow_the_quota_that_a_run_ahead_waits_for(selector):
    queue = Queue("a1 a2 b1 b2")
    first = queue.start(queue_entry("first", 1, age=9), "a1")
    large = queue_entry("large", 2, age=5, spec={"podTemplate": {"spec": {"nodeSelector": {"rack": "a"}}}})
    small = queue_entry("small", 1, spec={"podTemplate": {"spec": {"nodeSelector": selector}}})

    def cycle(*entries, lingering=0):
        made = {uid: len(nodes) for uid, nodes in queue.bound_nodes.items()}
        ours = {each.owner.uid: each.demand.pods for each in entries if each.owner.uid != "other"}
        runs = {uid: run(pods=pods, pods_made=made.get(uid, 0)) for uid, pods in ours.items()}
        limit = quota({GPUS: 16}, {GPUS: 8 * sum(made.values()) + lingering})
        return queue.run_cycle(*entries, quotas=QuotaLedger({"team": [limit]}, runs))

    other = queue_entry("other", 1, spec={"podTemplate": {"spec": {"nodeSelector": {"rack": "b"}}}})
    results = cycle(first, large, small, other)
    assert results["large"].wait_reason.reason == "OverQuota"
    assert [(bool(results[uid].nodes), results[uid].is_borrowing) for uid in ("small", "other")] == [
        (True, True),
        (True, False),
    ]
    queue.bind("small")
    small = replace(small, has_workload=True)
    assert cycle(first, large, small)["small"].is_borrowing
    queue.end("first")
    assert cycle(large, small, lingering=8)["small"].is_borrowing  # a deleted run's pod still counts
    cycle(large, small)
    assert queue.preempted == {"small"}
    assert cycle(large, queue.vacate(small))["large"].nodes == ("a1", "a2")


def test_no_quota_is_kept_for_a_run_that_it_could_never_hold():
    queue, entries = Queue("a1 a2"), [queue_entry("huge", 2, age=9), queue_entry("small", 1)]
    assert run_cycle(queue, entries) == {"huge": "OverQuota", "small": None}
    assert not queue.reservations["small"].is_borrowed
