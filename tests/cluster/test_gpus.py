"""The clouds' labels, DRA, ComputeDomains and ProvisioningRequests, on the real API server and scheduler.

No add-on's controller runs. A test writes what it would, as a step of its own.
"""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from kubetron.objects.provisioning import CLASS_ANNOTATION, CONSUME_ANNOTATION
from kubetron.planning.gpu_labels import GKE_LABEL, INSTANCE_LABEL
from kubetron.recipe.merge import merge
from tests.support import api
from tests.support.cluster import kubectl, pod_index
from tests.support.devices import DRIVER, device_class, gpu, resource_slice
from tests.support.hollow_nodes import hollow_node
from tests.support.markers import adds_nodes, exclusive
from tests.support.racks import bound_nodes, hollow_cluster, wait_for_nodes, whole_nodes
from tests.support.waiting import wait_for

pytestmark = adds_nodes
GPU = "nvidia.com/gpu"
CHANNEL_DRIVER = "compute-domain.nvidia.com"
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def on_gpus(nodes, device, **sections):
    return merge(whole_nodes(nodes, resources={"device": device}), sections)


def says(run, words, reason=None):
    def look():
        found = {each["type"]: each for each in run.status.get("conditions", [])}.get("Scheduled", {})
        return words in found.get("message", "") and reason in (None, found["reason"])

    run.wait(look)


@contextmanager
def applied(*bodies):
    listed = {"apiVersion": "v1", "kind": "List", "items": bodies}
    kubectl("apply", "-f", "-", stdin=listed)
    try:
        yield
    finally:
        kubectl("delete", "--ignore-not-found", "-f", "-", stdin=listed)


def lose_node(run, index):
    kubectl("cordon", bound_nodes(run)[index])
    (lost,) = (pod for pod in run.pods if pod_index(pod) == index)
    run.namespace.kubectl("delete", "pod", lost["metadata"]["name"], "--wait=false")


def claim_of(class_name, **options):
    return {"devices": {"requests": [{"name": "one", "exactly": {"deviceClassName": class_name, **options}}]}}


@pytest.mark.parametrize("placer", ["kubetron", "scheduler"])
def test_a_named_model_takes_no_other_gpu_of_any_cloud(namespace, placer):
    labels = {
        "a1": {GKE_LABEL: "nvidia-l4"},
        "a2": {INSTANCE_LABEL: "g6.48xlarge"},
        "b1": {GKE_LABEL: "nvidia-h100-80gb"},
        "b2": {INSTANCE_LABEL: "p5.48xlarge"},
    }
    with hollow_cluster(namespace, [hollow_node(*each) for each in labels.items()]):
        spec = on_gpus(2, "H100", scheduling={"placer": placer})
        assert sorted(wait_for_nodes(namespace.submit(spec), 2)) == ["b1", "b2"]
        says(namespace.submit(spec, "second"), "affinity")


def test_gpus_in_resource_slices_are_placed_on_and_allocated(namespace):
    nodes = [hollow_node(name) for name in ("a", "b", "c", "d")]
    for node in nodes:
        del node["status"]["allocatable"][GPU]
    l4 = [gpu(f"gpu-{number}", "NVIDIA L4") for number in range(8)]
    slices = [resource_slice("a", l4), *map(resource_slice, "bcd")]
    with hollow_cluster(namespace, nodes), applied(device_class(), *slices):
        if "extendedResourceName" not in api.get("deviceclasses", DRIVER)["spec"]:
            pytest.skip("the cluster lacks the feature gate DRAExtendedResource")
        metadata = {"name": "other", "namespace": namespace.name}
        namespace.apply(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceClaim",
                "metadata": metadata,
                "spec": claim_of(DRIVER),
            }
        )
        pod = {
            "containers": [{"name": "other", "image": "none", "securityContext": RESTRICTED}],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": "other"}],
            "nodeSelector": {"kubernetes.io/hostname": "b"},
            "tolerations": [{"operator": "Exists"}],
        }
        namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
        wait_for(lambda: namespace.get("pods", "other")["spec"].get("nodeName"))

        api.patch("deviceclasses", DRIVER, {"spec": {"extendedResourceName": None}})
        run = namespace.submit(on_gpus(2, "H100"))
        says(run, f"in no DeviceClass with extendedResourceName {GPU}", "CannotFit")
        api.patch("deviceclasses", DRIVER, {"spec": {"extendedResourceName": GPU}})
        assert sorted(wait_for_nodes(run, 2)) == ["c", "d"]
        allocations = [claim["status"]["allocation"] for claim in namespace.list("resourceclaims")]
        assert sorted(len(each["devices"]["results"]) for each in allocations) == [1, 8, 8]

        second = namespace.submit(on_gpus(1, "H100"), "second")
        says(second, "needs 1 node", "WaitingForNodes")
        namespace.kubectl("delete", "pod", "other")
        assert wait_for_nodes(second, 1) == ["b"]


