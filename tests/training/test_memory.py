"""The planner's memory against what the trainer allocates."""

import pytest

from kubetron.planning.memory.estimate import memory_by_rank
from tests.training.footprint import measure
from tests.training.harness import in_worker, recipe_of
from tests.training.miniatures import DEEPSEEK, MIXTRAL, QWEN, RETRO, moe, retro, split

# Wide enough that a token's few scalars, such as its label, are as slight as in a real model.
BASE = {
    "model": {"layers": 2, "hiddenSize": 64, "ffnHiddenSize": 128},
    "training": {"globalBatchSize": 2, "microBatchSize": 2, "sequenceLength": 64},
}
BF16 = {"training": {"precision": "bf16"}}
LORA = {"peft": {"method": "lora", "rank": 4}}
MASK = {"data": {"documentMask": True}}
DROPOUT = {"hiddenDropout": 0.1, "attentionDropout": 0.1}
WIDE_RETRO = [RETRO, retro(chunkSize=16)]


def bert(style):
    dropout = DROPOUT if style == "megatron" else {}
    return {
        "model": {"family": "bert", "kvHeads": 4, "bert": {"style": style, "maxPositions": 64}, **dropout}
    }


def recompute(granularity, **settings):
    return {"training": {"recompute": {"granularity": granularity, **settings}}}


def deep(microbatches):
    return {"model": {"layers": 6}, "training": {"microBatchSize": 1, "globalBatchSize": microbatches}}


# Ranks, the pipeline rank that is measured, and the changes.
CASES = {
    "llama": (1, 0, []),
    "llama in bf16": (1, 0, [BF16, {"communication": {"gradReduceInFp32": False}}]),
    "qwen, tied": (
        1,
        0,
        [BF16, QWEN, {"model": {"tiedEmbeddings": True}, "optimizer": {"distributed": False}}],
    ),
    "mixtral": (1, 0, [BF16, MIXTRAL]),
    "deepseek": (1, 0, [BF16, DEEPSEEK]),
    "bert, huggingface": (1, 0, [BF16, bert("huggingface")]),
    "bert, megatron": (1, 0, [bert("megatron")]),
    "lora": (1, 0, [BF16, LORA]),
    "lora with dropout": (1, 0, [BF16, LORA, {"peft": {"dropout": 0.1, "targets": ["linear_fc2"]}}]),
    "tensor": (2, 0, [BF16, split(tensor=2)]),
    "sequence": (2, 0, [BF16, split(tensor=2, sequence=True)]),
    "context": (2, 0, [split(context=2)]),
    "experts": (2, 0, [MIXTRAL, moe(capacityFactor=1.5, padToCapacity=True), split(expert=2), deep(2)]),
    "pipeline, first": (4, 0, [split(pipeline=4), deep(3)]),
    "pipeline, last": (2, 1, [split(pipeline=2), deep(2)]),
    "interleaved, first": (2, 0, [split(pipeline=2, virtualPipeline=2), deep(4)]),
    "interleaved, last": (2, 1, [split(pipeline=2, virtualPipeline=2), deep(4)]),
    "full recompute": (1, 0, [deep(1), recompute("full", method="uniform", layers=2)]),
    "block recompute": (1, 0, [deep(1), recompute("full", method="block", layers=4)]),
    "selective recompute": (1, 0, [DEEPSEEK, recompute("selective", modules=["core_attn", "mlp", "moe"])]),
    "retro": (1, 0, [BF16, *WIDE_RETRO]),
    "retro with dropout": (1, 0, [*WIDE_RETRO, {"model": DROPOUT}]),
    "retro, sequence": (2, 0, [BF16, *WIDE_RETRO, split(tensor=2, sequence=True)]),
    "retro, block recompute": (1, 0, [*WIDE_RETRO, recompute("full", method="block", layers=1)]),
    "document mask": (1, 0, [BF16, MASK]),
    "document mask, latent": (1, 0, [DEEPSEEK, MASK]),
    "fsdp": (1, 0, [BF16, split(fsdp=True)]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_planned_state_is_exact_and_the_activations_are_within_5_percent(case):
    ranks, rank, changes = CASES[case]
    recipe = recipe_of(BASE, *changes, ranks=ranks)
    planned, real = memory_by_rank(recipe)[rank], in_worker(measure, recipe, rank)
    kept = planned.activations + planned.experts + planned.logits
    print(f"error {case}: {kept / real.saved - 1:+.1%}")
    assert kept == pytest.approx(real.saved, rel=0.05)
    assert planned.weights == real.weights
    if not recipe.parallelism.fsdp:  # whose gradients are not attached to the parameters
        assert planned.gradients == real.gradients
    # Replicas share one padded buffer, so their parts differ by the padding.
    has_replicas = case in ("context", "experts")
    assert planned.optimizer == pytest.approx(real.optimizer, rel=0.005 if has_replicas else 0, abs=0)
