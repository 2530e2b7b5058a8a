"""Experts, latent attention and prediction layers give one rank's numbers at any layout. `-rP` shows gaps."""

import pytest

from kubetron.report import SavedCheckpoint
from tests.training.harness import difference, run
from tests.training.miniatures import DEEPSEEK, LATENT, MIXTRAL, QWEN, depth_for, moe, split
from tests.training.plain_loop import initial_model

TOLERANCE = 1e-4
COMMON = {"training": {"steps": 3}, "evaluation": {"everySteps": 2, "batches": 1}}
OVERLAP = {"communication": {"overlapGradReduce": True, "overlapParamGather": True}}
SHARED_OVERLAP = moe(sharedExpertOverlap=True)
TIED_PREDICTING = {
    "model": {"tiedEmbeddings": True, "mtp": {"layers": 2, "lossScale": 0.5}},
    "training": {"microBatchSize": 2},
}
PADDED = {"model": {"moe": {"experts": 4, "capacityFactor": 0.8, "padToCapacity": True}}}
BF16 = {"training": {"precision": "bf16"}}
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
    "deepseek-fsdp-ep2": (DEEPSEEK, 2, split(fsdp=True, expert=2)),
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
    shared = COMMON, model, depth_for(*changes)
    parallel, single = run(tmp_path, *shared, *changes, ranks=ranks), baseline(*shared)
    gap = difference(parallel, single)
    print(f"gap of {name}: {gap:.1e}")
    assert gap < TOLERANCE
    for loss in ("auxLoss", "zLoss", "mtpLoss"):
        assert parallel.column(loss) == pytest.approx(single.column(loss), abs=TOLERANCE)


def use_megatrons_down_projection(ctx):
    from kubetron_trainer.compat.layers import LatentAttention

    del LatentAttention._qkv_down_projection


def test_megatrons_own_latent_attention_would_lose_a_gradient_under_tp(baseline, tmp_path):
    """So `latent-tp2` above fails without the mend."""
    unmended = run(tmp_path, COMMON, LATENT, TP2, ranks=2, before=use_megatrons_down_projection)
    single = baseline(COMMON, LATENT)
    assert unmended.column("loss")[0] == pytest.approx(single.column("loss")[0], abs=1e-5)
    assert difference(unmended, single) > 10 * TOLERANCE


def test_a_capacity_drops_the_same_tokens_with_or_without_padding(baseline):
    dropping = baseline(COMMON, PADDED, moe(padToCapacity=False))
    assert difference(dropping, baseline(COMMON, PADDED)) < TOLERANCE
    assert difference(dropping, baseline(COMMON, moe(experts=4))) > 100 * TOLERANCE


def test_an_evaluation_moves_neither_the_expert_bias_nor_the_reported_losses(baseline):
    evaluated = baseline(COMMON, DEEPSEEK).metrics
    plain = baseline(COMMON, DEEPSEEK, {"evaluation": {"everySteps": 0}}).metrics
    assert [{name: line[name] for name in plain[0]} for line in evaluated] == plain


def router_buffers(ctx, channel):
    buffers = initial_model(ctx).named_buffers()
    return {(str(value.dtype), value.any().item()) for name, value in buffers if ".router." in name}


def test_the_expert_bias_and_its_counts_start_at_zero_and_stay_fp32_in_a_bf16_model(tmp_path):
    assert run(tmp_path, DEEPSEEK, BF16, work=router_buffers).results == [{("torch.float32", False)}]


def test_deepseek_resumes_exactly_in_bf16(tmp_path):
    changes = (COMMON, DEEPSEEK, BF16, split(expert=2), OVERLAP)
    assert run(tmp_path / "run", *changes, ranks=2, stop={0: 1}).results == [False, False]
    resumed = run(tmp_path / "run", *changes, ranks=2)
    assert resumed.told(SavedCheckpoint)[0].step == 1
    assert resumed.metrics == run(tmp_path / "unbroken", *changes, ranks=2).metrics


def test_deepseek_resumes_at_other_layouts(baseline, tmp_path):
    journey = [
        (2, [split(expert=2)]),
        (2, [TP2, split(expertTensor=1)]),
        (2, [split(pipeline=2)]),
        (2, [split(expertTensor=2)]),
        (1, []),
    ]
    for steps, (ranks, changes) in enumerate(journey, 1):
        resumed = run(tmp_path, DEEPSEEK, *changes, {"training": {"steps": steps}}, ranks=ranks)
    assert resumed.told(SavedCheckpoint)[0].step == 4
    assert difference(resumed, baseline(DEEPSEEK, {"training": {"steps": 5}})) < TOLERANCE
