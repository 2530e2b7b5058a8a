from random import Random

from kubetron.placement.score import assess, crossing_bytes
from tests.support.placement import LEVELS, cluster_of, demand_of, run_of
from tests.support.recipes import recipe_of

TWO_GROUPS = run_of(8, pipeline=2, experts=32, expert=32)
IN_ORDER = cluster_of([[4, 4]]).nodes
SCRAMBLED = IN_ORDER[::2] + IN_ORDER[1::2]


def spreads(score):
    return {axis: (spread.widest, spread.split_groups) for axis, spread in score.dimensions.items()}


def test_each_dimension_has_its_widest_level_and_its_split_groups():
    score = assess(recipe_of(TWO_GROUPS), LEVELS, IN_ORDER)
    assert spreads(score) == {
        "tensor": ("node", 0),
        "context": ("node", 0),
        "expert": ("leaf", 0),
        "data": ("leaf", 0),
        "pipeline": ("spine", 32),
    }
    assert score.dimensions["tensor"].to_json() == {"widest": "node", "splitGroups": 0}
    assert (score.warnings, score.is_rank_order_lost) == ([], False)


def test_a_scrambled_placement_shows():
    score = assess(recipe_of(TWO_GROUPS), LEVELS, SCRAMBLED)
    assert (spreads(score)["expert"], score.is_rank_order_lost) == (("spine", 2), True)


def test_a_scrambled_ring_shows_although_it_is_split_in_any_order():
    nodes, recipe = cluster_of([[4, 4], [4, 4]]).nodes, recipe_of(run_of(16))
    assert assess(recipe, LEVELS, Random(0).sample(nodes, 16)).is_rank_order_lost
    assert not assess(recipe, LEVELS, nodes[2:] + nodes[:2]).is_rank_order_lost


def test_no_order_is_lost_where_all_are_alike():
    score = assess(recipe_of(TWO_GROUPS), [], SCRAMBLED)
    assert (spreads(score)["expert"], score.is_rank_order_lost) == (("cluster", 2), False)


def test_a_tensor_group_on_the_network_draws_a_warning():
    (warning,) = assess(recipe_of(run_of(4, tensor=16)), LEVELS, IN_ORDER[:4]).warnings
    assert warning.startswith("tensor parallelism crosses the network in 2 groups")


def test_a_tensor_group_of_two_pods_on_one_node_draws_none():
    assert assess(recipe_of(run_of(2, devices=4, tensor=8)), LEVELS, IN_ORDER[:1] * 2).warnings == []


def test_a_broken_limit_draws_a_warning():
    recipe = demand_of(TWO_GROUPS | {"scheduling": {"keepWithin": {"expert": "leaf", "all": "spine"}}}).recipe
    assert assess(recipe, LEVELS, SCRAMBLED).warnings == ["keepWithin {expert: leaf} is broken by 2 groups"]


def test_traffic_is_counted_at_every_level_that_it_crosses():
    graph = demand_of(TWO_GROUPS).graph
    crossing = crossing_bytes(graph, LEVELS, IN_ORDER)
    assert {level: {axis for axis, sent in found.items() if sent} for level, found in crossing.items()} == {
        "spine": set(),
        "leaf": {"pipeline"},
        "node": {"expert", "data", "pipeline"},
    }
    assert crossing["leaf"]["pipeline"] == graph.totals["pipeline"]
