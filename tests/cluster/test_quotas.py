"""ResourceQuotas in the queue, and Kubetron's arithmetic against the API server's own."""

import pytest

from kubetron.objects.quota import Quota, QuotaCharge
from tests.support import api
from tests.support.cluster import Namespace
from tests.support.markers import adds_nodes
from tests.support.quota_pods import LIMIT_RANGE, PODS, QUOTAS
from tests.support.racks import hollow_cluster, wait_for_nodes, whole_nodes
from tests.support.waiting import wait_for

GPUS = "requests.nvidia.com/gpu"


def set_quota(namespace, name="gpus", **spec):
    body = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": spec}
    api.apply("resourcequotas", body, namespace.name)
    wait_for(lambda: namespace.get("resourcequotas", name).get("status", {}).get("used"))


def over_quota(run):
    """The message, of a run that holds nothing."""
    message = run.wait_for_condition("Scheduled", "False", "OverQuota")["message"]
    assert (run.status["phase"], run.pods) == ("Queued", [])
    return message


@adds_nodes
def test_runs_over_their_quota_hold_nothing_back_and_start_when_it_allows(namespace):
    set_quota(namespace, hard={GPUS: "8"})
    with hollow_cluster(namespace, "a1 a2"), Namespace.fresh() as other_team:
        huge = namespace.submit(whole_nodes(2), "huge")
        assert f"needs 16 of {GPUS}, and ResourceQuota gpus allows 8 in all" in over_quota(huge)
        unqueued = namespace.submit(whole_nodes(2, scheduling={"placer": "scheduler"}), "unqueued")
        assert "allows 8 in all" in over_quota(unqueued)
        namespace.kubectl("delete", "ktr", "unqueued")
        first, second, third = (namespace.submit(whole_nodes(1), f"sweep-{n}") for n in range(3))
        wait_for_nodes(first, 1)
        assert "allows 8, with 8 in use" in over_quota(second)
        wait_for_nodes(other_team.submit(whole_nodes(1)), 1, seconds=30)
        other_team.kubectl("delete", "ktr", "first")

        before = first.pods[0]["metadata"]["uid"]
        first.edit(training={"steps": 77})
        first.wait(lambda: any(pod["metadata"]["uid"] != before for pod in first.live_pods))
        assert ("Warning", "OverQuota") not in first.events
        over_quota(second)

        set_quota(namespace, hard={GPUS: "16"})
        wait_for_nodes(second, 1)
        over_quota(third)
        assert not any(reason == "CreateFailed" for run in (huge, second, third) for _, reason in run.events)


@adds_nodes
def test_a_small_run_borrows_the_quota_that_a_large_one_waits_for_and_kubectl_shows_why(namespace):
    set_quota(namespace, hard={GPUS: "16"})
    with hollow_cluster(namespace, "a1 a2 a3"):
        wait_for_nodes(namespace.submit(whole_nodes(1), "first"), 1)
        large = namespace.submit(whole_nodes(2), "large")
        over_quota(large)
        small = namespace.submit(whole_nodes(1), "small")
        wait_for_nodes(small, 1)
        assert small.status["queue"] == {"borrowing": True}
        header, _, row, _ = namespace.kubectl("get", "ktr").stdout.splitlines()
        assert (header.split()[-2:], row.split()[-2:]) == (["GPUS", "REASON"], ["16", "OverQuota"])

        namespace.kubectl("delete", "ktr", "first")
        wait_for_nodes(large, 2)
        over_quota(small)


def test_a_pod_is_charged_what_kubernetes_charges(namespace):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    for name in QUOTAS.keys() - {"all"}:
        set_quota(namespace, name, **QUOTAS[name])

    def used():
        return {quota.name: quota for quota in map(Quota.of, namespace.list("resourcequotas"))}

    def check(name, spec, ranges):
        before = used()
        parked = spec | {"schedulingGates": [{"name": "test.kubetron.dev/never"}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": parked}
        api.apply("pods", pod, namespace.name)
        charge = QuotaCharge.of(spec, 1, ranges)
        expected = {
            key: {item: amount + quota.cost(charge, 1)[item] for item, amount in quota.used.items()}
            for key, quota in before.items()
        }
        wait_for(lambda: {key: quota.used for key, quota in used().items()} == expected, 20)

    check("best-effort", PODS["plain"], [])
    set_quota(namespace, "all", **QUOTAS["all"])  # which would have refused that one
    namespace.apply(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "l"}, "spec": LIMIT_RANGE}
    )
    for name, spec in PODS.items():
        check(name, spec, [namespace.get("limitranges", "l")["spec"]])


@pytest.mark.parametrize("name", ["plain", "pod-level"])
def test_a_quota_on_limits_refuses_the_pods_that_kubernetes_refuses(namespace, name):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    set_quota(namespace, hard={"limits.memory": "1Ti"})
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": PODS[name]}
    answer = namespace.kubectl("create", "--dry-run=server", "-f", "-", stdin=pod, check=False).stderr
    is_refused = "limits.memory" in QuotaCharge.of(PODS[name], 1).unstated
    assert ("must specify limits.memory" in answer) == is_refused == (name == "plain")
