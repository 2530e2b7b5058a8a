"""What the step time does when one thing changes, and how near it is to published runs."""

import math
from dataclasses import asdict
from importlib import import_module
from statistics import mean

import pytest

from kubetron.parallelism.grid import microbatches
from kubetron.planning.gpu_labels import PRODUCT_LABEL
from kubetron.planning.hardware import GPUS, kinds_of, labelled_model
from kubetron.planning.parameters import rank_trained_parameters
from kubetron.planning.time import NetworkPlacement, estimate_step, mfu, model_flops
from kubetron.planning.time.constants import constants_of
from kubetron.planning.time.device import DeviceCosts
from kubetron.planning.time.stage import stage_times
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import find_basis, resolve
from kubetron.recipe.schema.runtime import Level
from kubetron.rules import check
from tests.support.recipes import ROOT

LLAMA = {"preset": "llama3_70b", "resources": {"nodes": 8, "device": "H100"}}
MIXTRAL = {"preset": "mixtral_8x7b"}
EXPERTS = {"preset": "deepseek_v3", "resources": {"device": "H100"}}
SMALL = {"preset": "llama3_8b", "parallelism": {"context": 1}, "training": {"globalBatchSize": 32}}
SMALL |= {"resources": {"nodes": 1}}
LORA = {"peft": {"method": "lora"}, "initFrom": {"checkpoint": "base"}}
FAMILIES = [LLAMA, EXPERTS, merge(SMALL, LORA), {"preset": "bert_110m"}, {"preset": "retro"}]
FAMILY_NAMES = ["llama", "deepseek", "lora", "bert", "retro"]
LEAF, RACK = Level(name="leaf", nodeLabel="leaf"), Level(name="rack", nodeLabel="rack", nvlink=True)


def recipe_of(spec, **sections):
    spec = merge(spec, sections)
    recipe = resolve(spec, find_basis(spec, {}), folder="test")
    assert [str(problem) for problem in check(recipe) if not problem.is_warning] == []
    return recipe


def parts(spec, **sections):
    return estimate_step(recipe_of(spec, **sections)).parts


def device_of(recipe):
    return DeviceCosts(recipe, GPUS["H100"].rates, constants_of("H100"), None)


def placed(level, domains):
    nodes = {f"n{index}": {level.node_label: str(domain)} for index, domain in enumerate(domains)}
    return NetworkPlacement.of([level], nodes, list(nodes))


@pytest.mark.parametrize("spec", FAMILIES, ids=FAMILY_NAMES)
def test_every_family_stays_below_the_peak_of_every_gpu(spec):
    recipe = recipe_of(spec)
    for gpu in GPUS:
        step = estimate_step(recipe, gpu)
        assert all(0 <= seconds < math.inf for seconds in step.parts.values())
        assert 0 < step.mfu == mfu(recipe, gpu, step.seconds) < 0.8


@pytest.mark.parametrize("spec", FAMILIES, ids=FAMILY_NAMES)
def test_the_layers_that_are_timed_hold_the_parameters_that_are_counted(spec):
    recipe = recipe_of(spec)
    works, ranks = stage_times(device_of(recipe)), recipe.parallelism.pipeline
    for rank in (0, ranks - 1):
        timed = sum(work.trained + work.trained_routed for work in works[rank::ranks])
        assert timed == pytest.approx(rank_trained_parameters(recipe, rank), rel=0.02)


def test_the_flops_of_llama_are_six_a_weight_and_the_causal_half_of_attention():
    recipe, weights = recipe_of(SMALL), 8_030_261_248 - 128_256 * 4096 - 65 * 4096  # no table, no norms
    assert model_flops(recipe) == 32 * 8192 * (6 * weights + 6 * 32 * 4096 * 8192)
    assert model_flops(recipe_of(SMALL, training={"recompute": {"granularity": "full"}})) == model_flops(
        recipe
    )


def test_each_newer_gpu_is_faster_and_an_unnamed_one_is_an_h100():
    recipe = recipe_of(LLAMA, resources={"device": "gpu"})
    times = [estimate_step(recipe, gpu).seconds for gpu in GPUS]
    assert times == sorted(set(times), reverse=True)
    assert estimate_step(recipe) == estimate_step(recipe, "H100")


