from hypothesis import given
from hypothesis import strategies as st

from kubetron.parallelism.grid import Grid
from kubetron.parallelism.pipeline import balanced_stages, stage_load
from kubetron.planning.plan import make_plan
from tests.support.recipes import recipe_of


def test_the_405b_plan_counts_the_embedding_and_the_loss_as_layers():
    plan = make_plan(recipe_of({"preset": "llama31_405b"}))
    assert (plan.layout, plan.data_parallel, plan.microbatches) == ("tp8 pp8 vp2 cp4 dp2", 2, 256)
    assert plan.pipeline_layout == "Et*7|(t*8|)*14t*7L"
    assert [stage.layers for stage in plan.stages] == [[7, 8], *[[8, 8]] * 6, [8, 7]]


def test_deepseek_v3_gets_the_splits_that_nvidia_wrote_by_hand():
    by_hand = {4: "Et*16|(t*16|)*2t*13mL", 8: "Et*8|(t*8|)*6t*5mL", 16: "Et*4|(t*4|)*14tmL"}
    for ranks, chunks in [(4, 1), (8, 1), (4, 2), (16, 1), (8, 2), (4, 4)]:
        spec = {"preset": "deepseek_v3", "parallelism": {"pipeline": ranks, "virtualPipeline": chunks}}
        assert make_plan(recipe_of(spec)).pipeline_layout == by_hand[ranks * chunks]


@given(st.integers(1, 16), st.integers(1, 8), st.integers(0, 200), st.integers(0, 2))
def test_the_automatic_split_is_balanced_by_stage_and_by_rank(ranks, chunks, extra, mtp_layers):
    tail = "m" * mtp_layers + "L"
    parts = "E" + "t" * max(1, ranks * chunks - 2 + extra) + tail
    stages = balanced_stages(parts, ranks, chunks)
    assert ("".join(stages), len(stages)) == (parts, ranks * chunks)
    assert all(stages)
    assert stages[-1].endswith(tail)
    if stage_load(tail) <= stage_load(parts) // len(stages):
        for loads in (
            list(map(stage_load, stages)),
            [stage_load("".join(stages[r::ranks])) for r in range(ranks)],
        ):
            assert max(loads) <= min(loads) + 1


def test_the_expert_grid_covers_the_same_ranks_in_its_own_way():
    grid = Grid(world=16, tensor=2, context=1, pipeline=2, virtual_pipeline=1, expert=4, expert_tensor=1)
    dimensions = ("tensor", "data", "pipeline", "expert", "expert_data")
    assert [list(grid.groups(name)[0]) for name in dimensions] == [
        [0, 1],
        [0, 2, 4, 6],
        [0, 8],
        [0, 1, 2, 3],
        [0, 4],
    ]
