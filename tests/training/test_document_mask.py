"""`data.documentMask` against transformers on each document alone, and at each layout. `-rP` shows gaps."""

import json
import random
from itertools import groupby

import pytest

from tests.training.harness import EXPERTS, difference, in_worker, recipe_of, run
from tests.training.miniatures import DEEP, DEEPSEEK, LATENT, MIXTRAL, split
from tests.training.plain_loop import initial_weights, train_plainly
from tests.training.test_indexed import build_with_megatron, indexed
from tests.training.test_objective import predictor, token_losses
from tests.training.test_parity import EVALUATED, INTERLEAVED, OVERLAP, TOLERANCE, recompute
from tests.training.test_text import END, open_here, text
from tests.training.tuning import LORA
from tests.training.twins import twin, under

MASK = {"data": {"documentMask": True}}
UNMASKED = {"data": {"documentMask": False}}
PAIRS = {"training": {"microBatchSize": 2}}
PREDICTING = {"model": {"mtp": {"layers": 2, "lossScale": 0.5}}}
OWN_TOKENS = 5


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Another tool's file of sentences, with no end token. A token tells which document it is from."""
    draw, prefix = random.Random(0), tmp_path_factory.mktemp("corpus") / "sentences"
    documents = [
        [
            [number * OWN_TOKENS + draw.randrange(OWN_TOKENS) for _ in range(draw.choice([0, 1, 1, 3, 9]))]
            for _ in range(draw.randint(1, 4))
        ]
        for number in range(40)
    ]
    in_worker(build_with_megatron, prefix, documents, "uint16")
    return indexed(train=[{"path": str(prefix)}])


