"""What can be known of a GPU recipe without a GPU: its configuration, and its model on the meta device."""

import pytest

from tests.training.harness import in_worker, recipe_of


def preset(name, *changes):
    return recipe_of(*changes, base={"preset": name})


def configure(recipe, has_transformer_engine):
    from megatron.core.extensions import transformer_engine
    from megatron.core.models.common.embeddings import rope_utils

    from kubetron_trainer.kernels.choice import choose_kernels
    from kubetron_trainer.models.build import ddp_config
    from kubetron_trainer.models.config import transformer_config
    from kubetron_trainer.training.optimizer import optimizer_config

    if has_transformer_engine:  # a configuration only asks whether these are there
        transformer_engine.HAVE_TE = True
        rope_utils.fused_apply_rotary_pos_emb = object()
    warnings = []
    config = transformer_config(recipe, choose_kernels(recipe, warnings.append))
    fields = vars(optimizer_config(recipe)) | vars(ddp_config(recipe)) | vars(config)
    return {name: value for name, value in fields.items() if isinstance(value, int | float | str)}, warnings


def test_405b_reaches_megatron_with_transformer_engine_and_its_fusions():
    fields, warnings = in_worker(configure, preset("llama31_405b"), True)
    expected = {
        "transformer_impl": "transformer_engine",
        "bf16": True,
        "apply_rope_fusion": True,
        "bias_activation_fusion": True,
        "cross_entropy_loss_fusion": True,
        "cross_entropy_fusion_impl": "native",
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


def test_fp32_does_without_the_fusion_that_rounds_to_bf16():
    fields, _ = in_worker(configure, preset("llama3_8b", {"training": {"precision": "fp32"}}), True)
    assert not fields["cross_entropy_loss_fusion"]


@pytest.mark.parametrize(
    ("kernels", "is_installed", "warns"), [("auto", False, True), ("torch", True, False)]
)
def test_a_gpu_run_on_torch_kernels_is_warned_unless_it_asked_for_them(kernels, is_installed, warns):
    recipe = preset("llama3_8b", {"training": {"kernels": kernels}})
    fields, warnings = in_worker(configure, recipe, is_installed)
    assert fields["transformer_impl"] == "local"
    assert ["no Transformer Engine" in warning for warning in warnings] == [True] * warns


def count_parameters(recipe):
    """The elements of each tensor of a checkpoint, and the layers of each chunk, over all pipeline ranks."""
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from kubetron.parallelism.grid import Grid
    from kubetron_trainer.kernels.plain_torch import TorchKernels
    from kubetron_trainer.models.build import bare_chunks
    from kubetron_trainer.models.config import transformer_config
    from kubetron_trainer.models.shards import weights
    from kubetron_trainer.training.world import make_groups

    grid, kernels, sizes, layers = Grid.of(recipe), TorchKernels(), {}, []
    torch.cuda.current_device = lambda: torch.device("meta")
    for rank in range(0, grid.world, grid.world // grid.pipeline):
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=grid.world)
        make_groups(grid)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        with torch.device("meta"):
            chunks = bare_chunks(recipe, transformer_config(recipe, kernels), kernels)
        layers += [len(chunk.decoder.layers) for chunk in chunks]
        for shard in (shard for weight in weights(chunks) for shard in weight.shards):
            rows = recipe.model.vocab_size if shard.allow_shape_mismatch else shard.global_shape[0]
            sizes[shard.key] = rows * torch.Size(shard.global_shape[1:]).numel()
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()
    return sizes, layers


@pytest.mark.parametrize(
    ("name", "published"), [("llama3_8b", 8_030_261_248), ("llama31_405b", 405_853_388_800)]
)
def test_a_preset_builds_at_full_size_under_transformer_engines_checkpoint_keys(name, published):
    recipe = preset(name)
    sizes, layers = in_worker(count_parameters, recipe)
    assert sum(sizes.values()) == published
    assert sum(layers) == recipe.model.layers
    assert max(layers) - min(layers) <= 1
    assert {key.removeprefix("decoder.layers.") for key in sizes} == {
        "embedding.word_embeddings.weight",
        "self_attention.linear_qkv.layer_norm_weight",
        "self_attention.linear_qkv.weight",
        "self_attention.linear_proj.weight",
        "mlp.linear_fc1.layer_norm_weight",
        "mlp.linear_fc1.weight",
        "mlp.linear_fc2.weight",
        "decoder.final_layernorm.weight",
        "output_layer.weight",
    }


def last_mock_batch(recipe):
    from kubetron_trainer.data.mock import mock_splits

    samples, size = mock_splits(recipe).train, recipe.training.global_batch_size
    tokens = [samples[recipe.training.steps * size - row - 1]["tokens"] for row in range(size)]
    return {len(row) for row in tokens}, max(row.max().item() for row in tokens)


def test_mock_data_reaches_a_presets_last_step_and_last_token():
    assert in_worker(last_mock_batch, preset("llama31_405b")) == ({8192}, 128_255)
