"""Megatron FSDP around Transformer Engine's layers, with their tensors on the CPU."""

import pytest
import torch

from kubetron.recipe.merge import merge
from kubetron_trainer.kernels.select import choose_kernels
from kubetron_trainer.training.engine import Engine
from tests.support.recipes import recipe_of
from tests.te.exchange import MODELS, SHRUNKEN
from tests.te.ranks import rank_of


def first_weights(model, precision, *, fsdp):
    changes = {"parallelism": {"fsdp": fsdp}, "training": {"precision": precision}}
    kernels, recipe = choose_kernels(recipe_of(merge(merge(MODELS[model], SHRUNKEN), changes)), print)
    with rank_of(recipe):
        (chunk,) = Engine(recipe, kernels, torch.device("cpu")).chunks
        assert chunk.config.disable_parameter_transpose_cache == fsdp
        held = (values for _, values, _ in chunk.ranges()) if fsdp else chunk.parameters()
        return torch.cat([values.detach().flatten() for values in held]).sort().values


@pytest.mark.parametrize(("model", "precision"), [("llama", "bf16"), ("qwen3-moe", "fp8")])
def test_sharded_layers_start_from_the_same_weights(model, precision):
    assert torch.equal(
        first_weights(model, precision, fsdp=True), first_weights(model, precision, fsdp=False)
    )
