import json
from itertools import pairwise
from random import Random

import pytest

from kubetron.manifests.placers.kueue import PREFIX, topology_annotations
from kubetron.parallelism.groups import AXES
from kubetron.placement.cluster import Node
from kubetron.recipe.schema.runtime import level_names
from tests.support.placement import (
    LEVELS,
    TOPOLOGY,
    cluster_of,
    demand_of,
    node_body,
    random_demand,
    random_spines,
    run_of,
)

LABELS = ["", "net/spine", "net/leaf", "kubernetes.io/hostname"]
FOURS = {"pipeline": 2, "experts": 32, "expert": 32}


def asked(demand, spines=()):
    found = topology_annotations(demand.recipe, demand.levels, cluster_of(spines).nodes)
    return {key.removeprefix(PREFIX): value for key, value in found.items()}


def sliced(label, size):
    return {"preferred-topology": label, "slice-required-topology": label, "slice-size": str(size)}


@pytest.mark.parametrize(
    ("spines", "expected"),
    [
        ([[8, 7], [5]], sliced("net/leaf", 4)),
        ([[7, 7], [3, 3, 3]], sliced("net/spine", 4)),
        ([[7], [7], [7]], {"preferred-topology": "net/leaf"}),
        ([], {"preferred-topology": "net/leaf"}),
    ],
)
def test_groups_become_slices_of_the_narrowest_level_that_they_all_fit(spines, expected):
    assert asked(demand_of(run_of(16, **FOURS)), spines) == expected


def test_nothing_is_asked_of_levels_that_the_cluster_lacks():
    demand = demand_of(run_of(8, **FOURS))
    assert (
        topology_annotations(demand.recipe, LEVELS, [Node.of(node_body(f"n{at}")) for at in range(8)]) == {}
    )
    assert topology_annotations(demand.recipe, [], cluster_of([[8]]).nodes) == {}
    with_nvlink = demand_of(
        run_of(8, **FOURS), [*TOPOLOGY, {"name": "nvl", "nodeLabel": "nvl", "nvlink": True}]
    )
    assert asked(with_nvlink, [[8]]) == sliced("net/leaf", 4)


def test_a_limit_is_asked_for_even_where_it_does_not_fit():
    assert asked(demand_of(run_of(16, keep_within={"expert": "leaf"}, **FOURS)), [[3]]) == sliced(
        "net/leaf", 4
    )


def test_a_limit_on_the_whole_run_is_required():
    demand = demand_of(run_of(16, keep_within={"all": "spine"}, **FOURS))
    expected = {"required-topology": "net/spine", "slice-required-topology": "net/leaf", "slice-size": "4"}
    assert asked(demand, [[8, 8]]) == expected


def test_two_limits_become_layers():
    found = asked(demand_of(run_of(16, keep_within={"expert": "leaf", "data": "spine"}, **FOURS)))
    assert found.keys() == {"preferred-topology", "slice-required-topology-constraints"}
    assert json.loads(found["slice-required-topology-constraints"]) == [
        {"topology": "net/spine", "size": 8},
        {"topology": "net/leaf", "size": 4},
    ]


@pytest.mark.parametrize("seed", range(60))
def test_slices_divide_the_pods_nest_and_keep_every_limit(seed):
    random = Random(seed)
    limits = {
        axis: random.choice(["spine", "leaf", "node"]) for axis in random.sample(AXES, random.randrange(4))
    }
    demand = random_demand(random, random.choice([6, 12, 16, 18, 24]), random.choice([2, 3, 8]), limits)
    found = asked(demand, random_spines(random, 30, 9))
    layers = json.loads(found.get("slice-required-topology-constraints", "[]"))
    slices = [(LABELS.index(layer["topology"]), layer["size"]) for layer in layers]
    if "slice-size" in found:
        slices.append((LABELS.index(found["slice-required-topology"]), int(found["slice-size"])))
    whole = LABELS.index(found.get("required-topology", ""))
    assert all(depth >= LABELS.index(found.get("preferred-topology", "")) for depth, _ in slices)
    for (wide, large), (narrow, small) in pairwise([(whole, demand.pods), *slices]):
        assert (wide < narrow, large % small) == (True, 0)
    for axis, level in limits.items():
        depth = level_names(LEVELS).index(level)
        size = max((size for at, size in [(whole, demand.pods), *slices] if at >= depth), default=1)
        assert all(len({pod // size for pod in group}) == 1 for group in demand.groups(axis))
