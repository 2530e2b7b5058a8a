import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubetron.parallelism.pipeline import balanced_stages
from kubetron.planning.plan import make_plan
from tests.support.recipes import recipe_of


@pytest.mark.parametrize(
    ("preset", "published"), [("llama3_8b", 8_030_261_248), ("llama31_405b", 405_853_388_800)]
)
def test_the_parameter_count_is_the_published_one(preset, published):
    assert make_plan(recipe_of({"preset": preset})).parameters == published


def test_the_405b_plan_counts_the_embedding_and_the_loss_as_layers():
    plan = make_plan(recipe_of({"preset": "llama31_405b"}))
    assert (plan.layout, plan.data_parallel, plan.microbatches) == ("tp8 pp8 vp2 cp4 dp2", 2, 256)
    assert plan.pipeline_layout == "Et*7|(t*8|)*14t*7L"
    assert [stage.layers for stage in plan.stages] == [[7, 8], *[[8, 8]] * 6, [8, 7]]


@given(st.integers(1, 16), st.integers(1, 8), st.integers(0, 200))
def test_the_automatic_split_is_balanced_by_stage_and_by_rank(ranks, chunks, extra):
    parts = "E" + "t" * max(1, ranks * chunks - 2 + extra) + "L"
    stages = balanced_stages(parts, ranks, chunks)
    assert ("".join(stages), len(stages)) == (parts, ranks * chunks)
    for loads in (list(map(len, stages)), [len("".join(stages[rank::ranks])) for rank in range(ranks)]):
        assert 0 < max(loads) <= min(loads) + 1