def train_on_each_document_alone(ctx, channel):
    import torch

    recipe, ours = ctx.recipe, initial_weights(ctx)
    model, samples = recipe.model, open_here(recipe, ctx.run_dir.path).train
    main = twin(model, ours)
    predictors = [predictor(model, under(f"mtp.layers.{k}.", ours)) for k in range(model.mtp.layers)]

    def losses_of(rows):
        firsts, further = [], torch.zeros(())
        for sample in map(samples.__getitem__, rows):
            lengths = [len(list(each)) for _, each in groupby((sample["tokens"] // OWN_TOKENS).tolist())]
            columns = (sample[name][None].split(lengths, 1) for name in ("tokens", "labels"))
            for tokens, labels in zip(*columns, strict=True):
                firsts.append(
                    torch.nn.functional.cross_entropy(main(tokens).logits[0], labels[0], reduction="none")
                )
                if usable := predictors[: tokens.numel() - 1]:
                    further = further + token_losses(main, usable, tokens, labels)[1].sum()
        first = torch.cat(firsts)
        return [first.mean(), model.mtp.loss_scale * further / len(first) / max(1, model.mtp.layers)]

    return train_plainly(recipe, torch.nn.ModuleList([main, *predictors]).parameters(), losses_of)


def gap_to(expected, ours):
    pairs = zip(ours.metrics, expected, strict=True)
    return max(abs(line[name] - theirs[name]) for line, theirs in pairs for name in ("loss", "gradNorm"))


@pytest.mark.parametrize(
    "model",
    [
        pytest.param([PREDICTING], id="llama-mtp"),
        pytest.param([], id="llama", marks=pytest.mark.long),
        pytest.param([LATENT, {"model": {"normEpsilon": 1e-6}}], id="latent", marks=pytest.mark.long),
    ],
)
def test_a_masked_run_trains_as_transformers_does_on_each_document_alone(model, corpus, tmp_path):
    changes = (corpus, PAIRS, *model)
    (expected,) = run(tmp_path / "theirs", *changes, work=train_on_each_document_alone).results
    gap = gap_to(expected, run(tmp_path / "masked", *changes, MASK))
    control = gap_to(expected, run(tmp_path / "unmasked", *changes))
    print(f"gap to each document alone: {gap:.1e}, and with no mask: {control:.1e}")
    assert gap < 2e-5
    assert control > 1e-2


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


SHORT_LAYOUTS = {
    "cp2-mtp-recomputed": ([DEEP, PREDICTING], 2, [split(context=2), PAIRS, recompute(granularity="full")]),
    "pp3": ([DEEP, PREDICTING], 3, [split(pipeline=3)]),
}
LONG_LAYOUTS = {
    "micro-batch-4": ([], 1, [{"training": {"microBatchSize": 4}}]),
    "tp2": ([], 2, [split(tensor=2), PAIRS]),
    "tp4-sp-over-2-kv-heads": ([], 4, [split(tensor=4, sequence=True), PAIRS]),
    "cp4": ([], 4, [split(context=4), PAIRS, recompute(granularity="selective")]),
    "dp2-overlap": ([], 2, [OVERLAP]),
    "fsdp2-cp2": ([], 4, [split(fsdp=True, context=2), PAIRS]),
    "pp2-vp2": ([DEEP], 2, [INTERLEAVED, PAIRS]),
    "tp2-sp-pp2-vp2-cp2": ([DEEP], 8, [INTERLEAVED, split(tensor=2, sequence=True, context=2), OVERLAP]),
    "experts-ep2-cp2": ([EXPERTS], 2, [split(expert=2, context=2), PAIRS]),
    "mixtral-ep2": ([MIXTRAL], 2, [split(expert=2)]),
    "latent-cp2": ([LATENT], 2, [split(context=2), PAIRS, recompute(granularity="selective")]),
    "deepseek-tp2-cp2-ep2": ([DEEPSEEK], 4, [split(tensor=2, context=2, expert=2, expertTensor=1), PAIRS]),
    "lora-tp2-sp-cp2": ([LORA], 4, [split(tensor=2, sequence=True, context=2), PAIRS]),
    "lora-pp2-recomputed": ([LORA], 2, [split(pipeline=2), recompute(granularity="full")]),
}


@pytest.mark.parametrize("name", [*SHORT_LAYOUTS, *map(long, LONG_LAYOUTS)])
def test_a_masked_layout_matches_the_single_rank(name, baseline, tmp_path):
    model, ranks, layout = (SHORT_LAYOUTS | LONG_LAYOUTS)[name]
    common = (EVALUATED, MASK, *model)
    gap = difference(run(tmp_path, *common, *layout, ranks=ranks), baseline(*common))
    print(f"gap of {name}: {gap:.1e}")
    assert gap < TOLERANCE


def test_the_mask_reaches_training_and_evaluation_on_mock_data(baseline):
    masked, plain = baseline(EVALUATED, MASK, DEEP, PREDICTING), baseline(EVALUATED, DEEP, PREDICTING)
    for name in ("gradNorm", "validationLoss"):
        assert abs(masked.metrics[1][name] - plain.metrics[1][name]) > 10 * TOLERANCE


def read(recipes, folder):
    """For each recipe: its order's digest, its first samples, and its warnings."""
    found = []
    for splits in (open_here(recipe, folder) for recipe in recipes):
        samples = [{name: row.tolist() for name, row in splits.train[index].items()} for index in range(12)]
        found.append((splits.order, samples, splits.warnings))
    return found


def test_documents_are_the_records_whatever_ends_them_and_no_sample_changes(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text(
        "".join(
            json.dumps({"text": letter * (1 + n)}) + "\n" for n, letter in enumerate("abcdefghijklmnopqrst")
        )
    )
    unended = {"data": {"tokenizer": {"documentEnd": "none"}}}
    whole = text(file, split=[1, 0, 0]) | {"evaluation": {"everySteps": 0}}
    kinds = [[], [whole], [whole, unended]]
    recipes = [recipe_of(*kind, mask) for kind in kinds for mask in (MASK, UNMASKED)]
    found = in_worker(read, recipes, tmp_path)
    starts = []
    for (order, masked, warnings), (plain_order, plain, _) in zip(found[::2], found[1::2], strict=True):
        starts.append([(each["tokens"], [at == 0 for at in each.pop("position_ids")]) for each in masked])
        assert (order, masked, warnings) == (plain_order, plain, ())
    mock, ended, bare = starts
    assert 3 < sum(sum(is_start[1:]) for _, is_start in mock) / len(mock) < 5
    for tokens, is_start in ended:
        assert is_start == [True] + [token == END for token in tokens[:-1]]
    for tokens, is_start in bare:
        assert is_start == [True] + [tokens[at] != tokens[at - 1] for at in range(1, len(tokens))]


def test_a_source_that_is_one_document_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("one long text " * 40)
    ((_, _, (warning,)),) = in_worker(read, [recipe_of(text(tmp_path / "a.txt"), MASK)], tmp_path)
    assert "a.txt is a single document" in warning


@pytest.mark.long
def test_a_resumed_run_that_gains_the_mask_keeps_its_place_in_the_data(corpus, tmp_path):
    still = (corpus, {"optimizer": {"lr": 1e-12, "weightDecay": 0}})
    run(tmp_path / "a", *still, stop={0: 2})
    resumed, masked = run(tmp_path / "a", *still, MASK), run(tmp_path / "b", *still, MASK)
    assert resumed.column("loss")[2:] == pytest.approx(masked.column("loss")[2:], abs=1e-6)
    assert resumed.column("loss")[:2] != pytest.approx(masked.column("loss")[:2], abs=1e-3)
    assert not [warning for warning in resumed.channels[0].warnings if "order" in warning]


def warnings_on_resuming(recipes, folder):
    from kubetron_trainer.checkpoints.compatibility import initial_state, resume_warnings

    saved, initial = (initial_state(recipe, open_here(recipe, folder)) for recipe in recipes)
    return list(resume_warnings(recipes[1], saved, initial))


def test_validation_losses_with_and_without_the_mask_are_not_compared(tmp_path):
    (warning,) = in_worker(warnings_on_resuming, [recipe_of(EVALUATED), recipe_of(EVALUATED, MASK)], tmp_path)
    assert warning.startswith("evaluation has another data.documentMask after step 0")
