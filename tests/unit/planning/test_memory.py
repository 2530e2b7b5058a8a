import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kubetron.planning.gpu_labels import PRODUCT_LABEL
from kubetron.planning.hardware import MEMORY_LABEL, kinds_of, labelled_mib
from kubetron.planning.memory.stage import in_flight
from kubetron.planning.plan import make_plan, peak_memory_gib
from kubetron.recipe import presets
from kubetron.recipe.defaults import History
from kubetron.recipe.merge import merge
from tests.support.recipes import launch_of, on, problems_of, recipe_of, tiny

H100 = {"resources": {"device": "H100"}}
LARGE_BATCH = {"preset": "llama3_8b", "resources": {"nodes": 1}, "training": {"microBatchSize": 2}}
ONE_NODE = {"resources": {"nodes": 1}, "parallelism": {"pipeline": 1, "virtualPipeline": 1, "context": 1}}
TOO_LARGE = [
    LARGE_BATCH,
    {"preset": "llama3_8b", "resources": {"nodes": 1, "devicesPerNode": 1}, "parallelism": {"context": 1}},
    {"preset": "llama3_8b", "training": {"sequenceLength": 131_072}},
    {"preset": "llama3_70b", **ONE_NODE},
    {"preset": "llama31_405b", **ONE_NODE},
    {"preset": "deepseek_v3", "resources": {"nodes": 32}, "parallelism": {"pipeline": 4}},
    {"preset": "bert_110m", "training": {"microBatchSize": 512, "globalBatchSize": 4096}},
]


def node(product, mib):
    return {PRODUCT_LABEL: product, MEMORY_LABEL: mib}


def memory_warnings(spec, **options):
    return [warning for warning in launch_of(spec, **options).warnings if "needs about" in warning]


@pytest.mark.parametrize("name", presets.names())
def test_every_preset_fits_80_gb_without_a_warning(name):
    tasks = [({}, presets.load(name))]
    for method in ("lora", "none") * presets.has_fine_tuning(name):
        tasks += [({"task": "finetune", "peft": {"method": method}}, presets.load_fine_tuning(name, method))]
    for task, preset in tasks:
        for variant in ("default", *preset.variants):
            assert memory_warnings({"preset": name, "variant": variant} | task | H100) == []


def test_a_refusal_gives_the_breakdown_the_nearest_fit_and_the_override():
    (problem,) = problems_of(merge(LARGE_BATCH, H100))
    assert re.fullmatch(
        r"spec.resources: each device needs about 9\d\.\d GiB \(weights 15.0, gradients 29.9, "
        r"optimizer 11.2, activations .*\), more than the H100's 79.6 GiB; it needs \d\d\.\d GiB with .*; "
        r"or set checks.memory: warn to try anyway",
        problem,
    )


@pytest.mark.parametrize("spec", TOO_LARGE, ids=lambda spec: spec["preset"])
def test_the_suggested_recipe_is_admitted_and_needs_what_was_promised(spec):
    (problem,) = problems_of(spec := merge(spec, H100))
    promised, changes = re.search(r"it needs (\S+) GiB with (.*?);", problem).groups()
    for path, value in yaml.safe_load(f"{{{changes}}}").items():
        section, field = path.split(".")
        spec = merge(spec, {section: {field: value}})
    assert memory_warnings(spec) == []
    assert peak_memory_gib(recipe_of(spec)) == pytest.approx(float(promised), abs=0.06)


def test_the_override_turns_a_refusal_into_a_warning_and_the_plan_still_says_no():
    spec = merge(LARGE_BATCH, H100 | {"checks": {"memory": "warn"}})
    assert "more than the H100's" in memory_warnings(spec)[0]
    assert make_plan(recipe_of(spec)).to_json()["fits"] is False


def test_a_close_recipe_draws_a_warning():
    spec = merge(H100, {"preset": "llama3_8b", "resources": {"nodes": 1}})
    (warning,), plan = memory_warnings(spec), make_plan(recipe_of(spec))
    assert "leaves little" in warning
    assert "NCCL's 4 communicators take about 2.4 GiB" in warning
    assert (plan.fits, plan.communicators, plan.nccl_memory_gib) == (True, 4, 2.4)


