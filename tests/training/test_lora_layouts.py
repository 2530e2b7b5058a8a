"""LoRA and example data give one rank's losses and gradient norms at every layout."""

import pytest

from tests.training.harness import difference, run
from tests.training.miniatures import DEEPSEEK, LATENT, MIXTRAL, split
from tests.training.tuning import LORA, questions, squad, write_lines

THREE_STEPS = {"training": {"steps": 3}, "model": {"layers": 2}}
PACKED = {"data": {"packing": True}}
TIED = {"model": {"tiedEmbeddings": True}}
V3 = [DEEPSEEK, {"model": {"mtp": {"layers": 0}}}]
OVERLAPPED = {"communication": {"overlapGradReduce": True, "overlapParamGather": True}}
FIRST_MLP = {"peft": {"targets": ["linear_fc1"]}}


def recompute(granularity, **options):
    return {"training": {"recompute": {"granularity": granularity, **options}}}


# What is trained, the ranks, and how they share it.
CASES = {
    "lora-tp": ([LORA], 2, [split(tensor=2)]),
    "lora-tp-sp-recomputed": ([LORA], 2, [split(tensor=2, sequence=True), recompute("full")]),
    "lora-cp": ([LORA], 2, [split(context=2)]),
    "lora-dp-overlapped": ([LORA], 2, [OVERLAPPED, {"training": {"microBatchSize": 2}}]),
    "lora-pp-tied": ([LORA, TIED], 2, [split(pipeline=2)]),
    "lora-vpp-tied": ([LORA, TIED], 2, [split(pipeline=2, virtualPipeline=2), OVERLAPPED]),
    "lora-a-rank-with-no-layers": ([LORA, TIED], 2, [split(pipeline=2, pipelineLayout="E|ttL")]),
    "lora-mlp-recomputed": ([LORA, FIRST_MLP], 1, [recompute("selective", modules=["mlp"])]),
    "lora-packed-tp-sp-cp": ([LORA, PACKED], 4, [split(tensor=2, sequence=True, context=2)]),
    "lora-packed-pp": ([LORA, PACKED], 2, [split(pipeline=2), {"training": {"microBatchSize": 2}}]),
    "lora-latent-packed-cp": ([LORA, LATENT, PACKED], 2, [split(context=2), recompute("selective")]),
    "lora-deepseek-tp-ep": ([LORA, *V3], 2, [split(tensor=2, expert=2, expertTensor=1)]),
    "lora-deepseek-ep": ([LORA, *V3], 2, [split(expert=2)]),
    "lora-deepseek-etp-over-replicas": ([LORA, *V3], 2, [split(expertTensor=2)]),
    "full-deepseek-cp-recomputed": (V3, 2, [split(context=2), recompute("full")]),
    "full-mixtral-packed-tp-pp": ([MIXTRAL, PACKED], 4, [split(tensor=2, pipeline=2)]),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return squad(write_lines(tmp_path_factory.mktemp("data") / "questions.jsonl", questions()))


@pytest.mark.parametrize("name", CASES)
def test_a_layout_tunes_as_one_rank_does(name, data, baseline, tmp_path):
    trained, ranks, layout = CASES[name]
    shared = run(tmp_path, data, *trained, THREE_STEPS, *layout, ranks=ranks)
    gap = difference(shared, baseline(data, *trained, THREE_STEPS))
    print(f"gap of {name}: {gap:.1e}")
    assert gap < 2e-5
