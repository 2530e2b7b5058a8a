"""Which GPU a recipe is planned for and judged by, from node labels or from its own nodeSelector."""

import pytest

from kubetron.planning.gpu_labels import PRODUCT_LABEL
from kubetron.planning.hardware import COUNT_LABEL, GPUS, MEMORY_LABEL, largest_gpu, likeliest_gpu, on_model
from kubetron.planning.memory.estimate import peak_bytes
from kubetron.recipe.merge import merge
from tests.support.recipes import launch_of, problems_of, recipe_of

LLAMA = {"preset": "llama3_8b", "checks": {"memory": "warn"}}
FP8 = {"training": {"precision": "fp8"}}


def node(model, count=8):
    gpu = GPUS[model]
    return {PRODUCT_LABEL: gpu.products[0], MEMORY_LABEL: str(gpu.mib), COUNT_LABEL: str(count)}


def warnings_about(field, spec, labels):
    return [it for it in launch_of(spec, node_labels=labels).warnings if it.startswith(f"spec.{field}:")]


def test_nodes_with_too_few_gpus_for_a_pod_count_only_if_there_are_no_others():
    recipe, singles = recipe_of(LLAMA), [node("A100", 1)] * 3
    assert likeliest_gpu(recipe, [*singles, node("H200"), {}]).model == "H200"
    assert likeliest_gpu(recipe, [*singles, {}]).model == "A100"


@pytest.mark.parametrize(("product", "mib"), [("NVIDIA-H200", 143_771), ("NVIDIA-A100-SXM4-40GB", 40_960)])
def test_with_no_cluster_a_selected_product_gives_the_memory(product, mib):
    recipe = recipe_of(LLAMA | {"podTemplate": {"spec": {"nodeSelector": {PRODUCT_LABEL: product}}}})
    assert likeliest_gpu(recipe).bytes == largest_gpu(recipe).bytes == mib * 2**20
    assert not largest_gpu(recipe).is_assumed


def test_fp8_on_nodes_that_lack_it_draws_a_warning():
    (warning,) = warnings_about("training.precision", LLAMA | FP8, [node("A100")])
    assert "an A100 has no FP8" in warning
    assert warnings_about("training.precision", LLAMA | FP8, [node("H100")]) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [(FP8, "an A100 has no FP8"), ({"resources": {"device": "H100"}}, "no node can match")],
)
def test_a_selected_product_that_cannot_run_the_recipe_is_refused(change, words):
    selector = {"podTemplate": {"spec": {"nodeSelector": {PRODUCT_LABEL: GPUS["A100"].products[0]}}}}
    assert recipe_of(LLAMA | selector | {"resources": {"device": "A100"}}).resources.device == "A100"
    (problem,) = problems_of(LLAMA | selector | change)
    assert words in problem


def test_fp8_that_fits_only_with_blackwells_single_copy_is_not_refused_there():
    spec = {
        "preset": "llama3_8b",
        "training": {"precision": "fp8", "microBatchSize": 6, "globalBatchSize": 96},
    }
    recipe = recipe_of(merge(LLAMA, spec))
    one, two = (int(peak_bytes(on_model(recipe, model))) >> 20 for model in ("B200", "H200"))
    assert GPUS["H200"].mib < one < two - 1000
    assert warnings_about("resources", spec, [node("B200") | {MEMORY_LABEL: str(one + 100)}])
    assert problems_of(spec, node_labels=[node("B200") | {MEMORY_LABEL: str(one - 100)}])


@pytest.mark.parametrize(("placer", "count"), [("scheduler", 1), ("kubetron", 0)])
def test_a_placer_that_is_blind_to_memory_draws_a_warning_on_a_mixed_cluster(placer, count):
    spec = LLAMA | {"training": {"microBatchSize": 2}, "scheduling": {"placer": placer}}
    assert len(warnings_about("resources.device", spec, [node("H200"), node("H100")])) == count
    assert warnings_about("resources.device", spec, [node("H200")]) == []
