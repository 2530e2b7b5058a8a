"""The same recipe gives the same numbers at every layout. `-rP` shows the gaps."""

from unittest.mock import patch

import pytest

from kubetron.rules import check
from tests.training.harness import difference, recipe_of, run
from tests.training.miniatures import DEEP, depth_for, split

TOLERANCE = 1e-4
EVALUATED = {"evaluation": {"everySteps": 2, "batches": 2}}
OVERLAP = {"communication": {"overlapGradReduce": True, "overlapParamGather": True}}
INTERLEAVED = {"parallelism": {"pipeline": 2, "virtualPipeline": 2}}
TIED = {"model": {"tiedEmbeddings": True}}
BF16 = {"training": {"precision": "bf16"}}


def recompute(**settings):
    return {"training": {"recompute": settings}}


LAYOUTS = {
    "tp2": (2, split(tensor=2)),
    "tp2-sp": (2, split(tensor=2, sequence=True)),
    "tp4-over-2-kv-heads": (4, split(tensor=4, sequence=True)),
    "pp2": (2, split(pipeline=2)),
    "pp2-vp2": (2, INTERLEAVED),
    "pp4-ends-without-layers": (4, split(pipeline=4, pipelineLayout="E|ttt|t|L")),
    "pp3-empty-rank": (3, split(pipeline=3, pipelineLayout="Ett||ttL")),
    "cp2": (2, split(context=2)),
    "cp4": (4, split(context=4)),
    "dp2": (2,),
    "dp2-plain-optimizer": (2, {"optimizer": {"distributed": False}}),
    "dp2-overlap": (2, OVERLAP),
    "dp2-pp2-vp2-overlap": (4, INTERLEAVED, OVERLAP),
    "dp2-pp2-vp2-aligned-gather": (4, INTERLEAVED, OVERLAP, {"communication": {"alignParamGather": True}}),
    "micro-batch-4": (1, {"training": {"microBatchSize": 4}}),
    "tp2-sp-pp2-vp2-cp2-overlap": (8, INTERLEAVED, split(tensor=2, sequence=True, context=2), OVERLAP),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_matches_the_single_rank(name, baseline, tmp_path):
    ranks, *changes = LAYOUTS[name]
    depth = depth_for(*changes)
    parallel = run(tmp_path, EVALUATED, depth, *changes, ranks=ranks)
    gap = difference(parallel, baseline(EVALUATED, depth))
    print(f"gap of {name}: {gap:.1e}")
    assert gap < TOLERANCE
    assert parallel.results == [True] * ranks


@pytest.mark.parametrize(("ranks", "changes"), [(2, [split(pipeline=2)]), (4, [INTERLEAVED, OVERLAP])])
def test_tied_embeddings_stay_tied_across_a_pipeline(ranks, changes, baseline, tmp_path):
    assert difference(run(tmp_path, DEEP, TIED, *changes, ranks=ranks), baseline(DEEP, TIED)) < TOLERANCE


def test_layernorm_and_gelu_match_under_sequence_parallelism(baseline, tmp_path):
    classic = {"model": {"norm": "layernorm", "activation": "gelu", "headDim": 16}}
    parallel = run(tmp_path, classic, split(tensor=2, sequence=True), ranks=2)
    assert difference(parallel, baseline(classic)) < TOLERANCE
    assert difference(parallel, baseline()) > 100 * TOLERANCE


def shrink_tiles(ctx):
    from kubetron_trainer.models import initialize

    patch.object(initialize, "TILE", 10).start()


def test_initial_weights_match_where_shards_cut_through_tiles(tmp_path):
    whole = run(tmp_path / "whole", before=shrink_tiles)
    cut = run(tmp_path / "cut", split(tensor=2), ranks=2, before=shrink_tiles)
    assert difference(cut, whole) < TOLERANCE


def test_another_seed_gives_another_run(baseline, tmp_path):
    assert difference(run(tmp_path, {"training": {"seed": 7}}), baseline()) > 100 * TOLERANCE


@pytest.mark.parametrize(
    "settings",
    [
        recompute(granularity="selective"),
        recompute(granularity="selective", modules=["mlp"]),
        recompute(granularity="full", layers=3),
        recompute(granularity="full", method="block", layers=1),
    ],
    ids=["attention", "mlp", "uniform", "block"],
)
def test_recomputing_changes_nothing_even_with_dropout(settings, baseline, tmp_path):
    dropout = {"model": {"hiddenDropout": 0.1, "attentionDropout": 0.1}}
    assert difference(run(tmp_path, DEEP, dropout, settings), baseline(DEEP, dropout)) < 1e-6
    assert difference(baseline(DEEP, dropout), baseline(DEEP)) > 100 * TOLERANCE


@pytest.mark.parametrize(
    "changes",
    [[split(tensor=2, sequence=True)], [OVERLAP, {"communication": {"gradReduceInFp32": False}}]],
    ids=["tp2-sp", "dp2-bf16-gradients"],
)
def test_bf16_follows_fp32_to_its_own_precision(changes, baseline, tmp_path):
    gentle = {"optimizer": {"lr": 1e-3}}  # at 0.01, fp32 itself drifts 7% from weights rounded once
    rounded, exact = run(tmp_path, BF16, gentle, *changes, ranks=2), baseline(gentle)
    assert rounded.column("loss") == pytest.approx(exact.column("loss"), rel=2**-9)
    assert rounded.column("gradNorm") == pytest.approx(exact.column("gradNorm"), rel=2**-6)
    assert rounded.column("loss") != pytest.approx(exact.column("loss"), abs=1e-5)


def test_a_module_that_the_kernels_cannot_recompute_is_kept_with_one_warning(baseline, tmp_path):
    settings = recompute(granularity="selective", modules=["layernorm"])
    (warning,) = check(recipe_of(settings))
    assert warning.is_warning
    assert "recomputation of layernorm" in warning.message
    kept = run(tmp_path, settings)
    assert kept.channels[0].warnings == []
    assert kept.metrics == baseline().metrics


def batch_pipeline_sends(ctx):
    from kubetron_trainer.models import config

    ours, batched = config._parallelism, {"batch_p2p_comm": True, "overlap_p2p_comm": False}
    patch.object(config, "_parallelism", lambda recipe: ours(recipe) | batched).start()


def test_batched_sends_would_spoil_an_interleaved_pipeline(baseline, tmp_path):
    """So `pp2-vp2` above fails without the setting that turns them off."""
    batched = run(tmp_path, DEEP, INTERLEAVED, ranks=2, before=batch_pipeline_sends)
    assert difference(batched, baseline(DEEP)) > 0.1
