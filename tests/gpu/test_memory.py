"""The planner's peak against torch's, for one rank of real models at real layouts."""

from concurrent.futures import ProcessPoolExecutor
from functools import reduce
from multiprocessing import get_context

import pytest

from kubetron.planning.memory.estimate import memory_by_rank
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import find_basis, resolve
from tests.gpu.runs import DEVICE, training
from tests.training.footprint import measure
from tests.training.miniatures import moe, split

GIB = 2**30
ONE_GPU = {"resources": {"nodes": 1, "devicesPerNode": 1}}
ONE_NODE = {"resources": {"nodes": 1}}
FULL_RECOMPUTE = training(recompute={"granularity": "full"})
EVEN_EXPERTS = moe(capacityFactor=1, padToCapacity=True)  # faked collectives cannot count tokens
LORA = {"peft": {"method": "lora"}}


def batch(size, micro=1, **settings):
    return training(globalBatchSize=size, microBatchSize=micro, **settings)


# The preset, the pipeline rank that is measured, and the changes.
CASES = {
    "llama32_1b": ("llama32_1b", 0, [ONE_GPU, batch(2, sequenceLength=4096)]),
    "llama32_1b fp32": ("llama32_1b", 0, [ONE_GPU, batch(4, 2, precision="fp32", sequenceLength=1024)]),
    "llama32_1b recompute": ("llama32_1b", 0, [FULL_RECOMPUTE, batch(32, 2)]),
    "llama3_8b cp2": ("llama3_8b", 0, [ONE_NODE, {"model": {"layers": 8}}, batch(8)]),
    "llama3_8b fsdp": (
        "llama3_8b",
        0,
        [ONE_NODE, split(context=1, fsdp=True), batch(16, sequenceLength=1024)],
    ),
    "llama3_70b fsdp": (
        "llama3_70b",
        0,
        [
            {"resources": {"nodes": 16}},
            split(tensor=1, pipeline=1, virtualPipeline=1, context=1, fsdp=True),
            FULL_RECOMPUTE,
            batch(128, sequenceLength=2048),
        ],
    ),
    "llama3_8b lora": ("llama3_8b", 0, [ONE_GPU, split(context=1), LORA, batch(2, sequenceLength=2048)]),
    "qwen3_8b tp4": ("qwen3_8b", 0, [{"model": {"layers": 24}}, batch(4)]),
    "llama3_70b tp8 pp4 vp5 first": (
        "llama3_70b",
        0,
        [
            {"resources": {"nodes": 4}, "model": {"layers": 40}},
            split(tensor=8, context=1),
            batch(8, sequenceLength=4096),
        ],
    ),
    "llama3_70b tp8 pp8 last": (
        "llama3_70b",
        7,
        [{"resources": {"nodes": 16}}, split(tensor=8, pipeline=8, virtualPipeline=1, context=1), batch(4)],
    ),
    "deepseek_v2_lite": (
        "deepseek_v2_lite",
        0,
        [ONE_GPU, split(expert=1), {"model": {"layers": 2}}, batch(4, 2)],
    ),
    "deepseek_v2_lite ep8 mtp": (
        "deepseek_v2_lite",
        0,
        [{"model": {"layers": 8, "mtp": {"layers": 1}}}, EVEN_EXPERTS, batch(16)],
    ),
    "mixtral_8x7b ep8": (
        "mixtral_8x7b",
        0,
        [{"model": {"layers": 4}}, split(pipeline=1, virtualPipeline=1), EVEN_EXPERTS, batch(128)],
    ),
    "bert_110m": ("bert_110m", 0, [ONE_GPU, batch(64, 32)]),
    "retro": ("retro", 0, [ONE_GPU, batch(8, 4, precision="bf16")]),
}


def recipe_for(case):
    preset, _, changes = CASES[case]
    spec = reduce(merge, changes, {"preset": preset, "training": {"kernels": "torch"}})
    return resolve(spec, find_basis(spec, {}), folder="test")


@pytest.mark.skipif(DEVICE == "cpu", reason="the CPU's allocator keeps no peak")
@pytest.mark.parametrize("case", CASES)
def test_the_planned_peak_is_within_5_percent_of_the_measured_one(case):
    recipe, rank = recipe_for(case), CASES[case][1]
    planned = memory_by_rank(recipe)[rank]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        real = pool.submit(measure, recipe, rank).result()
    kept = planned.activations + planned.experts + planned.logits
    print(
        f"error {case}: peak {planned.total / GIB:.2f} for {real.peak / GIB:.2f} GiB "
        f"({planned.total / real.peak - 1:+.1%}), saved {kept / GIB:.2f} for {real.saved / GIB:.2f} GiB"
    )
    assert planned.total == pytest.approx(real.peak, rel=0.05)
    assert kept == pytest.approx(real.saved, rel=0.05)
