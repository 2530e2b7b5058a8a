"""A GPU and the CPU draw different weights, so each run goes on from the CPU's first step."""

import pytest

from tests.gpu.runs import MODELS, Run, largest_gap, training

FP32, BF16 = training(precision="fp32"), training(precision="bf16")
FP16 = training(precision="fp16", lossScale={"initial": 16})
FSDP = {"parallelism": {"fsdp": True}}
FULL_RECOMPUTE = training(recompute={"granularity": "full"})
OVERLAP = {"communication": {"overlapGradReduce": True, "overlapParamGather": True}}
CASES = {
    "llama-fp32": ([FP32], 1e-4),
    "llama-bf16": ([BF16, OVERLAP], 2e-2),
    "llama-fp16": ([FP16, {"optimizer": {"distributed": False}}], 5e-3),
    "llama-fp32-fsdp": ([FP32, FSDP], 1e-4),
    "llama-bf16-fsdp-recompute": ([BF16, FSDP, FULL_RECOMPUTE], 2e-2),
    "llama-fp32-selective": ([FP32, training(recompute={"granularity": "selective"})], 1e-4),
    "deepseek-fp32": ([FP32], 1e-4),
    "deepseek-fp32-recompute": ([FP32, FULL_RECOMPUTE], 1e-4),
    "deepseek-bf16": ([BF16], 5e-2),
    "bert-fp32": ([FP32], 1e-4),
    "bert-bf16": ([BF16], 5e-2),
    "retro-fp32": ([FP32], 1e-4),
    "retro-fp16": ([FP16], 5e-3),
}


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    settings = {"resources": {"device": "cpu"}, "checkpoint": {"everySteps": 1, "keepLast": "all"}}
    runs = {}

    def run_once(model):
        if model not in runs:
            runs[model] = Run(tmp_path_factory.mktemp("cpu") / model, MODELS[model], FP32, settings).finish()
        return runs[model]

    return run_once


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gives_the_losses_and_gradient_norms_of_the_cpu_in_fp32(case, on_the_cpu, tmp_path):
    model, (changes, tolerance) = case.partition("-")[0], CASES[case]
    reference = on_the_cpu(model)
    origin = {"initFrom": {"checkpoint": str(reference.folder), "step": 1, "load": "all"}}
    run = Run(tmp_path / "run", MODELS[model], origin, *changes).finish()
    print(f"gap {case}: {largest_gap(run, reference):.1e}")
    assert [line["step"] for line in run.metrics] == [2, 3, 4, 5, 6]
    assert largest_gap(run, reference) < tolerance


@pytest.mark.parametrize(("precision", "tolerance"), [(FP32, 1e-4), (BF16, 5e-2)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("model", ["llama", "deepseek"])
def test_a_gpu_masks_documents_as_the_cpu_does(model, precision, tolerance, on_the_cpu, tmp_path):
    origin = {"initFrom": {"checkpoint": str(on_the_cpu(model).folder), "step": 1, "load": "all"}}
    masked = (MODELS[model], origin, {"data": {"documentMask": True}})
    reference = Run(tmp_path / "cpu", *masked, FP32, {"resources": {"device": "cpu"}}).finish()
    run = Run(tmp_path / "gpu", *masked, precision).finish()
    print(f"gap {model} with a document mask: {largest_gap(run, reference):.1e}")
    assert largest_gap(run, reference) < tolerance


def test_fsdp_starts_from_the_same_weights(tmp_path):
    plain = Run(tmp_path / "plain", MODELS["deepseek"], FP32).finish()
    sharded = Run(tmp_path / "sharded", MODELS["deepseek"], FP32, FSDP).finish()
    print(f"gap FSDP from the start: {largest_gap(sharded, plain):.1e}")
    assert largest_gap(sharded, plain) < 1e-4
