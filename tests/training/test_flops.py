"""The planner's model FLOPs against torch's count of the products that a training step really makes."""

import pytest

from kubetron.planning.time import model_flops
from tests.training.footprint import start_rank
from tests.training.harness import in_worker, recipe_of
from tests.training.miniatures import DEEPSEEK, RETRO

BASE = {"model": {"vocabSize": 256}, "training": {"globalBatchSize": 2, "microBatchSize": 2}}
# The changes, and how near the count must be.
CASES = {
    "llama": ({}, 0),
    "deepseek": (DEEPSEEK, 0),
    "bert": ({"model": {"family": "bert", "kvHeads": 4, "bert": {"maxPositions": 16}}}, 0),
    "retro": (RETRO, 0),
    # Nothing below the first layer's adapter needs a gradient.
    "lora": ({"model": {"layers": 8}, "peft": {"method": "lora", "rank": 4}}, 0.02),
}


def counted_flops(recipe):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    engine, batches = start_rank(recipe, 0)
    torch.compiler.set_stance("force_eager")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        engine.train(1, batches.starting_at(0))
    return counter.get_total_flops()


def masked_flops(recipe):
    """Attention in steps also computes the half of the scores that the causal mask hides."""
    model, length = recipe.model, recipe.training.sequence_length
    width = model.head_dim + (
        model.mla.rope_head_dim + model.mla.value_head_dim if model.mla.kv_rank else model.head_dim
    )
    scores = recipe.training.global_batch_size * model.attention_heads * length**2 / 2
    return 6 * scores * width * (model.layers + model.mtp.layers) * (model.family != "bert")


@pytest.mark.parametrize("case", CASES)
def test_the_model_flops_are_those_that_torch_counts(case):
    changes, tolerance = CASES[case]
    recipe = recipe_of(BASE, changes)
    expected = pytest.approx(in_worker(counted_flops, recipe), rel=tolerance, abs=0.5)
    assert model_flops(recipe) + masked_flops(recipe) == expected
