"""`parallelism.auto`."""

import re
from random import Random

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kubetron.cli.runners.folder_record import FolderRecord
from kubetron.controller.policy.launch_check import resolve_launch
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Status
from kubetron.parallelism.grid import Grid
from kubetron.planning.gpu_labels import PRODUCT_LABEL
from kubetron.planning.hardware import MEMORY_LABEL
from kubetron.planning.plan import make_plan
from kubetron.planning.search import choose, evaluate
from kubetron.planning.search.evaluate import LayoutResolver, spec_with
from kubetron.planning.search.layout import Layout
from kubetron.planning.search.space import SearchSpace, split_by_cost
from kubetron.planning.time import estimate_step
from kubetron.recipe import layout_string, yaml_io
from kubetron.recipe.defaults import History
from kubetron.recipe.launch import Launch
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.report import now
from tests.support.layouts import h100, least_seconds, small_case
from tests.support.recipes import OWNER, launch_of, problems_of, recipe_of, tiny

AUTO = {"parallelism": {"auto": True}}
SMALL = {"preset": "llama3_8b", "resources": {"nodes": 1, "device": "H100"}} | AUTO
SMALL |= {"training": {"globalBatchSize": 16}}
H200 = {PRODUCT_LABEL: "NVIDIA-H200", MEMORY_LABEL: "143771"}


def with_experts(preset, nodes, batch):
    """A batch with many divisors has many micro-batches that look fast and do not fit."""
    sizes = {"resources": {"nodes": nodes}, "training": {"globalBatchSize": batch}}
    return merge(SMALL, {"preset": preset} | sizes)


def edited(spec, edit, **options):
    """The layouts before and after, and the warnings."""
    before = recipe_of(spec)
    after = launch_of(merge(spec, edit), history=History(before), **options)
    return Layout.of(before), Layout.of(after.recipe), after.warnings


@pytest.fixture
def fresh_search():
    choose._search.cache_clear()
    yield
    choose._search.cache_clear()


@pytest.mark.parametrize(
    "seed",
    [1, 2, 3, 5, 7, 1016],  # the others have more layouts than a quick test can try
)
def test_it_finds_what_trying_every_layout_finds(seed):
    spec, mib = small_case(Random(seed))
    launch = launch_of(spec | {"checks": {"memory": "warn"}}, node_labels=h100(mib))
    least = least_seconds(spec, mib)
    assert bool(launch.warnings) == (least is None)
    assert least is None or estimate_step(launch.recipe).seconds == pytest.approx(least, rel=0.005)


@pytest.mark.parametrize(
    "spec",
    [
        {"preset": "llama3_70b", "variant": "performance"},
        {"preset": "deepseek_v3"},
        {"preset": "llama3_70b", "task": "finetune"},
        {"preset": "bert_110m"},
        {"preset": "retro"},
    ],
    ids=lambda spec: "-".join(spec.values()),
)
def test_it_is_no_slower_than_the_preset_and_changes_nothing_that_is_trained(spec):
    preset, launch = recipe_of(spec), launch_of(spec | AUTO)
    assert launch.warnings == []
    assert estimate_step(launch.recipe).seconds <= estimate_step(preset).seconds
    restored = Layout.of(preset).laid_over(launch.recipe).to_json()
    assert (
        merge(restored, {"parallelism": {"auto": False}, "communication": preset.communication.to_json()})
        == preset.to_json()
    )


@pytest.mark.parametrize(
    "pins",
    [
        {"parallelism": {"tensor": 4, "sequence": False}},
        {"parallelism": {"pipeline": 4, "virtualPipeline": 3}},
        {"parallelism": {"pipelineLayout": "Et*9|t*9|t*8|t*6L"}},
        {"parallelism": {"context": 2}, "training": {"microBatchSize": 2}},
        {"parallelism": {"fsdp": True}},
        {"training": {"recompute": {"granularity": "full"}}},
        {"communication": {"tensorOverlap": True, "alignParamGather": True}},
    ],
    ids=str,
)
def test_what_the_user_set_is_kept(pins):
    launch = launch_of(merge(SMALL, pins))
    assert launch.warnings == []
    assert all(
        merge(recipe.to_json(), pins) == recipe.to_json() for recipe in [launch.recipe, *launch.runners_up]
    )


