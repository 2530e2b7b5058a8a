"""The expected bytes are worked out from the shapes of Megatron's collectives."""

import pytest

from kubetron.parallelism.groups import blocks, enclosing_span, pod_groups
from kubetron.parallelism.traffic import DeviceParameters, flows
from kubetron.placement.demand import TrafficGraph
from kubetron.recipe.merge import merge
from tests.support.placement import run_of
from tests.support.recipes import recipe_of

LAYERS, HIDDEN, LENGTH = 48, 6144, 6144
SEQUENCE = 2 * HIDDEN * LENGTH  # bytes of one sequence's activations


def sent_by_rank_0(spec, axis):
    recipe = recipe_of(spec)
    found = flows(
        recipe, [DeviceParameters(1000, 100 if recipe.model.moe.experts else 0)] * recipe.parallelism.pipeline
    )
    return [flow.bytes_each for flow in found if flow.axis == axis and 0 in flow.ranks]


@pytest.mark.parametrize(
    ("spec", "axis", "expected"),
    [
        (run_of(1, tensor=8, sequence=False), "tensor", [8 * 7 / 8 * SEQUENCE * LAYERS * 64]),
        (run_of(1, tensor=8), "tensor", [10 * 7 / 8 * SEQUENCE * LAYERS * 64]),
        (run_of(1, context=4), "context", [3 * 3 * (2 * SEQUENCE / 4) * LAYERS * 32]),
        (run_of(1, experts=8, expert=8), "expert", [4 * 7 / 8 * 4 * SEQUENCE * LAYERS * 8]),
        (run_of(1, tensor=2, pipeline=2), "pipeline", [SEQUENCE / 2 * 32]),
        (run_of(1, pipeline=4, virtualPipeline=3), "pipeline", [3 * SEQUENCE * 32, 2 * SEQUENCE * 32]),
        (run_of(1, context=2), "data", [7 / 8 * 6 * 1000]),
        (run_of(1, experts=8, expert=4), "data", [7 / 8 * 6 * 1000, 1 / 2 * 6 * 100]),
        (merge(run_of(1), {"optimizer": {"distributed": False}}), "data", [7 / 8 * 8 * 1000]),
        (run_of(1, fsdp=True), "data", [7 / 8 * 8 * 1000 * 8]),
    ],
)
def test_a_rank_sends_what_its_collectives_move(spec, axis, expected):
    assert sent_by_rank_0(spec, axis) == pytest.approx(expected)


def test_full_recomputation_repeats_the_forward_traffic():
    spec = run_of(1, experts=8, expert=8)
    (once,) = sent_by_rank_0(spec, "expert")
    (again,) = sent_by_rank_0(merge(spec, {"training": {"recompute": {"granularity": "full"}}}), "expert")
    assert again == 1.5 * once


@pytest.mark.parametrize(
    ("preset", "axes"),
    [("deepseek_v3", ["expert", "pipeline", "data"]), ("llama31_405b", ["context", "data", "pipeline"])],
)
def test_only_what_leaves_a_pod_has_weight(preset, axes):
    assert TrafficGraph.of(recipe_of({"preset": preset})).axes == axes


def test_a_ring_joins_neighbors_and_an_all_to_all_joins_everyone():
    graph = TrafficGraph.of(recipe_of(run_of(4, experts=32, expert=32)))
    assert sorted(link[:2] for link in graph.by_axis["data"]) == [(0, 1), (0, 3), (1, 2), (2, 3)]
    assert len(graph.by_axis["expert"]) == 6


def test_groups_that_straddle_pods_tie_them_together():
    groups = pod_groups(recipe_of(run_of(6, experts=48, expert=12)), "expert")
    assert blocks(6, groups) == [[0, 1, 2], [3, 4, 5]]


def test_pipelines_lie_a_stage_apart():
    groups = pod_groups(recipe_of(run_of(4, pipeline=2)), "pipeline")
    assert (blocks(4, groups), enclosing_span(4, groups)) == ([[0, 2], [1, 3]], 4)