@pytest.mark.parametrize(
    ("spec", "change", "part"),
    [
        (LLAMA, {"training": {"precision": "fp8"}}, "matrixProducts"),
        (LLAMA, {"communication": {"tensorOverlap": True}}, "tensorTraffic"),
        (LLAMA, {"communication": {"gradReduceInFp32": False}}, "dataTraffic"),
        (LLAMA, {"optimizer": {"precisionAware": True}}, "optimizer"),
        (
            merge(LLAMA, {"parallelism": {"virtualPipeline": 1}}),
            LLAMA | {"parallelism": {"virtualPipeline": 5}},
            "bubble",
        ),
        (
            merge(LLAMA, {"training": {"kernels": "torch"}}),
            {"training": {"kernels": "auto"}},
            "contextTraffic",
        ),
        (
            merge(SMALL, {"communication": {"overlapGradReduce": False}}),
            {"communication": {"overlapGradReduce": True}},
            "dataTraffic",
        ),
        (merge(SMALL, {"parallelism": {"fsdp": True}}), {"parallelism": {"fsdp": False}}, "dataTraffic"),
        (
            merge(SMALL, {"optimizer": {"distributed": False}}),
            {"optimizer": {"distributed": True}},
            "optimizer",
        ),
        (
            merge(SMALL, {"training": {"precision": "fp32"}}),
            {"training": {"precision": "bf16"}},
            "matrixProducts",
        ),
        (SMALL, LORA, "matrixProducts"),
        (SMALL, {"training": {"microBatchSize": 4}}, "matrixProducts"),
        (SMALL, {"megatron": {"transformer": {"window_size": [1024, 0]}}}, "attention"),
        (EXPERTS, {"model": {"moe": {"dispatcher": "flex"}}}, "expertTraffic"),
        (MIXTRAL, {"communication": {"expertOverlap": True}}, "expertTraffic"),
        (MIXTRAL, {"model": {"moe": {"capacityFactor": 1, "padToCapacity": True}}}, "host"),
        (
            merge(SMALL, {"training": {"precision": "fp8"}}),
            {"megatron": {"transformer": {"fp8_dot_product_attention": True}}},
            "attention",
        ),
        (EXPERTS, {"model": {"mtp": {"layers": 0}}, "parallelism": {"pipeline": 8}}, "bubble"),
        ({"preset": "retro"}, {"model": {"retro": {"neighbors": 1}}}, "matrixProducts"),
    ],
)
def test_an_option_saves_time_where_it_should(spec, change, part):
    before, after = parts(spec), parts(spec, **change)
    assert after[part] < before[part]
    assert sum(after.values()) < sum(before.values())


def test_recompute_costs_the_forward_pass_of_what_it_covers():
    def again(**recompute):
        return parts(SMALL, training={"recompute": recompute})["recompute"]

    whole = again(granularity="full")
    assert 0.27 < whole / sum(parts(SMALL).values()) < 1 / 3
    assert again(granularity="full", method="block", layers=8) == pytest.approx(whole / 4)
    assert 0 < again(granularity="selective") < again(granularity="selective", modules=["mlp"]) < whole


def test_each_further_micro_batch_costs_the_same():
    recipes = [recipe_of(LLAMA, training={"globalBatchSize": size}) for size in (128, 256, 384)]
    first, second, third = (estimate_step(recipe).seconds for recipe in recipes)
    assert [microbatches(recipe) for recipe in recipes] == [64, 128, 192]
    assert third - second == pytest.approx(second - first, rel=0.01)
    assert second - first < first


def test_the_heaviest_stage_sets_the_pace():
    def seconds(layout):
        return sum(parts(LLAMA, parallelism={"virtualPipeline": 1, "pipelineLayout": layout}).values())

    assert seconds("Et*30|t*20|t*15|t*15L") / seconds("Et*20|t*21|t*20|t*19L") == pytest.approx(
        30 / 21, rel=0.03
    )


def test_a_product_is_less_efficient_the_smaller_or_thinner_it_is():
    device = device_of(recipe_of(SMALL))
    shapes = [(8192, 8192, 8192), (8192, 8192, 512), (512, 512, 8192), (16, 8192, 8192)]
    shares = [2 * math.prod(shape) / device.product(*shape) / device.peak for shape in shapes]
    assert shares == sorted(shares, reverse=True)
    assert shares[0] == pytest.approx(device.constants.product_efficiency, rel=0.1)
    assert shares[-1] < 16 * device.bandwidth / device.peak  # it cannot outrun reading its weights


