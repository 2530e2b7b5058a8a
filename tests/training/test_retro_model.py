"""What RETRO computes: what each token may depend on, and the same numbers as a plain implementation."""

import pytest

from kubetron.planning.parameters import total_parameters
from tests.training.harness import recipe_of, run
from tests.training.miniatures import RETRO, retro
from tests.training.plain_loop import initial_model, initial_weights, train_plainly

CHUNK, LENGTH = 4, 16
INPUTS = ("tokens", "neighbors", "neighbor_mask")
LLAMA_LIKE = {"model": {"norm": "rmsnorm", "activation": "swiglu", "kvHeads": 2, "tiedEmbeddings": False}}
SHAPES = {
    "usual": [RETRO],
    "llama-like": [RETRO, LLAMA_LIKE, retro(neighbors=3, rotaryDim=32, decoderCrossAttention=[0, 2])],
    "one-chunk": [RETRO, retro(chunkSize=LENGTH, neighbors=1, encoderCrossAttention=[])],
}


def dependencies(ctx, channel):
    """For each change to the first of two sequences, the places in both whose logits move at all."""
    import torch

    torch.manual_seed(0)
    model = initial_model(ctx).eval()
    tokens, neighbors = torch.randint(199, (2, LENGTH)), torch.randint(199, (2, 4, 2, 2 * CHUNK))
    is_text = torch.ones_like(neighbors, dtype=torch.bool)
    is_text[0, 1, 0, 5:] = is_text[0, 2, 1] = False

    @torch.no_grad()
    def moved(*changed):
        before, after = model(tokens, neighbors, is_text, None), model(*changed, None)
        assert after.isfinite().all()
        return (before != after).any(-1).flatten().nonzero()[:, 0].tolist()

    def raised(ids, *at):
        ids = ids.clone()
        ids[0, *at] += 1
        return ids

    def without(chunk):
        return is_text & (torch.arange(8).view(2, 4, 1, 1) != chunk)

    return {
        "token": [moved(raised(tokens, at), neighbors, is_text) for at in range(LENGTH)],
        "neighbor": [moved(tokens, raised(neighbors, chunk, 0, 0), is_text) for chunk in range(4)],
        "continuation": moved(tokens, raised(neighbors, 0, 1, -1), is_text),
        "missing": [moved(tokens, neighbors, without(chunk)) for chunk in range(4)],
        "padding": [moved(tokens, neighbors.where(is_text, filler), is_text) for filler in (7, -1, 10**6)],
    }


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    return run(tmp_path_factory.mktemp("retro"), RETRO, work=dependencies).results[0]


def test_a_token_moves_its_own_logits_and_all_later_ones_and_no_others(moved):
    assert moved["token"] == [list(range(at, LENGTH)) for at in range(LENGTH)]


def test_a_chunks_neighbors_count_from_its_last_token_and_not_before(moved):
    from_its_end = [list(range(last, LENGTH)) for last in (3, 7, 11, 15)]
    assert moved["neighbor"] == moved["missing"] == from_its_end
    assert moved["continuation"] == from_its_end[0]


def test_what_padding_and_missing_neighbors_hold_moves_nothing(moved):
    assert moved["padding"] == [[], [], []]


def gradients_with_no_neighbors(ctx, channel):
    import torch

    model, tokens = initial_model(ctx), torch.arange(LENGTH)[None]
    nothing = torch.zeros(1, 4, 2, 2 * CHUNK, dtype=torch.long)
    losses = model(tokens, nothing, nothing.bool(), tokens)
    losses.mean().backward()
    sizes = {name: weight.main_grad.norm().item() for name, weight in model.named_parameters()}
    return losses.mean().item(), sizes


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_with_no_neighbors_at_all_the_decoder_alone_learns(precision, tmp_path):
    changes = {"training": {"precision": precision}}
    ((loss, sizes),) = run(tmp_path, RETRO, changes, work=gradients_with_no_neighbors).results
    assert 3 < loss < 7
    for name, size in sizes.items():
        is_decoders = name.removeprefix("module.").startswith(("decoder.", "embedding."))
        assert 0 < size < 100 if is_decoders else size == 0, name


def train_reference(ctx, channel):
    import torch

    from kubetron_trainer.data_formats import mock_splits
    from tests.training.retro_reference import PlainRetro

    recipe = ctx.recipe
    plain, samples = PlainRetro(recipe.model, initial_weights(ctx)), mock_splits(recipe).train

    def losses_of(rows):
        batch = [samples[row] for row in rows]
        logits = torch.cat([plain.logits(*(sample[name] for name in INPUTS)) for sample in batch])
        return [torch.nn.functional.cross_entropy(logits, torch.cat([sample["labels"] for sample in batch]))]

    weights = plain.weights.values()
    lines = train_plainly(recipe, weights, losses_of)
    padding = (256 - recipe.model.vocab_size) * recipe.model.hidden_size * (2 - recipe.model.tied_embeddings)
    return lines, sum(weight.numel() for weight in weights) - padding


@pytest.mark.parametrize("shape", SHAPES)
def test_one_rank_matches_plain_torch_and_the_plans_count(shape, baseline, tmp_path):
    ((expected, parameters),) = run(tmp_path, *SHAPES[shape], work=train_reference).results
    pairs = zip(baseline(*SHAPES[shape]).metrics, expected, strict=True)
    gap = max(abs(ours[name] - theirs[name]) for ours, theirs in pairs for name in ("loss", "gradNorm"))
    print(f"gap to plain torch: {gap:.1e}")
    assert gap < 2e-5
    assert parameters == total_parameters(recipe_of(*SHAPES[shape]))
