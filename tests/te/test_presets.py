"""Models and optimizers at full size, on the meta device."""

from contextlib import contextmanager

import pytest
import torch
from megatron.core.fp8_utils import get_fp8_context
from transformer_engine.common import recipe as te_recipes
from transformer_engine.pytorch import Linear
from transformer_engine.pytorch.module.base import TransformerEngineBaseModule
from transformer_engine.pytorch.optimizers import FusedAdam
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from kubetron.planning.parameters import rank_parameters, rank_trained_parameters
from kubetron.recipe import presets
from kubetron_trainer.checkpoints.state_dict import checkpointed_weights, model_shards, optimizer_shards
from kubetron_trainer.kernels.select import choose_kernels
from kubetron_trainer.training.engine import Engine
from tests.support.recipes import recipe_of
from tests.te.gpu import BLACKWELL, overlap_buffers
from tests.te.ranks import rank_of

SPLIT = {"parallelism": {"tensor": 2, "sequence": True, "pipeline": 2}}
HUGGING_FACE_BERT = {"preset": "bert_110m", "model": {"bert": {"style": "huggingface"}}}
# fp16's loss scale is read as the engine is built, and the meta device has no values.
RETRO = {"preset": "retro", "training": {"precision": "bf16"}}
TUNED = [
    ("llama31_405b", "lora", "default"),
    ("llama31_405b", "lora", "performance"),
    ("llama31_405b", "none", "performance"),
    ("llama32_1b", "lora", "default"),
    ("qwen3_30b_a3b", "lora", "default"),
    ("deepseek_v2_lite", "lora", "default"),
    ("deepseek_v3", "lora", "default"),
]
SPECS = {
    **{name: {"preset": name} for name in presets.names()},
    **{
        f"{name}-{variant}": {"preset": name, "variant": variant}
        for name in presets.names()
        for variant in presets.load(name).variants
    },
    **{
        f"{name}-{method}-{variant}": {
            "preset": name,
            "task": "finetune",
            "variant": variant,
            "peft": {"method": method},
        }
        for name, method, variant in TUNED
    },
    "retro": RETRO,
    "retro-split": RETRO | {"parallelism": {"tensor": 2, "sequence": True}},
    "bert_110m-split": {"preset": "bert_110m"} | SPLIT,
    "bert_110m-huggingface": HUGGING_FACE_BERT,
    "bert_110m-huggingface-split": HUGGING_FACE_BERT | SPLIT,
}
ENDS = [
    pytest.param(recipe, rank, id=f"{name}-rank{rank}")
    for name, recipe in zip(SPECS, map(recipe_of, SPECS.values()), strict=True)
    for rank in sorted({0, recipe.parallelism.pipeline - 1})
]
FP8_RECIPES = {
    "delayed": te_recipes.DelayedScaling,
    "tensorwise": te_recipes.Float8CurrentScaling,
    "blockwise": te_recipes.Float8BlockScaling,
    "mxfp8": te_recipes.MXFP8BlockScaling,
}


@contextmanager
def built(gpu, recipe, pipeline_rank=0):
    kernels, recipe = choose_kernels(recipe, print)
    with rank_of(recipe, pipeline_rank), gpu.without_memory() as device:
        yield Engine(recipe, kernels, device)


def size(tensors):
    return sum(tensor.numel() for tensor in tensors)


@pytest.mark.parametrize(("recipe", "pipeline_rank"), ENDS)
def test_a_preset_builds_as_planned_and_a_checkpoint_would_hold_all_of_it(gpu, recipe, pipeline_rank):
    with overlap_buffers() as initialize_ub, built(gpu, recipe, pipeline_rank) as engine:
        held = checkpointed_weights(engine.chunks)
        saved_weights = size(shard.data for shard in model_shards(engine.chunks, held))
        saved_state = size(shard.data for shard in optimizer_shards(engine.optimizer, held))
    model, parts = torch.nn.ModuleList(engine.chunks), engine.optimizer.chained_optimizers
    router_biases = [buffer for name, buffer in model.named_buffers() if name.endswith("expert_bias")]

    assert any(isinstance(module, TransformerEngineBaseModule) for module in model.modules())
    assert {type(part.optimizer) for part in parts} == {FusedAdam}
    trained = size(parameter for parameter in model.parameters() if parameter.requires_grad)
    frozen = rank_parameters(recipe, pipeline_rank) if recipe.peft.is_on else 0
    assert trained == rank_trained_parameters(recipe, pipeline_rank) == size(model.parameters()) - frozen
    assert saved_weights == trained + (0 if frozen else size(router_biases))
    assert saved_state == 3 * size(engine.optimizer.get_parameters()) > 0
    assert initialize_ub.call_count == recipe.communication.tensor_overlap


def test_each_of_retros_weights_is_sharded_or_has_its_gradient_summed_over_tensor_ranks():
    small = {"model": {"hiddenSize": 96, "ffnHiddenSize": 96, "vocabSize": 300}}
    kernels, recipe = choose_kernels(recipe_of(SPECS["retro-split"] | small), print)
    with rank_of(recipe):  # on the meta device, Transformer Engine sets neither mark
        weights = dict(Engine(recipe, kernels, torch.device("cpu")).chunks[0].named_parameters())
    sharded = {name for name, weight in weights.items() if weight.tensor_model_parallel}
    summed = {name for name, weight in weights.items() if getattr(weight, "sequence_parallel", False)}

    replicated = {name for name in weights if "norm" in name or name.endswith(("proj.bias", "fc2.bias"))}
    assert kernels.name == "transformerEngine"
    assert summed == replicated == set(weights) - sharded


@pytest.mark.parametrize("preset", ["llama32_1b", "deepseek_v3"])
def test_no_adapter_reads_its_input_before_a_fused_norm(gpu, preset):
    with built(gpu, recipe_of({"preset": preset, "task": "finetune"})) as engine:
        adapted = [module for module in engine.chunks[0].modules() if hasattr(module, "lora")]

    assert adapted
    assert all(isinstance(module, Linear) for module in adapted)


@pytest.mark.parametrize("encoding", ["hybrid", "e4m3"])
@pytest.mark.parametrize("scaling", FP8_RECIPES)
def test_an_fp8_recipe_reaches_transformer_engine(gpu, monkeypatch, scaling, encoding):
    monkeypatch.setattr(gpu, "generation", BLACKWELL)
    training = {"precision": "fp8", "fp8": {"scaling": scaling, "format": encoding}}
    recipe = recipe_of({"preset": "llama32_1b", "training": training})

    with built(gpu, recipe) as engine, get_fp8_context(engine.chunks[0].config):
        assert FP8GlobalStateManager.is_fp8_enabled()
        active = FP8GlobalStateManager.get_fp8_recipe()

    assert isinstance(active, FP8_RECIPES[scaling])
    assert active.fp8_format == te_recipes.Format[encoding.upper()]