def test_summing_gradients_in_fp32_slows_only_a_product_over_few_tokens():
    device = device_of(recipe_of(SMALL))
    many, few = (
        device.product(8192, 8192, tokens, writes=8) / device.product(8192, 8192, tokens, writes=4)
        for tokens in (4096, 256)
    )
    assert many == 1
    assert 1.8 < few < 2


def test_groups_of_experts_spare_the_network_only_where_there_are_more_nodes_than_a_token_picks():
    def traffic(ranks, **groups):
        moe = {"dispatcher": "flex"} | groups
        return parts(EXPERTS, model={"moe": moe}, parallelism={"expert": ranks})["expertTraffic"]

    assert traffic(16) == traffic(16, groups=1, groupTopK=1)
    assert traffic(32) == traffic(32, groups=1, groupTopK=1)
    assert traffic(64) < 0.8 * traffic(64, groups=1, groupTopK=1)


def test_a_tiny_micro_batch_waits_for_the_host():
    tiny, large = (
        parts({"preset": "bert_110m"}, training={"globalBatchSize": 1024, "microBatchSize": size})
        for size in (1, 128)
    )
    assert tiny["host"] > sum(tiny.values()) / 2
    assert large["host"] < sum(large.values()) / 10


@pytest.mark.parametrize(("gpu", "least", "most"), [("B200", 3, math.inf), ("GB200", 0.9, 1.3)])
def test_leaving_the_node_is_slow_unless_nvlink_joins_the_rack(gpu, least, most):
    def traffic(nodes):
        resources = {"device": gpu, "nodes": nodes, "devicesPerNode": 8 // nodes}
        return parts(SMALL, resources=resources, parallelism={"tensor": 8})["tensorTraffic"]

    assert least < traffic(4) / traffic(1) < most


def test_a_placement_costs_time_where_it_scatters_a_group():
    recipe = recipe_of(EXPERTS)
    together, scattered = (
        placed(LEAF, domains) for domains in ([n // 8 for n in range(128)], [n % 16 for n in range(128)])
    )
    times = [
        estimate_step(recipe, placement=one).parts["expertTraffic"] for one in (None, together, scattered)
    ]
    assert times[0] == times[1] < 0.9 * times[2]


def test_the_racks_of_a_placement_stand_in_for_the_assumed_ones():
    recipe = recipe_of(EXPERTS, resources={"device": "GB200", "nodes": 256, "devicesPerNode": 4})
    whole, halved = (placed(RACK, [n // size for n in range(256)]) for size in (16, 8))
    unlabeled = NetworkPlacement.of([RACK], {"n": {}}, ["n"] * 256)
    times = [
        estimate_step(recipe, placement=one).parts["expertTraffic"]
        for one in (None, unlabeled, whole, halved)
    ]
    assert times[0] == times[1] == times[2] < times[3] / 3


def test_the_commonest_labeled_model_is_taken_unless_the_recipe_names_one():
    labels = [{PRODUCT_LABEL: product} for product in ("NVIDIA-B200", "NVIDIA-H200", "NVIDIA-H200", "other")]
    assert [labelled_model(device, kinds_of(labels)) for device in ("gpu", "A100")] == ["H200", "A100"]
    assert labelled_model("gpu", kinds_of([{}, labels[-1]])) is None


def test_no_fitted_efficiency_exceeds_the_data_sheet():
    for gpu in GPUS:
        constants = asdict(constants_of(gpu))
        assert all(0.3 < value <= 1 for name, value in constants.items() if name.endswith("efficiency"))


def test_the_shipped_constants_still_fit_a_sample_of_the_published_runs(monkeypatch):
    """When this fails after a change to the method, run benchmarks/fit_time.py."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    times = import_module("published_times")
    sample = list(times.rows())[::5]
    monkeypatch.setattr(times, "rows", lambda: sample)
    runs, unused = times.timed_runs()
    errors = {True: [], False: []}
    for run in runs:
        errors[run.is_dense].append(estimate_step(run.recipe).seconds / run.seconds - 1)
    dense, with_experts = errors.values()
    assert not [reason for reason in unused if reason.startswith("the rules refuse")]
    assert len(dense) > 40
    assert mean(map(abs, dense)) < 0.05
    assert abs(mean(dense)) < 0.02
    assert len(with_experts) > 15
    assert mean(map(abs, with_experts)) < 0.12
