"""The single-rank run against code that shares nothing with it: transformers' models and torch's AdamW."""

import math
from functools import partial

import pytest

from kubetron.recipe.merge import merge
from tests.training.harness import run
from tests.training.miniatures import DEEP, DEEPSEEK, MIXTRAL, QWEN, moe
from tests.training.plain_loop import initial_model, initial_weights, train_plainly
from tests.training.twins import twin

LLAMA_31 = {
    "model": {"rope": {"base": 500_000, "scaling": {"type": "llama3", "factor": 8}}, "normEpsilon": 1e-3},
    "training": {"steps": 6, "sequenceLength": 64},
    "optimizer": {"beta1": 0.8, "beta2": 0.9, "epsilon": 1e-6, "weightDecay": 0.5, "clipGrad": 0.7},
    "schedule": {"warmupSteps": 2, "decaySteps": 5, "minLrRatio": 0.2},
}
FROM_32_TOKENS = merge(LLAMA_31, {"model": {"rope": {"scaling": {"originalContext": 32}}}})
TIED_UNCLIPPED = {"model": {"tiedEmbeddings": True}, "optimizer": {"clipGrad": 0}}


def logit_gap(ctx, channel):
    import torch

    ours, model = initial_model(ctx).eval(), ctx.recipe.model
    torch.manual_seed(0)
    tokens = torch.randint(model.vocab_size, (2, 96))
    with torch.no_grad():
        for value in ours.state_dict().values():
            if value is not None and value.ndim == 1:  # norms and the expert bias all start alike
                value += torch.randn_like(value) / 5
        theirs = twin(model, ours.state_dict())
        return (ours(tokens, None, None)[..., : model.vocab_size] - theirs(tokens).logits).abs().max().item()


UNPREDICTING = {"model": {"mtp": {"layers": 0}}}
TWINS = {
    "llama": [LLAMA_31],
    "qwen3": [QWEN],
    "qwen3-moe": [QWEN, moe(experts=8, topK=3, ffnHiddenSize=12)],
    "qwen3-moe-softmax-first": [QWEN, moe(experts=8, topK=3, preSoftmax=True)],
    "mixtral": [MIXTRAL],
    "deepseek-v3": [DEEPSEEK, UNPREDICTING],
    "deepseek-whole-queries-no-yarn": [
        DEEPSEEK,
        UNPREDICTING,
        {"model": {"mla": {"qRank": 0}, "rope": {"scaling": {"type": "none"}}}},
    ],
}


@pytest.mark.parametrize("name", TWINS)
def test_a_model_gives_the_logits_of_transformers(name, tmp_path):
    (gap,) = run(tmp_path, *TWINS[name], work=logit_gap).results
    print(f"gap to the logits of {name}: {gap:.1e}")
    assert gap < 2e-5


def train_reference(ctx, channel, stages=1):
    import torch

    from kubetron_trainer.data_formats import mock_splits

    recipe = ctx.recipe
    llama, samples = twin(recipe.model, initial_weights(ctx)), mock_splits(recipe).train

    def losses_of(rows):
        tokens, labels = (torch.stack([samples[row][name] for row in rows]) for name in ("tokens", "labels"))
        return [torch.nn.functional.cross_entropy(llama(tokens).logits.flatten(0, 1), labels.flatten())]

    return train_plainly(recipe, llama.parameters(), losses_of, stages)


def test_a_stage_with_the_optimizer_goes_on_as_one_adam_does_also_after_its_own_resume(tmp_path):
    expected = run(tmp_path / "reference", work=partial(train_reference, stages=2)).results[0][4:]
    origin = {"initFrom": {"checkpoint": str(run(tmp_path / "first").folder), "load": "optimizer"}}
    run(tmp_path / "second", origin, stop={0: 1})
    second = run(tmp_path / "second", origin)
    assert second.column("tokens") == [64, 128, 192, 256]
    for name in ("loss", "gradNorm", "lr"):
        assert second.column(name) == pytest.approx([line[name] for line in expected], rel=1e-4)


@pytest.mark.parametrize(
    "changes",
    [LLAMA_31, FROM_32_TOKENS, TIED_UNCLIPPED],
    ids=["llama-3.1", "original-context", "tied-unclipped"],
)
def test_the_single_rank_matches_transformers(changes, baseline, tmp_path):
    (expected,) = run(tmp_path, changes, work=train_reference).results
    pairs = list(zip(baseline(changes).metrics, expected, strict=True))
    gap = max(abs(ours[name] - theirs[name]) for ours, theirs in pairs for name in ("loss", "gradNorm"))
    print(f"gap to transformers: {gap:.1e}")
    assert gap < 2e-5
    assert [ours["lr"] for ours, _ in pairs] == pytest.approx([theirs["lr"] for theirs in expected])


def test_that_comparison_would_notice_a_lost_rope_scaling(baseline):
    unscaled = baseline(LLAMA_31, {"model": {"rope": {"scaling": {"type": "none"}}}})
    assert unscaled.column("gradNorm") != pytest.approx(baseline(LLAMA_31).column("gradNorm"), abs=1e-4)


def test_that_comparison_would_notice_an_ignored_original_context(baseline):
    shorter = baseline(FROM_32_TOKENS)
    assert shorter.column("gradNorm") != pytest.approx(baseline(LLAMA_31).column("gradNorm"), abs=1e-3)


def weight_spreads(ctx, channel):
    return {name: (weight.std().item(), weight.sum().item()) for name, weight in initial_weights(ctx).items()}


def test_initial_weights_have_the_asked_spread_scaled_down_on_residual_projections(tmp_path):
    (spreads,) = run(tmp_path, DEEP, {"model": {"vocabSize": 256}}, work=weight_spreads).results
    matrices = {name: spread for name, spread in spreads.items() if "layernorm" not in name}
    for name, (deviation, _) in matrices.items():
        is_residual = "linear_proj" in name or "linear_fc2" in name
        assert deviation == pytest.approx(0.1 / math.sqrt(2 * 4) if is_residual else 0.1, rel=0.1), name
    assert len(set(matrices.values())) == len(matrices) == 2 + 4 * 4
    assert {spread for name, spread in spreads.items() if name not in matrices} == {(0, 32)}