@pytest.mark.parametrize(
    ("spec", "communicators", "gib"),
    [
        ({"preset": "llama32_1b", "resources": {"devicesPerNode": 1}}, 0, 0),
        ({"preset": "llama32_1b"}, 3, 1.8),
        ({"preset": "llama3_70b"}, 8, 4.8),
        ({"preset": "deepseek_v3"}, 10, 9 * 0.6 + 7 * 0.44),
    ],
)
def test_nccls_buffers_follow_from_the_layout(spec, communicators, gib):
    plan = make_plan(recipe_of(spec))
    assert (plan.communicators, plan.nccl_memory_gib) == (communicators, pytest.approx(gib))


def test_an_assumed_gpu_refuses_only_what_no_gpu_could_hold():
    assert "more than the assumed H100's" in memory_warnings(LARGE_BATCH)[0]
    assert make_plan(recipe_of(LARGE_BATCH)).gpu.assumed
    assert "name your GPU" in problems_of({"preset": "llama31_405b", **ONE_NODE})[0]


def test_the_labels_of_nodes_count_before_what_is_assumed_or_usual():
    assert memory_warnings(LARGE_BATCH, node_labels=[node("NVIDIA-H200", "143771")]) == []
    small = {"preset": "llama3_8b", "resources": {"device": "A100"}}
    (problem,) = problems_of(small, node_labels=[node("NVIDIA-A100-SXM4-40GB", "40960")])
    assert "40.0 GiB" in problem


def test_the_largest_gpu_of_the_right_kind_counts_and_its_product_stands_in_for_an_odd_label():
    nodes = [node("NVIDIA-H200", "143771"), node("NVIDIA-H100-NVL", "95830"), node("NVIDIA-B200", "lots"), {}]
    assert [labelled_mib(device, kinds_of(nodes)) for device in ("gpu", "H100", "B200", "A100")] == [
        183359,
        95830,
        183359,
        None,
    ]


def test_a_launched_run_is_not_refused_later_unless_it_grows():
    spec, labels = LARGE_BATCH, [node("NVIDIA-H100-80GB-HBM3", "81559")]
    history = History(launched=recipe_of(spec))
    assert memory_warnings(spec, history=history, node_labels=labels)
    assert problems_of(merge(spec, {"training": {"microBatchSize": 4}}), history=history, node_labels=labels)


def test_examples_that_may_be_short_are_refused_only_when_they_are_packed():
    spec = {"preset": "llama3_8b", "task": "finetune", "training": {"sequenceLength": 65_536}} | H100
    assert "more than" in memory_warnings(merge(spec, {"data": {"packing": False}}))[0]
    assert "more than" in problems_of(merge(spec, {"data": {"packing": True}}))[0]


def test_activations_that_are_offloaded_do_not_count():
    offloading = {"megatron": {"transformer": {"cpu_offloading": True, "cpu_offloading_num_layers": 20}}}
    assert memory_warnings(LARGE_BATCH | H100 | offloading) == []


def test_a_run_on_the_cpu_has_a_peak_and_no_gpu():
    plan = make_plan(recipe_of(tiny())).to_json()
    assert (plan["fits"], "gpu" in plan) == (True, False)
    parts = plan["stages"][0]["memoryBytes"]
    assert sum(parts.values()) / 2**30 == pytest.approx(plan["peakMemoryGiB"], rel=1e-3)


@settings(max_examples=40)
@given(st.integers(2, 6), st.integers(2, 4), st.integers(2, 5), st.data())
def test_an_interleaved_rank_holds_its_warm_up_and_one_more(ranks, chunks, rounds, data):
    training = {"globalBatchSize": ranks * rounds}
    recipe = recipe_of(on(ranks, {"layers": 24}, training, pipeline=ranks, virtualPipeline=chunks))
    rank = data.draw(st.integers(0, ranks - 1))
    moments = list(in_flight(recipe, rank))
    assert max(sum(held) for held, _ in moments) == 2 * (ranks - rank - 1) + (chunks - 1) * ranks + 1
    assert all(held[running] > 0 for held, running in moments)


def test_a_larger_gpu_that_the_node_selector_rules_out_admits_nothing():
    nodes = [node("NVIDIA-H200", "143771"), node("NVIDIA-H100-80GB-HBM3", "81559") | {"pool": "small"}]
    assert memory_warnings(LARGE_BATCH, node_labels=nodes) == []
    selector = {"podTemplate": {"spec": {"nodeSelector": {"pool": "small"}}}}
    (problem,) = problems_of(LARGE_BATCH | selector, node_labels=nodes)
    assert "more than the cluster's GPU's 79.6 GiB" in problem
    assert not make_plan(recipe_of(LARGE_BATCH | selector), nodes).fits