def test_the_runners_up_are_slower_in_order_and_each_is_admitted_as_listed():
    launch = launch_of(SMALL)
    plan = make_plan(launch.recipe, runners_up=launch.runners_up)
    times = [plan.step_seconds, *(other.step_seconds for other in plan.runners_up)]
    assert (len(times), times) == (5, sorted(times))
    for other in plan.runners_up:
        taken = launch_of(merge(SMALL, other.spec))
        assert (taken.warnings, make_plan(taken.recipe).step_seconds) == ([], other.step_seconds)
    assert Launch.parse(launch.serialize()).runners_up == []
    assert "runnersUp" not in launch.serialize()


@pytest.mark.usefixtures("fresh_search")
def test_the_choice_is_repeatable_and_the_resolved_recipe_repeats_it():
    launch = launch_of(SMALL)
    choose._search.cache_clear()
    assert launch_of(SMALL).hash == launch.hash
    assert launch_of(launch.as_resource()["spec"], node_labels=[H200]).recipe == launch.recipe


def test_the_resolver_gives_what_resolving_each_layout_would():
    spec = {"preset": "llama31_8b", "variant": "performance", "communication": {"overlapGradReduce": False}}
    basis = find_basis(spec, {})
    space, resolver = (
        SearchSpace(resolve(spec, basis, folder="draft"), frozenset()),
        LayoutResolver(spec, basis),
    )
    layouts = [layout for outline in space.outlines() for layout in space.variants(outline, 0.25)]
    for layout in Random(0).sample(layouts, 40):
        assert (
            resolver.recipe(layout).to_json()
            == resolve(spec_with(spec, layout), basis, folder="draft").to_json()
        )


def test_blocks_cached_for_one_layout_leave_the_time_of_another_as_it_is():
    spec = {"preset": "deepseek_v2_lite", "model": {"mtp": {"layers": 1}}, "training": {"globalBatchSize": 8}}
    basis, work_cache = find_basis(spec, {}), {}
    space, resolver = (
        SearchSpace(resolve(spec, basis, folder="draft"), frozenset()),
        LayoutResolver(spec, basis),
    )
    levels = [*space.recompute_levels[0], 0.25]
    layouts = [
        each for outline in space.outlines() for level in levels for each in space.variants(outline, level)
    ]
    recipes = [
        resolver.recipe(layout) for layout in Random(0).sample(layouts, 120) if resolver.passes(layout)
    ]
    assert len(recipes) > 50
    for recipe in recipes:
        assert estimate_step(recipe, work_cache=work_cache).parts == estimate_step(recipe).parts


def test_the_commonest_gpu_decides_unless_a_node_selector_picks_another():
    spec, nodes = (
        merge(SMALL, {"resources": {"device": "gpu"}}),
        [*h100(40_960) * 3, H200 | {"pool": "large"}],
    )
    assert make_plan(recipe_of(spec, node_labels=nodes)).peak_memory_gib < 40
    spec |= {"podTemplate": {"spec": {"nodeSelector": {"pool": "large"}}}}
    plan = make_plan(recipe_of(spec, node_labels=nodes), nodes)
    assert (plan.gpu.model, plan.peak_memory_gib > 40) == ("H200", True)


