from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from kubetron.placement.cluster import Cluster, Node
from kubetron.placement.score import assess
from kubetron.placement.solver import place
from kubetron.recipe.merge import merge
from tests.support.placement import GPU, LEVELS, TOPOLOGY, cluster_of, demand_of, node_body, nodes_of, run_of

FOURS = {"experts": 32, "expert": 32}  # expert groups of four pods


def leaves(spec, cluster, **options):
    """The leaf of each pod, as spine and leaf."""
    nodes = nodes_of(place(demand_of(spec), cluster, **options), cluster)
    return [node.labels["net/spine"] + node.labels["net/leaf"] for node in nodes]


def holding(cluster, names):
    return Cluster(cluster.nodes, {name: {GPU: 8000} for name in names})


@pytest.mark.parametrize("spines", [[[7, 5], [6, 4]], [[3, 9, 3], [3, 3, 11]], [[4], [4], [4, 4, 3]]])
def test_groups_stay_whole_in_uneven_leaves(spines):
    found = leaves(run_of(16, pipeline=4, **FOURS), cluster_of(spines))
    assert [len(set(found[first : first + 4])) for first in range(0, 16, 4)] == [1] * 4


def test_a_run_goes_ahead_with_few_splits_when_not_all_groups_fit():
    found = leaves(run_of(16, pipeline=4, **FOURS), cluster_of([[7, 5, 4, 3]]))
    shapes = [sorted(Counter(found[first : first + 4]).values()) for first in range(0, 16, 4)]
    assert sorted(shapes) == [[1, 3], [4], [4], [4]]


@pytest.mark.parametrize(("batch", "together"), [(64, [0, 1, 2, 3]), (65536, [0, 4, 8, 12])])
def test_the_batch_decides_between_whole_rings_and_whole_pipelines(batch, together):
    spec = merge(run_of(16, tensor=8, pipeline=4), {"training": {"globalBatchSize": batch}})
    found = leaves(spec, cluster_of([[4], [4], [4], [4]]))
    assert [pod for pod in range(16) if found[pod] == found[0]] == together


@pytest.mark.parametrize(
    ("pods", "expected"), [(1, {"s1l1"}), (4, {"s0l1"}), (5, {"s1l0"}), (6, {"s0l0"}), (12, {"s0l0", "s0l1"})]
)
def test_large_free_domains_are_left_whole(pods, expected):
    assert set(leaves(run_of(pods), cluster_of([[8, 4], [5, 2], [11, 11]]))) == expected


def test_the_order_of_the_nodes_changes_nothing():
    cluster, spec = cluster_of([[5, 3, 6], [7, 2, 3]], busy=5), run_of(16, pipeline=2, **FOURS)
    shuffled = replace(cluster, nodes=Random(0).sample(cluster.nodes, len(cluster.nodes)))
    assert place(demand_of(spec), cluster) == place(demand_of(spec), shuffled)


def test_without_a_topology_pods_take_nodes_in_the_order_of_their_names():
    placement = place(demand_of(run_of(12), topology=[]), cluster_of([[7, 7]]))
    assert placement.nodes == [f"n{number}" for number in range(12)]


def test_unlabeled_nodes_are_used_but_never_taken_to_be_near():
    cluster = Cluster([*cluster_of([[2]]).nodes, *(Node.of(node_body(f"bare{at}")) for at in range(2))], {})
    assert place(demand_of(run_of(2)), cluster).nodes == ["n0", "n1"]
    assert len(set(place(demand_of(run_of(4)), cluster).nodes)) == 4
    assert place(demand_of(run_of(4, keep_within={"all": "leaf"})), cluster).message == (
        "keepWithin cannot be met: {all: leaf} needs room for 4 pods in one leaf, and the most that one"
        " has is 2; 2 of the free nodes lack the label net/leaf"
    )


def test_a_leaf_counts_even_where_its_spine_has_no_label():
    cluster = Cluster(
        [Node.of(node_body(f"n{at}", {"net/leaf": leaf})) for at, leaf in enumerate("abcb")], {}
    )
    assert place(demand_of(run_of(2)), cluster).nodes == ["n1", "n3"]


def test_leaves_of_one_name_under_two_spines_are_two():
    demand = demand_of(run_of(8, keep_within={"expert": "leaf"}, **FOURS))
    assert place(demand, cluster_of([[2, 4], [2, 3]])).message == (
        "keepWithin cannot be met: {expert: leaf} needs room for 2 groups of 4 pods, each in one leaf,"
        " and there is room for 1"
    )


def test_keep_within_outranks_the_heaviest_traffic():
    found = leaves(run_of(8, pipeline=2, keep_within={"pipeline": "leaf"}, **FOURS), cluster_of([[4, 4]]))
    assert found[:4] == found[4:]


def test_a_wide_tensor_group_stays_on_nvlink():
    topology = [*TOPOLOGY, {"name": "nvlink", "nodeLabel": "clique", "nvlink": True}]
    labels = [{"net/spine": "s", "net/leaf": "l", "clique": clique} for clique in "abcabcab"]
    cluster = Cluster([Node.of(node_body(f"n{at}", found, gpus=4)) for at, found in enumerate(labels)], {})
    demand = demand_of(run_of(6, devices=4, tensor=8), topology)
    score = assess(demand.recipe, demand.levels, nodes_of(place(demand, cluster), cluster))
    assert (score.dimensions["tensor"].widest, score.warnings) == ("nvlink", [])


@pytest.mark.parametrize(("spines", "is_same_leaf"), [([[5, 5, 1], [3]], True), ([[4, 4, 1], [3]], False)])
def test_a_replaced_pod_gets_the_nearest_node_and_the_others_stay(spines, is_same_leaf):
    cluster, demand = cluster_of(spines), demand_of(run_of(8, pipeline=2, **FOURS))
    before = place(demand, cluster).nodes
    fixed = {pod: name for pod, name in enumerate(before) if pod != 5}
    after = nodes_of(place(demand, holding(cluster, fixed.values()), fixed=fixed, avoid=[before[5]]), cluster)
    assert [pod for pod in range(8) if after[pod].name != before[pod]] == [5]
    assert after[5].labels["net/spine"] == after[4].labels["net/spine"]
    assert (after[5].labels["net/leaf"] == after[4].labels["net/leaf"]) == is_same_leaf


def test_a_replaced_pod_waits_sooner_than_leave_its_limit():
    cluster, demand = cluster_of([[4, 3]]), demand_of(run_of(4, keep_within={"expert": "leaf"}, **FOURS))
    *others, lost = place(demand, cluster).nodes
    assert place(demand, holding(cluster, others), fixed=dict(enumerate(others)), avoid=[lost]).message == (
        "keepWithin cannot be met: {expert: leaf} leaves no room for 1 pod beside the others"
    )


def test_a_pod_stays_on_a_node_that_has_left_the_cluster():
    assert place(demand_of(run_of(2)), cluster_of([[1]]), fixed={0: "gone"}).nodes == ["gone", "n0"]


@pytest.mark.parametrize(("preset", "axis"), [("deepseek_v3", "expert"), ("llama31_405b", "context")])
def test_the_largest_presets_stay_whole_in_a_busy_cluster(preset, axis):
    cluster, demand = cluster_of([[20] * 10] * 5, busy=600), demand_of({"preset": preset})
    placement = place(demand, cluster)
    assert len(set(placement.nodes) - set(cluster.used)) == demand.pods
    score = assess(demand.recipe, LEVELS, nodes_of(placement, cluster))
    assert (score.dimensions[axis].split_groups, score.is_rank_order_lost) == (0, False)
