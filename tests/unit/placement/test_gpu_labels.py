"""Each cloud's labels: what the affinity lets in, what the queue takes, and what is planned for."""

import json

import pytest

from kubetron.manifests.render import pod_spec
from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.demand import Demand
from kubetron.placement.node_filter import NodeFilter
from kubetron.placement.solver import place
from kubetron.planning.gpu_labels import (
    ALIASES,
    AWS_LABELS,
    AZURE_LABEL,
    GKE_LABEL,
    INSTANCE_LABEL,
    PRODUCT_LABEL,
    product_terms,
)
from kubetron.planning.hardware import GPUS, MODELS, largest_gpu, likeliest_gpu, mib_of
from tests.support.placement import node_body
from tests.support.recipes import launch_of, problems_of, recipe_of, tiny

LLAMA = {"preset": "llama3_8b"}
KARPENTER, EKS_AUTO = AWS_LABELS
# An L4 or a T4, an A100, and an H100.
CLOUDS = [
    (GKE_LABEL, "nvidia-l4", "nvidia-tesla-a100", "nvidia-h100-80gb"),
    (KARPENTER, "l4", "a100", "h100"),
    (EKS_AUTO, "l4", "a100", "h100"),
    (AZURE_LABEL, "T4", "A100", "H100"),
    (INSTANCE_LABEL, "g6.48xlarge", "p4d.24xlarge", "p5.48xlarge"),
    (INSTANCE_LABEL, "Standard_NC64as_T4_v3", "Standard_ND96asr_v4", "Standard_ND96isr_H100_v5"),
]


def demand_for(device, nodes=2):
    resources = {"nodes": nodes, "devicesPerNode": 8, "device": device}
    launch = launch_of(tiny(resources=resources, training={"globalBatchSize": 64 * nodes}))
    return Demand.of(launch.recipe, pod_spec(launch), [])


def is_let_in(model, labels):
    required = {"nodeSelectorTerms": product_terms(GPUS[model].products)}
    pod = {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}
    return NodeFilter(pod).why_not(Node("n", labels)) is None


@pytest.mark.parametrize(("key", "small", "older", "wanted"), CLOUDS)
def test_a_run_gets_its_model_and_never_two(key, small, older, wanted):
    values = {"a1": small, "a2": older, "b1": wanted, "b2": wanted}
    cluster = Cluster([Node.of(node_body(name, {key: value})) for name, value in values.items()], {})
    for device in ("H100", "gpu"):
        assert place(demand_for(device), cluster).nodes == ["b1", "b2"]
        assert "needs 3 nodes" in place(demand_for(device, 3), cluster).message
    assert place(demand_for("A100", 1), cluster).nodes == ["a2"]


def test_the_affinity_of_each_model_lets_in_its_own_aliases_and_no_others():
    for product, aliases in ALIASES.items():
        for labels in ({key: value} for key, values in aliases.items() for value in values):
            assert [model for model in GPUS if is_let_in(model, labels)] == list(
                filter(None, [MODELS.get(product)])
            )
            assert mib_of(labels) == mib_of({PRODUCT_LABEL: product}) > 0


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({}, True),
        ({INSTANCE_LABEL: "k3s"}, True),
        ({INSTANCE_LABEL: "g9.48xlarge"}, False),
        ({GKE_LABEL: "nvidia-rtx-pro-6000"}, False),
        ({INSTANCE_LABEL: "unheard-of", PRODUCT_LABEL: "NVIDIA-H100-PCIe"}, True),
        ({INSTANCE_LABEL: "p5.48xlarge", PRODUCT_LABEL: "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"}, False),
    ],
)
def test_only_a_node_that_says_nothing_is_taken_on_trust(labels, expected):
    assert is_let_in("H100", labels) == expected


def test_the_affinity_stays_small():
    assert max(len(json.dumps(product_terms(gpu.products))) for gpu in GPUS.values()) < 2000


def test_a_node_that_feature_discovery_has_yet_to_label_is_of_the_same_kind():
    fresh = {INSTANCE_LABEL: "p5.48xlarge", KARPENTER: "h100"}
    assert Node("a", fresh).gpu_kind == Node("b", fresh | {PRODUCT_LABEL: GPUS["H100"].products[0]}).gpu_kind


def test_the_plan_and_the_memory_check_read_a_clouds_labels():
    recipe = recipe_of(LLAMA)
    assert likeliest_gpu(recipe, [{GKE_LABEL: "nvidia-b200"}, {INSTANCE_LABEL: "e2-small"}]).model == "B200"
    assert largest_gpu(recipe, [{INSTANCE_LABEL: "p4d.24xlarge", KARPENTER: "a100"}]).bytes == 40 * 2**30
    (problem,) = problems_of(LLAMA, node_labels=[{GKE_LABEL: "nvidia-l4"}])
    assert "more than the cluster's GPU's 22.5 GiB" in problem


def test_a_selector_on_a_clouds_label_names_the_gpu():
    spec = LLAMA | {"podTemplate": {"spec": {"nodeSelector": {GKE_LABEL: "nvidia-h200-141gb"}}}}
    assert likeliest_gpu(recipe_of(spec)).model == "H200"
    (problem,) = problems_of(spec | {"resources": {"device": "H100"}})
    assert "no node can match" in problem


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([], None),
        ([{}, {GKE_LABEL: "nvidia-h100-mega-80gb"}], None),
        ([{}], "may get any GPU that has no label"),
        ([{GKE_LABEL: "nvidia-l4"}], "waits for one that is"),
    ],
)
def test_a_model_that_no_label_names_draws_a_warning(nodes, words):
    warnings = launch_of(LLAMA | {"resources": {"device": "H100"}}, node_labels=nodes).warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])
