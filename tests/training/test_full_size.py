"""Presets' models as Megatron builds it at full size, on the meta device."""

from functools import cache
from math import prod

import pytest

from kubetron.parallelism.grid import Grid
from kubetron.planning.parameters import total_parameters
from tests.training.harness import in_worker, recipe_of


def checkpoint_sizes(recipe):
    """The elements of each tensor of a checkpoint."""
    from kubetron_trainer.models.sharding import weights
    from tests.rehearsal.meta import as_rank, meta_chunks

    sizes = {}
    for rank in Grid.of(recipe).groups("pipeline")[0]:
        with as_rank(recipe, rank):
            for shard in (shard for weight in weights(meta_chunks(recipe)) for shard in weight.shards):
                rows = recipe.model.vocab_size if shard.allow_shape_mismatch else shard.global_shape[0]
                sizes[shard.key] = rows * prod(shard.global_shape[1:])
    return sizes


@cache
def built(name):
    recipe = recipe_of(base={"preset": name, "training": {"kernels": "torch"}})
    return recipe, in_worker(checkpoint_sizes, recipe)


def without_prediction_layers(sizes):
    return sum(size for key, size in sizes.items() if not key.startswith("mtp."))


@pytest.mark.parametrize(
    ("name", "published"),
    [("llama3_8b", 8_030_261_248), ("llama31_405b", 405_853_388_800), ("deepseek_v3", 671_026_419_200)],
)
def test_a_preset_builds_at_its_published_size(name, published):
    recipe, sizes = built(name)
    assert without_prediction_layers(sizes) == total_parameters(recipe) == published


LATENT_NORMS = {"input_layernorm.weight", "self_attention.linear_kv_up_proj.layer_norm_weight"}
DENSE_NORM, SPARSE_NORM = "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"
QKV_NORM = "self_attention.linear_qkv.layer_norm_weight"
QK_NORMS = {"self_attention.q_layernorm.weight", "self_attention.k_layernorm.weight"}
QUERY_NORM = "self_attention.linear_q_up_proj.layer_norm_weight"


@pytest.mark.parametrize(
    ("name", "layer", "norms"),
    [
        ("llama31_405b", "decoder.layers.", {QKV_NORM, DENSE_NORM}),
        ("qwen3_30b_a3b", "decoder.layers.", {QKV_NORM, *QK_NORMS, SPARSE_NORM}),
        ("deepseek_v2_lite", "decoder.layers.0.", {*LATENT_NORMS, DENSE_NORM}),
        ("deepseek_v3", "decoder.layers.3.", {*LATENT_NORMS, QUERY_NORM, SPARSE_NORM}),
        ("deepseek_v3", "mtp.layers.0.transformer_layer.", {*LATENT_NORMS, QUERY_NORM, SPARSE_NORM}),
    ],
)
def test_norms_are_saved_under_transformer_engines_keys(name, layer, norms):
    _, sizes = built(name)
    assert {key.removeprefix(layer) for key in sizes if key.startswith(layer) and "norm" in key} == norms
