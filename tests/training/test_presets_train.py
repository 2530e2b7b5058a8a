"""A shrunken copy of each decoder's preset passes the rules on the CPU, and learns."""

import pytest

from kubetron.recipe import presets
from kubetron.recipe.merge import merge
from tests.support.recipes import recipe_of
from tests.training.harness import run_recipe

SMALL = {
    "resources": {"device": "cpu", "nodes": 1, "devicesPerNode": 1},
    "parallelism": {"tensor": 1, "pipeline": 1, "context": 1, "expert": 1},
    "model": {"hiddenSize": 32, "ffnHiddenSize": 48, "attentionHeads": 4, "headDim": 8, "vocabSize": 32},
    "training": {"steps": 10, "globalBatchSize": 4, "microBatchSize": 4, "sequenceLength": 32},
    "optimizer": {"lr": 0.02},
    "schedule": {"warmupSteps": 0},
    "evaluation": {"batches": 1, "testBatches": 1},
    "logging": {"everySteps": 1, "tensorboard": False},
}


def shrunken(spec):
    """Only sizes change. The router keeps its groups and its top-k, and every precision is the preset's."""
    full = recipe_of(spec).model
    model = {"layers": 2, "kvHeads": 4 if full.mla.kv_rank else 2}
    if moe := full.moe.experts and full.moe:
        model["moe"] = {
            "experts": min(moe.experts, 24),
            "ffnHiddenSize": 8,
            "sharedFfnHiddenSize": min(moe.shared_ffn_hidden_size, 16),
            "denseLayers": min(moe.dense_layers, 1),
        }
    if full.mla.kv_rank:
        model["mla"] = {"kvRank": 8, "qRank": min(full.mla.q_rank, 16), "ropeHeadDim": 4}
    return recipe_of(merge(merge(spec, SMALL), {"model": model}))


def architectures():
    """Presets that differ only in size, such as Llama 3 8B and 70B, shrink to the same model."""
    specs = {name: {"preset": name} for name in presets.names()}
    specs["mixtral_8x7b-performance"] = {"preset": "mixtral_8x7b", "variant": "performance"}
    distinct = {}
    for name, spec in specs.items():
        if recipe_of(spec).model.family == "gpt":
            recipe = shrunken(spec)
            distinct.setdefault(recipe.model.model_dump_json(), pytest.param(recipe, id=name))
    return list(distinct.values())


@pytest.mark.parametrize("recipe", architectures())
def test_a_shrunken_preset_learns_in_bf16(recipe, tmp_path):
    trained = run_recipe(tmp_path, recipe, ranks=1)
    first, *_, last = trained.column("loss")
    assert (recipe.training.precision, trained.results) == ("bf16", [True])
    assert last < first - 0.5
    assert ("auxLoss" in trained.metrics[0], "mtpLoss" in trained.metrics[0]) == (
        recipe.model.moe.experts > 0,
        recipe.model.mtp.layers > 0,
    )
