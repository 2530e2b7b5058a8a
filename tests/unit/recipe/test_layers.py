"""The list of linear layers: their widths, and how parallelism splits them."""

from typing import get_args

import pytest

from kubetron.recipe import presets
from kubetron.recipe.layers import Sharding, linear_layers, lora_targets
from kubetron.recipe.schema.finetune import Target
from tests.support.recipes import recipe_of


def model_of(preset):
    return recipe_of({"preset": preset}).model


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        (
            "llama3_8b",
            {
                "linear_qkv": (4096, 4096 + 2 * 1024),
                "linear_proj": (4096, 4096),
                "linear_fc1": (4096, 2 * 14336),
                "linear_fc2": (14336, 4096),
            },
        ),
        (
            "deepseek_v3",
            {
                "linear_q_down_proj": (7168, 1536),
                "linear_q_up_proj": (1536, 24576),
                "linear_kv_down_proj": (7168, 576),
                "linear_kv_up_proj": (512, 32768),
                "linear_proj": (16384, 7168),
            },
        ),
    ],
)
def test_lora_targets_have_the_models_widths(preset, expected):
    targets = lora_targets(model_of(preset))
    assert {name: (shape.inputs, shape.outputs) for name, shape in targets.items()} == expected


def test_the_schema_offers_exactly_the_targets_that_models_have():
    found = {name for preset in presets.names() for name in lora_targets(model_of(preset))}
    assert found == set(get_args(Target.__value__))


def test_a_bias_is_split_only_with_the_outputs():
    fc1, fc2 = linear_layers(model_of("bert_110m")).mlp
    assert fc1.local_parameters(Sharding(tensor=4)) == 768 * 768 + 3072 // 4
    assert fc2.local_parameters(Sharding(tensor=4)) == 768 * 768 + 768


def test_experts_are_spread_by_ep_and_split_by_etp():
    _, fc2 = linear_layers(model_of("mixtral_8x7b")).routed_experts
    sharding = Sharding(tensor=8, expert=4, expert_tensor=2)
    assert fc2.local_widths(sharding) == (14336 / 2, 4096)
    assert fc2.local_parameters(sharding) == 2 * 7168 * 4096


@pytest.mark.parametrize(("splits_latent", "outputs"), [(False, 576), (True, 288)])
def test_the_kernels_decide_whether_a_down_projection_is_split(splits_latent, outputs):
    down = lora_targets(model_of("deepseek_v3"))["linear_kv_down_proj"]
    assert down.local_widths(Sharding(tensor=2, splits_latent=splits_latent)) == (7168, outputs)
