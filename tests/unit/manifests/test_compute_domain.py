"""The ComputeDomain of a run on GB200 or GB300."""

import pytest

from kubetron.manifests.compute_domain import channel_warnings
from kubetron.manifests.placers.base import PlacerContext
from kubetron.manifests.render import pod_spec, render
from kubetron.placement.cluster import IMEX_CHANNEL, Cluster, Node, pod_requests
from kubetron.placement.demand import Demand
from kubetron.placement.solver import place
from kubetron.planning.gpu_labels import GKE_LABEL
from kubetron.recipe.merge import merge
from tests.support.placement import node_body
from tests.support.recipes import launch_of, tiny

RACK = [Node.of(node_body(name, {GKE_LABEL: "nvidia-gb200"}, gpus=4)) for name in "ab"]
HOPPER = Node.of(node_body("h", {GKE_LABEL: "nvidia-h100-80gb"}))
ANY_GPU = {"resources": {"device": "gpu"}}


def launch_for(changes=None):
    spec = tiny(
        resources={"nodes": 2, "devicesPerNode": 4, "device": "GB200"},
        training={"globalBatchSize": 64},
        scheduling={"backend": "job"},
    )
    return launch_of(merge(spec, changes or {}))


def in_pod(**spec):
    return {"podTemplate": {"spec": spec}}


def domains_and_pod(launch, **context):
    objects = render(launch, PlacerContext(**context))
    return [body for body in objects if body["kind"] == "ComputeDomain"], objects[-1]["spec"]["template"][
        "spec"
    ]


@pytest.mark.parametrize("placer", ["kubetron", "scheduler", "kueue", "volcano", "kai"])
def test_the_trainer_claims_the_channel_of_a_domain_that_waits_for_no_node(placer):
    (domain,), pod = domains_and_pod(launch_for({"scheduling": {"placer": placer}}))
    (claim,) = pod["resourceClaims"]
    template = {"name": claim["resourceClaimTemplateName"]}
    assert domain["spec"] == {"numNodes": 0, "channel": {"resourceClaimTemplate": template}}
    assert pod["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "4"}


@pytest.mark.parametrize(
    ("changes", "context", "count"),
    [
        ({"resources": {"device": "GB300"}}, {}, 1),
        ({"resources": {"device": "B200"}}, {"nodes": RACK}, 0),
        ({"resources": {"nodes": 1}}, {}, 0),
        ({}, {"serves_compute_domains": False}, 0),
        ({"env": [{"name": "NCCL_MNNVL_ENABLE", "value": "0"}]}, {}, 0),
        ({"env": [{"name": "NVIDIA_IMEX_CHANNELS", "value": "0"}]}, {}, 0),
        (ANY_GPU, {}, 0),
        (ANY_GPU, {"nodes": [HOPPER, *RACK]}, 1),
        (ANY_GPU, {"nodes": [HOPPER, *RACK], "reserved_nodes": [HOPPER]}, 0),
        (ANY_GPU | in_pod(nodeSelector={"kubernetes.io/hostname": "h"}), {"nodes": [HOPPER, *RACK]}, 0),
        (ANY_GPU | in_pod(nodeSelector={GKE_LABEL: "nvidia-gb300"}), {}, 1),
    ],
)
def test_only_a_run_that_needs_one_gets_a_domain(changes, context, count):
    domains, pod = domains_and_pod(launch_for(changes), **context)
    assert len(domains) == len(pod.get("resourceClaims", [])) == count


def test_a_channel_that_the_user_claims_draws_no_warning_and_no_second_one():
    own = [{"name": "imex", "resourceClaimTemplateName": "mine"}]
    launch = launch_for(in_pod(resourceClaims=own))
    domains, pod = domains_and_pod(launch)
    assert (domains, pod["resourceClaims"], launch.warnings) == ([], own, [])


def test_another_claim_stays_beside_the_channel():
    trainer = {"name": "trainer", "resources": {"claims": [{"name": "rdma"}]}}
    own = in_pod(resourceClaims=[{"name": "rdma", "resourceClaimTemplateName": "nics"}], containers=[trainer])
    _, pod = domains_and_pod(launch_for(own))
    assert [claim["name"] for claim in pod["containers"][0]["resources"]["claims"]] == [
        "rdma",
        "imex-channel",
    ]


@pytest.mark.parametrize("device", ["GB200", "gpu"])
def test_no_two_pods_with_a_channel_share_a_node(device):
    launch = launch_for({"resources": {"devicesPerNode": 2, "device": device}})
    demand = Demand.of(launch.recipe, pod_spec(launch, RACK), [])
    assert place(demand, Cluster(RACK, {})).nodes == ["a", "b"]
    assert IMEX_CHANNEL in place(demand, Cluster(RACK, {"a": pod_requests(pod_spec(launch, RACK))})).message
    assert "a node of its own" in channel_warnings(launch.recipe, is_served=True)[0]
