"""What can be known of a GPU recipe without a GPU: the configuration that reaches Megatron."""

from unittest.mock import patch

import pytest

from tests.training.harness import RankError, in_worker, recipe_of
from tests.training.miniatures import moe


def preset(name, *changes):
    return recipe_of(*changes, base={"preset": name})


def configure(recipe, has_transformer_engine):
    from megatron.core.extensions import transformer_engine
    from megatron.core.models.common.embeddings import rope_utils

    from kubetron_trainer.kernels.select import choose_kernels
    from kubetron_trainer.models.build import ddp_config
    from kubetron_trainer.models.config import transformer_config
    from kubetron_trainer.training.optimizer import optimizer_config

    if has_transformer_engine:  # a configuration only asks whether these are there
        patch.object(transformer_engine, "HAVE_TE", True).start()
        patch.object(rope_utils, "fused_apply_rotary_pos_emb", object()).start()
    warnings = []
    kernels, recipe = choose_kernels(recipe, warnings.append)
    config = transformer_config(recipe, kernels)
    fields = vars(optimizer_config(recipe)) | vars(ddp_config(recipe)) | vars(config)
    plain = int | float | str | list
    return {name: value for name, value in fields.items() if isinstance(value, plain)}, warnings


def test_405b_reaches_megatron_with_transformer_engine_and_its_fusions():
    fields, warnings = in_worker(configure, preset("llama31_405b"), True)
    expected = {
        "transformer_impl": "transformer_engine",
        "bf16": True,
        "apply_rope_fusion": True,
        "bias_activation_fusion": True,
        "cross_entropy_loss_fusion": False,  # the loss is kernels/cross_entropy.py's
        "gradient_accumulation_fusion": False,  # Apex is not here
        "tensor_model_parallel_size": 8,
        "sequence_parallel": True,
        "context_parallel_size": 4,
        "virtual_pipeline_model_parallel_size": 2,
        "batch_p2p_comm": False,
        "overlap_p2p_comm": True,
        "use_distributed_optimizer": True,
        "grad_reduce_in_fp32": True,
        "overlap_grad_reduce": True,
        "overlap_param_gather": True,
        "adam_eps": 1e-5,
    }
    assert {name: fields[name] for name in expected} == expected
    assert warnings == []


def test_megatrons_fused_loss_can_be_asked_for():
    asked = {"megatron": {"transformer": {"cross_entropy_loss_fusion": True}}}
    fields, _ = in_worker(configure, preset("llama3_8b", asked), True)
    assert (fields["cross_entropy_loss_fusion"], fields["cross_entropy_fusion_impl"]) == (True, "native")


@pytest.mark.parametrize(
    ("kernels", "is_installed", "warns"), [("auto", False, True), ("torch", True, False)]
)
def test_a_gpu_run_on_torch_kernels_is_warned_unless_it_asked_for_them(kernels, is_installed, warns):
    recipe = preset("llama3_8b", {"training": {"kernels": kernels}})
    fields, warnings = in_worker(configure, recipe, is_installed)
    assert fields["transformer_impl"] == "local"
    assert ["no Transformer Engine" in warning for warning in warnings] == [True] * warns


def configure_with_expert_kernels(recipe, has_deepep):
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer.moe import moe_utils

    from kubetron_trainer.kernels import transformer_engine

    for name in dir(moe_utils):
        if name.startswith("fused_"):
            patch.object(moe_utils, name, object()).start()
    # It would import Transformer Engine's Adam.
    patch.object(OptimizerConfig, "__post_init__", lambda self: None).start()
    patch.object(transformer_engine, "find_spec", {"deep_ep": has_deepep}.get).start()
    return configure(recipe, True)


def test_deepseek_v3s_speed_options_reach_megatron():
    modules = {"training": {"recompute": {"modules": ["moe_act", "mla_up_proj"]}}}
    recipe = preset("deepseek_v3", moe(dispatcher="flex"), modules)
    fields, warnings = in_worker(configure_with_expert_kernels, recipe, True)
    expected = {
        "moe_grouped_gemm": True,
        "moe_permute_fusion": True,
        "moe_shared_expert_overlap": True,
        "moe_token_dispatcher_type": "flex",
        "recompute_modules": ["moe_act", "mla_up_proj"],
        "apply_rope_fusion": False,
        "expert_model_parallel_size": 64,
        "expert_tensor_parallel_size": 1,
    }
    assert {name: fields[name] for name in expected} == expected
    assert warnings == []


def test_the_flex_dispatcher_is_refused_in_an_image_without_deepep():
    with pytest.raises(RankError, match="the image has no DeepEP"):
        in_worker(configure_with_expert_kernels, preset("qwen3_30b_a3b", moe(dispatcher="flex")), False)


def last_mock_batch(recipe):
    from kubetron_trainer.data_formats import mock_splits

    samples, size = mock_splits(recipe).train, recipe.training.global_batch_size
    tokens = [samples[recipe.training.steps * size - row - 1]["tokens"] for row in range(size)]
    return {len(row) for row in tokens}, max(row.max().item() for row in tokens)


def test_mock_data_reaches_a_presets_last_step_and_last_token():
    assert in_worker(last_mock_batch, preset("llama31_405b")) == ({8192}, 128_255)