def test_no_group_is_wider_than_the_level_that_must_hold_it():
    spec = merge(SMALL, {"resources": {"nodes": 8, "devicesPerNode": 2}, "training": {"globalBatchSize": 1}})
    topology, leaves = (
        {"topology": [{"name": "leaf", "nodeLabel": "leaf"}]},
        [{"leaf": str(n // 2)} for n in range(8)],
    )
    limits = {"scheduling": {"keepWithin": {"tensor": "node", "context": "leaf"}}}
    free, limited = (Grid.of(recipe_of(each, topology, node_labels=leaves)) for each in (spec, spec | limits))
    assert free.tensor * free.context > 4
    assert limited.tensor <= 2
    assert limited.context <= 2 or limited.tensor * limited.context <= 4


def test_when_nothing_fits_the_refusal_names_the_smallest_layout_and_a_fix_that_works():
    spec = merge(SMALL, {"preset": "llama3_70b", "resources": {"nodes": 1}})
    (problem,) = problems_of(spec)
    assert problem.startswith(
        "spec.resources: parallelism.auto found no layout of 8 devices with room to spare"
    )
    assert "recompute: full" in problem
    for path, value in yaml.safe_load(f"{{{re.search('GiB with (.*?);', problem)[1]}}}").items():
        section, field = path.split(".")
        spec = merge(spec, {section: {field: value}})
    assert launch_of(spec).warnings == []


def test_sizes_that_cannot_divide_are_refused_with_what_was_given():
    problems = problems_of(merge(SMALL, {"parallelism": {"tensor": 3}}))
    assert problems[0].startswith(
        "spec.parallelism.auto: no layout shares this model and a batch of 16 over 8 devices with the given"
        " parallelism.tensor; leave more to the search"
    )


def test_a_refusal_blames_no_size_that_the_user_left_open():
    problems = problems_of({"preset": "retro", "resources": {"nodes": 32}} | AUTO)
    assert [each.partition(":")[0] for each in problems] == [
        "spec.parallelism.auto",
        "spec.training.globalBatchSize",
    ]


def test_an_error_that_no_layout_mends_is_reported_alone():
    spec = {"preset": "llama31_405b", "resources": {"nodes": 2048}, "model": {"kvHeads": 24}} | AUTO
    assert [problem.partition(":")[0] for problem in problems_of(spec)] == ["spec.model.kvHeads"]


@pytest.mark.parametrize(
    ("batch", "layout", "size"), [(16, "dp4", 2), (4, "dp4", 1), (2, "tp2 dp2", 1), (3, "tp4 dp1", 1)]
)
def test_on_the_cpu_it_takes_as_many_replicas_as_the_batch_allows(batch, layout, size):
    spec = tiny(resources={"devicesPerNode": 4}, training={"globalBatchSize": batch}, **AUTO)
    recipe = recipe_of(merge(spec, {"preset": "bert_110m"}))  # whose micro-batch is 2
    assert (str(Grid.of(recipe)), recipe.training.micro_batch_size) == (layout, size)


@pytest.mark.usefixtures("fresh_search")
def test_a_search_that_runs_out_of_work_says_so_and_gives_a_fair_layout_that_fits(monkeypatch):
    spec = with_experts("qwen3_235b_a22b", 32, 4096)
    best = estimate_step(recipe_of(spec)).seconds
    choose._search.cache_clear()
    monkeypatch.setattr(evaluate, "MAX_WORK", 1000)
    launch = launch_of(spec)
    assert launch.warnings == [str(choose.CUT_SHORT)]
    assert estimate_step(launch.recipe).seconds < 1.5 * best


@pytest.mark.parametrize(
    ("preset", "nodes", "batch", "pins"),
    [
        ("deepseek_v3", 128, 15_360, {"tensor": 2, "expert": 8}),
        ("qwen3_235b_a22b", 24, 3840, {"tensor": 1, "expert": 8}),
    ],
)
def test_among_thousands_of_outlines_no_narrower_search_finds_a_faster_one(preset, nodes, batch, pins):
    spec = with_experts(preset, nodes, batch)
    launch, narrowed = launch_of(spec), recipe_of(merge(spec, {"parallelism": pins}))
    assert launch.warnings == []
    assert estimate_step(launch.recipe).seconds <= estimate_step(narrowed).seconds


@pytest.mark.parametrize("labels", [[H200], h100(40_960)], ids=["larger", "smaller"])
def test_a_launched_run_keeps_its_layout_through_an_edit_and_new_labels(labels):
    spec = merge(SMALL, {"resources": {"device": "gpu"}})
    before, after, warnings = edited(spec, {"optimizer": {"lr": 1e-4}}, node_labels=labels)
    assert before == after != Layout.of(recipe_of(spec, node_labels=labels))
    assert not any("parallelism.auto" in warning for warning in warnings)


def test_the_operator_keeps_the_stored_launch_when_a_new_release_would_choose_another(monkeypatch):
    frozen = Launch.parse(launch_of(SMALL).serialize())
    monkeypatch.setattr(choose, "_search", lambda *_: choose.LayoutChoice(Layout(tensor=8, expert_tensor=8)))
    spec = merge(SMALL, {"checkpoint": {"everySteps": 7}})
    wanted = resolve_launch(RecipeResource(OWNER, "2", 2, spec, Status(), now()), frozen, {}, ["jobset"])
    assert (wanted.recipe.checkpoint.every_steps, Layout.of(wanted.recipe)) == (7, Layout.of(frozen.recipe))


def test_a_run_with_no_cluster_keeps_the_layout_in_its_folder():
    stored = launch_of(merge(SMALL, {"parallelism": {"tensor": 8}}))
    history = FolderRecord.parse("", yaml_io.dump_all([stored.as_resource()])).history
    assert (
        Layout.of(recipe_of(SMALL, history=history))
        == Layout.of(stored.recipe)
        != Layout.of(recipe_of(SMALL))
    )


@pytest.mark.parametrize("edit", [{"sequenceLength": 32_768}, {"globalBatchSize": 3}], ids=str)
def test_an_edit_that_rules_the_layout_out_moves_the_run_and_says_so(edit):
    before, after, (warning,) = edited(SMALL, {"training": edit})
    assert before != after == Layout.of(recipe_of(merge(SMALL, {"training": edit})))
    assert warning.startswith("spec.parallelism.auto: the edit rules out ")


def test_a_layout_that_has_become_slow_is_kept_with_a_warning_whose_fix_moves_it():
    spec, edit = (
        merge(SMALL, {"training": {"sequenceLength": 65_536}}),
        {"training": {"sequenceLength": 1024}},
    )
    before, after, (warning,) = edited(spec, edit)
    assert before == after
    section, field, value = re.search(r"to move, set (\w+)\.(\w+): (.*)", warning).groups()
    _, moved, warnings = edited(spec, merge(edit, {section: {field: yaml.safe_load(value)}}))
    assert (moved, warnings) == (Layout.of(recipe_of(merge(spec, edit))), [])


def test_turning_it_on_for_a_launched_run_searches():
    before, after, _ = edited(merge(SMALL, {"parallelism": {"auto": False}}), AUTO)
    assert before != after == Layout.of(recipe_of(SMALL))


@given(st.integers(2, 8), st.integers(1, 4), st.integers(0, 60), st.floats(0, 6))
def test_the_split_by_cost_holds_the_model_and_no_layer_would_be_better_elsewhere(ranks, chunks, extra, tail):
    layers = max(1, ranks * chunks - 2 + extra)
    stages = layout_string.expand(split_by_cost(layers, 1, tail, ranks, chunks))
    assert ("".join(stages), len(stages), all(stages)) == ("E" + "t" * layers + "mL", ranks * chunks, True)
    loads = ["".join(stages[rank::ranks]).count("t") + tail * (rank == ranks - 1) for rank in range(ranks)]
    assert max(loads) <= max(min(loads) + 1, chunks - 1 + max(1, tail)) + 1e-9