def test_a_run_that_lands_on_gb200_has_a_compute_domain_while_it_has_pods(namespace, upstream_crds):
    nodes = [hollow_node(name, {GKE_LABEL: "nvidia-gb200"}, {GPU: "4"}) for name in "ab"]
    channels = [
        merge(resource_slice(name, [{"name": "channel-0"}]), {"spec": {"driver": CHANNEL_DRIVER}})
        for name in "ab"
    ]
    channel_class = device_class("channel", f"device.driver == '{CHANNEL_DRIVER}'", None)
    spec = on_gpus(2, "gpu", resources={"devicesPerNode": 4})
    with hollow_cluster(namespace, nodes), applied(channel_class, *channels):
        if not api.exists("computedomains"):
            bare = namespace.submit(spec, "bare")
            wait_for_nodes(bare, 2)
            assert "without an IMEX channel" in str(bare.status)
            namespace.kubectl("delete", "ktr", "bare")
        upstream_crds("computedomain")
        run = namespace.submit(spec)
        (domain,) = run.wait(lambda: namespace.list("computedomains"))
        metadata = domain["spec"]["channel"]["resourceClaimTemplate"]
        template = {
            "kind": "ResourceClaimTemplate",
            "metadata": metadata,
            "spec": {"spec": claim_of("channel")},
        }
        namespace.apply({"apiVersion": "resource.k8s.io/v1", **template})
        assert sorted(wait_for_nodes(run, 2)) == ["a", "b"]
        assert (
            len([claim for claim in namespace.list("resourceclaims") if claim["status"]["allocation"]]) == 2
        )
        assert "IMEX" not in str(run.status)
        run.edit(suspend=True)
        run.wait(lambda: not namespace.list("computedomains"))
        assert run.pods == []


def test_a_run_that_moves_to_gb200_gets_a_new_workload_with_a_channel(namespace, upstream_crds):
    upstream_crds("computedomain")
    with hollow_cluster(
        namespace, [hollow_node(name, {GKE_LABEL: "nvidia-h100-80gb"}) for name in "ab"]
    ) as add:
        run = namespace.submit(on_gpus(2, "gpu"))
        wait_for_nodes(run, 2)
        assert namespace.list("computedomains") == []
        for name in "cd":
            add(hollow_node(name, {GKE_LABEL: "nvidia-gb200"}))
        lose_node(run, 1)
        run.wait(lambda: sum("resourceClaims" in pod["spec"] for pod in run.pods) == 2)
        assert len(namespace.list("computedomains")) == 1


def the_request(run, other_than=None):
    def look():
        found = run.namespace.list("provisioningrequests", labels=f"kubetron.dev/recipe={run.name}")
        return len(found) == 1 and found[0]["metadata"]["name"] != other_than and found[0]

    request = run.wait(look)
    return request["metadata"]["name"], request["spec"]["podSets"][0]["count"]


def answer(namespace, name, kind, seconds_ago=0):
    at = datetime.fromtimestamp(datetime.now(UTC).timestamp() - seconds_ago, UTC).isoformat(
        timespec="seconds"
    )
    condition = {
        "type": kind,
        "status": "True",
        "reason": kind,
        "message": "so it is",
        "lastTransitionTime": at,
    }
    api.patch(
        "provisioningrequests", f"{name}/status", {"status": {"conditions": [condition]}}, namespace.name
    )


@exclusive
def test_a_pool_grows_for_a_run_and_for_its_lost_node(namespace, upstream_crds):
    upstream_crds("provisioningrequest")
    with hollow_cluster(namespace, "a1") as add_node:
        wait_for_nodes(namespace.submit(whole_nodes(1), "busy"), 1)
        small = namespace.submit(whole_nodes(1), "small")
        small_request, _ = the_request(small)  # the pool is full, and may grow
        run = namespace.submit(whole_nodes(2))
        failed, count = the_request(run)
        assert count == 2
        answer(namespace, failed, "Failed", seconds_ago=12)
        says(run, "Failed=True (so it is)", "CannotFit")
        name, _ = the_request(run, other_than=failed)
        answer(namespace, name, "Provisioned")
        says(run, "Provisioned=True", "WaitingForNodes")

        add_node(hollow_node("b1"))
        says(small, "added-for-another-run")
        add_node(hollow_node("b2"))
        assert sorted(wait_for_nodes(run, 2)) == ["b1", "b2"]
        for pod in run.pods:
            annotations = pod["metadata"]["annotations"]
            assert annotations[CONSUME_ANNOTATION] == name
            assert annotations[CLASS_ANNOTATION] == "best-effort-atomic-scale-up.autoscaling.x-k8s.io"
        run.wait(lambda: len(namespace.list("provisioningrequests", "podtemplates")) == 2)
        assert the_request(small)[0] == small_request
        small.edit(suspend=True)
        run.wait(lambda: not namespace.list("provisioningrequests", "podtemplates"))

        lose_node(run, 1)
        assert the_request(run)[1] == 1
        add_node(hollow_node("b3"))
        run.wait(lambda: bound_nodes(run).get(1) == "b3")

        namespace.kubectl("create", "quota", "gpus", f"--hard=requests.{GPU}=40")
        namespace.kubectl("wait", "--for=jsonpath={.status.used}", "quota/gpus")
        says(namespace.submit(whole_nodes(9), "huge"), "ResourceQuota gpus", "OverQuota")
        the_request(namespace.submit(whole_nodes(2), "within"))
        says(namespace.submit(whole_nodes(2), "beyond"), "will use up the ResourceQuota")
        assert len(namespace.list("provisioningrequests")) == 1
