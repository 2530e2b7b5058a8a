"""Which nodes count, and what a waiting run says."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.slots import eligible, find_free_slots
from kubetron.placement.solver import find_shortage, place
from kubetron.planning.gpu_labels import PRODUCT_LABEL
from kubetron.planning.hardware import MEMORY_LABEL
from kubetron.recipe.pod_template import REQUIRED
from tests.support.placement import GPU, cluster_of, demand_of, node_body, run_of
from tests.support.recipes import tiny

TAINT = {"key": "team", "value": "a", "effect": "NoSchedule"}


def node(name="n", labels=None, **spec):
    return Node.of(node_body(name, labels, **spec))


def affinity(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def term(operator, *values, key="size", kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("pod_spec", "is_allowed"),
    [
        ({"nodeSelector": {"size": "8"}}, True),
        ({"nodeSelector": {"size": "8", "zone": "a"}}, False),
        (affinity(term("In", "4", "8")), True),
        (affinity(term("NotIn", "8")), False),
        (affinity(term("NotIn", "a", key="zone")), True),
        (affinity(term("Exists", key="zone")), False),
        (affinity(term("DoesNotExist"), term("Gt", "7")), True),
        (affinity(term("Lt", "8")), False),
        (affinity(term("Gt", "1", key="zone")), False),
        (affinity(term("Exists") | term("NotIn", "n", key="metadata.name", kind="matchFields")), False),
        (affinity({}), False),
    ],
)
def test_selectors_and_required_affinity_count(pod_spec, is_allowed):
    assert bool(eligible(demand_of(run_of(1), **pod_spec), [node(labels={"size": "8"})])) == is_allowed


@pytest.mark.parametrize(
    ("taint", "toleration", "is_allowed"),
    [
        (TAINT, TAINT, True),
        (TAINT, {"operator": "Exists"}, True),
        (TAINT, {"key": "team", "operator": "Exists"}, True),
        (TAINT, {"key": "other", "operator": "Exists"}, False),
        (TAINT, TAINT | {"value": "b"}, False),
        (TAINT | {"effect": "NoExecute"}, TAINT, False),
        (TAINT | {"effect": "PreferNoSchedule"}, {"key": "other"}, True),
    ],
)
def test_taints_count_unless_tolerated(taint, toleration, is_allowed):
    assert (
        bool(eligible(demand_of(run_of(1), tolerations=[toleration]), [node(taints=[taint])])) == is_allowed
    )


def test_enough_gpus_in_all_do_not_admit_a_run_that_needs_whole_nodes():
    cluster = Cluster([node(name) for name in "abc"], {"a": {GPU: 1000}, "b": {GPU: 1000}})
    assert place(demand_of(run_of(2)), cluster).message == (
        "needs 2 nodes with 8 free GPUs, 1 has them; ruled out: 2 nodes with too little free nvidia.com/gpu"
    )


def test_a_shortage_counts_each_reason():
    containers = [{"resources": {"limits": {GPU: 8, "cpu": 90, "rdma/ib": 1}}}]
    wired = [
        replace(found := node(name), allocatable={**found.allocatable, "rdma/ib": 1000}) for name in "abcdef"
    ]
    wired[:2] = replace(wired[0], is_ready=False), replace(wired[1], is_cordoned=True)
    cluster = Cluster([*wired, node("plain")], {"c": {"cpu": 7000}})
    assert find_shortage(demand_of(run_of(4), containers=containers), cluster, avoid=["d"]).message == (
        "needs 4 nodes with 8 free GPUs, 2 have them; ruled out: 1 node avoided by this run, 1 node cordoned,"
        " 1 node not ready, 1 node with too little free cpu, 1 node without enough rdma/ib"
    )


def test_a_run_takes_one_kind_of_gpu():
    nodes = [
        node(f"{kind}{at}", {PRODUCT_LABEL: kind})
        for kind, count in [("a", 2), ("h", 3)]
        for at in range(count)
    ]
    cluster = Cluster(nodes, {})
    assert place(demand_of(run_of(3)), cluster).nodes == ["h0", "h1", "h2"]
    assert place(demand_of(run_of(2)), cluster).nodes == ["a0", "a1"]
    assert "2 nodes with another kind of GPU than h" in place(demand_of(run_of(4)), cluster).message
    replacing = Cluster(nodes, {"h2": {GPU: 8000}})
    assert place(demand_of(run_of(2)), replacing, fixed={0: "h2"}).nodes == ["h2", "h0"]


def test_a_run_keeps_off_gpus_that_its_model_would_overflow():
    nodes = [
        node(name, {PRODUCT_LABEL: name, MEMORY_LABEL: mib}) for name, mib in [("a", "16384"), ("h", "81559")]
    ]
    demand = demand_of({"preset": "llama3_8b"})
    assert eligible(demand, nodes) == nodes[1:]
    assert "1 node with too little GPU memory" in place(demand, Cluster(nodes, {"h": {GPU: 8000}})).message


def test_small_pods_share_a_node_unless_they_must_not():
    cluster, spec = cluster_of([[4]]), run_of(4, devices=2)
    apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "kubernetes.io/hostname"}]}}
    listening = [{"ports": [{"containerPort": 1}], "resources": {"limits": {GPU: 2}}}]
    assert len(set(place(demand_of(spec), cluster).nodes)) == 1
    assert len(set(place(demand_of(spec, affinity=apart), cluster).nodes)) == 4
    assert len(set(place(demand_of(spec, hostNetwork=True, containers=listening), cluster).nodes)) == 4
    assert place(demand_of(spec, affinity=apart), cluster, fixed={0: "n0", 1: "n1", 2: "n2"}).nodes[3] == "n3"


def test_a_small_pod_fills_a_node_that_is_partly_used():
    cluster = Cluster(cluster_of([[2], [4]]).nodes, {"n3": {GPU: 5000}})
    assert place(demand_of(run_of(1, devices=2)), cluster).nodes == ["n3"]


@pytest.mark.parametrize(("pods", "shares"), [(2, [1, 1]), (4, [1, 1, 2]), (8, [2, 3, 3])])
def test_pods_without_devices_spread_while_nodes_last(pods, shares):
    placement = place(demand_of(tiny(resources={"nodes": pods})), cluster_of([[1, 2]]))
    assert sorted(Counter(placement.nodes).values()) == shares


def test_pods_that_take_their_gpus_from_a_claim_go_one_to_a_node():
    trainer = {"resources": {"limits": {GPU: 0}, "claims": [{"name": "gpus"}]}}
    demand = demand_of({"preset": "llama3_8b", "resources": {"nodes": 4}}, containers=[trainer])
    assert len(set(place(demand, cluster_of([[5]])).nodes)) == 4


def test_a_replaced_pod_without_devices_takes_an_empty_node():
    placement = place(demand_of(tiny(resources={"nodes": 2})), cluster_of([[1, 1]]), fixed={1: "n0"})
    assert placement.nodes == ["n1", "n0"]


def test_a_cluster_that_has_changed_is_surveyed_as_a_new_one_would_be():
    random, cluster = Random(0), cluster_of([[4, 4], [4]])
    nodes, demands = cluster.nodes, [demand_of(run_of(5)), demand_of(run_of(3, devices=2))]
    for _ in range(100):
        used = {each.name: {GPU: random.randint(0, 8) * 1000} for each in random.sample(nodes, 2)}
        left = [replace(each, is_cordoned=random.random() < 0.1) for each in nodes if random.random() < 0.9]
        cluster, demand = cluster.changed(used, random.choice([None, left])), random.choice(demands)
        anew = Cluster(cluster.nodes, cluster.used)
        assert find_free_slots(demand, cluster, [], ()) == find_free_slots(demand, anew, [], ())
        assert find_shortage(demand, cluster) == find_shortage(demand, anew)
