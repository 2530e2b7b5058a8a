"""Experts, latent attention and prediction layers give one rank's numbers at any layout. `-rP` shows gaps."""

import pytest

from tests.training.harness import difference, run
from tests.training.miniatures import DEEPSEEK, LATENT, MIXTRAL, QWEN, moe, split

TOLERANCE = 1e-4
COMMON = {"training": {"steps": 3}, "evaluation": {"everySteps": 2, "batches": 1}}
OVERLAP = {"communication": {"overlapGradReduce": True, "overlapParamGather": True}}
SHARED_OVERLAP = moe(sharedExpertOverlap=True)
TIED_PREDICTING = {
    "model": {"tiedEmbeddings": True, "mtp": {"layers": 2, "lossScale": 0.5}},
    "training": {"microBatchSize": 2},
}
PADDED = {"model": {"moe": {"experts": 4, "capacityFactor": 0.8, "padToCapacity": True}}}
TP2 = split(tensor=2, sequence=True)


def recompute(**settings):
    return {"training": {"recompute": settings}}


LAYOUTS = {
    "qwen-tp2": (QWEN, 2, split(tensor=2)),
    "qwen-tp4-sp-over-2-kv-heads": (QWEN, 4, split(tensor=4, sequence=True)),
    "mixtral-ep2": (MIXTRAL, 2, split(expert=2)),
    "mixtral-tp2-etp2": (MIXTRAL, 2, TP2),
    "mixtral-cp2-ep2-allgather": (MIXTRAL, 2, split(context=2, expert=2), moe(dispatcher="allgather")),
    "mixtral-dp2-etp2": (MIXTRAL, 2, split(expertTensor=2)),
    "mixtral-ep2-padded": (PADDED, 2, split(expert=2)),
    "latent-tp2": (LATENT, 2, TP2),
    "tied-predicting-pp2": (TIED_PREDICTING, 2, split(pipeline=2)),
    "tied-predicting-cp2": (TIED_PREDICTING, 2, split(context=2)),
    "deepseek-dp2": (DEEPSEEK, 2, OVERLAP),
    "deepseek-ep2-plain-optimizer": (DEEPSEEK, 2, split(expert=2), {"optimizer": {"distributed": False}}),
    "deepseek-tp2-ep2": (DEEPSEEK, 2, TP2, split(expert=2, expertTensor=1), SHARED_OVERLAP),
    "deepseek-tp2-etp1": (DEEPSEEK, 2, TP2, split(expertTensor=1)),
    "deepseek-cp2": (DEEPSEEK, 2, split(context=2)),
    "deepseek-pp2-vp2": (DEEPSEEK, 2, split(pipeline=2, virtualPipeline=2)),
    "deepseek-pp2-prediction-alone": (DEEPSEEK, 2, split(pipeline=2, pipelineLayout="Etttt|mL")),
    "deepseek-micro-batch-2": (DEEPSEEK, 1, {"training": {"microBatchSize": 2}}),
    "deepseek-recomputed": (DEEPSEEK, 1, recompute(granularity="full")),
    "deepseek-moe-recomputed": (DEEPSEEK, 1, recompute(granularity="selective", modules=["moe", "mlp"])),
    "deepseek-shared-recomputed": (
        DEEPSEEK,
        1,
        recompute(granularity="selective", modules=["shared_experts"]),
    ),
    "deepseek-v3-preset-tp2-pp2-ep4-dp2": (
        DEEPSEEK,
        8,
        TP2,
        split(pipeline=2, expert=4, expertTensor=1),
        recompute(granularity="selective"),
        OVERLAP,
        SHARED_OVERLAP,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_matches_the_single_rank(name, baseline, tmp_path):
    model, ranks, *changes = LAYOUTS[name]
    parallel, single = run(tmp_path, COMMON, model, *changes, ranks=ranks), baseline(COMMON, model)
    gap = difference(parallel, single)
    print(f"gap of {name}: {gap:.1e}")
    assert gap < TOLERANCE
    for loss in ("auxLoss", "zLoss", "mtpLoss"):
        assert parallel.column(loss) == pytest.approx(single.column(loss), abs=TOLERANCE)
