"""Seeded layouts on seeded small clusters, against an exact solver."""

from collections import Counter
from random import Random

import pytest

from kubetron.parallelism.groups import AXES
from kubetron.placement.cluster import Cluster
from kubetron.placement.score import assess
from kubetron.placement.solver import Shortage, find_shortage, place
from tests.support.optimum import cost, keeps, optimum, small_case
from tests.support.placement import GPU, LEVELS, nodes_of


def check(demand, cluster, slots, fixed=None):
    names = {pod: node.name for pod, node in (fixed or {}).items()}
    placement, best = place(demand, cluster, fixed=names), optimum(demand, slots, fixed)
    assert find_shortage(demand, cluster, fixed=names) == (None if best else placement)
    if best is None:
        assert isinstance(placement, Shortage)
        return None
    nodes, (limits, least) = nodes_of(placement, cluster), best
    assert names.items() <= dict(enumerate(placement.nodes)).items()
    assert Counter(placement.nodes) <= Counter(node.name for node in slots) + Counter(names.values())
    assert keeps(demand, nodes, limits)
    assert least <= cost(demand, nodes) <= 1.02 * least
    return nodes


@pytest.mark.parametrize("seed", range(50))
def test_the_cost_is_near_the_least_and_the_heaviest_groups_are_whole_if_they_can_be(seed):
    demand, cluster, slots = small_case(Random(seed), most_pods=9)
    assert not assess(demand.recipe, LEVELS, check(demand, cluster, slots)).is_rank_order_lost


@pytest.mark.parametrize("seed", range(100, 150))
def test_keep_within_is_met_exactly_when_it_can_be_also_by_replaced_pods(seed):
    random = Random(seed)
    limits = {axis: random.choice(["spine", "leaf", "leaf"]) for axis in random.sample([*AXES, "all"], 2)}
    demand, cluster, slots = small_case(random, most_pods=8, keep_within=limits)
    if nodes := check(demand, cluster, slots):
        fixed = dict(random.sample(list(enumerate(nodes)), random.randrange(1, demand.pods)))
        for node in fixed.values():
            slots.remove(node)
        slots.remove(random.choice(slots))
        free, size = Counter(node.name for node in slots), demand.requests[GPU]
        used = {node.name: {GPU: 8000 - size * free[node.name]} for node in cluster.nodes}
        check(demand, Cluster(cluster.nodes, used), slots, fixed)
