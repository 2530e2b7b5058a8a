"""The rehearsal under Transformer Engine: all but the step, for which there are no kernels."""

from contextlib import contextmanager

import pytest
import torch
from megatron.core.fp8_utils import get_fp8_context
from transformer_engine.common import recipe as te_recipes
from transformer_engine.pytorch import Linear
from transformer_engine.pytorch.optimizers import FusedAdam
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from kubetron_trainer.kernels.select import choose_kernels
from kubetron_trainer.training.engine import Engine
from tests.rehearsal.meta import META, as_rank, without_memory
from tests.rehearsal.ranks import rehearse
from tests.rehearsal.results import check_checkpoint, summary
from tests.rehearsal.variants import SPECS, edited
from tests.support.recipes import recipe_of
from tests.te.checks import check_layers
from tests.te.gpu import BLACKWELL, HOPPER, overlap_buffers

SPLIT = {"parallelism": {"tensor": 2, "sequence": True, "pipeline": 2}}
HUGGING_FACE_BERT = {"preset": "bert_110m", "model": {"bert": {"style": "huggingface"}}}
OTHER_LAYOUTS = {
    "retro-split": {"preset": "retro", "parallelism": {"tensor": 2, "sequence": True}},
    "bert_110m-split": {"preset": "bert_110m"} | SPLIT,
    "bert_110m-huggingface": HUGGING_FACE_BERT,
    "bert_110m-huggingface-split": HUGGING_FACE_BERT | SPLIT,
}
FP8_RECIPES = {
    "delayed": te_recipes.DelayedScaling,
    "tensorwise": te_recipes.Float8CurrentScaling,
    "blockwise": te_recipes.Float8BlockScaling,
    "mxfp8": te_recipes.MXFP8BlockScaling,
}


@contextmanager
def built(recipe):
    kernels, recipe = choose_kernels(recipe, print)
    with as_rank(recipe, 0), without_memory(), META:
        yield Engine(recipe, kernels, META)


def rehearsed(gpu, recipe):
    kernels, recipe = choose_kernels(recipe, print)
    needs_blackwell = recipe.training.precision == "fp8" and recipe.training.fp8.scaling == "mxfp8"

    def check(rank):
        assert check_layers(recipe, rank.engine.chunks) > 0
        assert {type(part.optimizer) for part in rank.engine.optimizer.chained_optimizers} == {FusedAdam}

    with gpu.of_generation(BLACKWELL if needs_blackwell else HOPPER), overlap_buffers() as initialize_ub:
        rehearsal = rehearse(recipe, kernels, check)
    assert initialize_ub.call_count == recipe.communication.tensor_overlap * len(rehearsal.traces)
    return rehearsal


@pytest.mark.parametrize("name", SPECS | OTHER_LAYOUTS)
def test_a_preset_passes_the_rehearsal(gpu, name):
    rehearsal = rehearsed(gpu, recipe_of((SPECS | OTHER_LAYOUTS)[name]))
    print(f"{name}: {summary(rehearsal)}")

    check_checkpoint(rehearsal.checkpoint)


@pytest.mark.parametrize(
    ("scaling", "changes", "refusal"),
    [
        ("tensorwise", {"model": {"ffnHiddenSize": 8 * 1368}}, "divisible by 16"),
        ("mxfp8", {"model": {"ffnHiddenSize": 8 * 2736}}, "MXFP8 cannot quantize"),
        ("blockwise", {"communication": {"tensorOverlap": True}}, "Unsupported quantizer for Userbuffers"),
    ],
)
def test_the_rehearsal_catches_what_transformer_engine_refuses(gpu, scaling, changes, refusal):
    layout = {"model": {"layers": 1}, "parallelism": {"tensor": 8, "sequence": True}}
    training = {"precision": "fp8", "fp8": {"scaling": scaling}}
    recipe = recipe_of({"preset": "llama32_1b", "training": training} | layout)

    rehearsed(gpu, recipe)
    with pytest.raises(ValueError, match=refusal):
        rehearsed(gpu, edited(recipe, changes))


def test_each_of_retros_weights_is_sharded_or_has_its_gradient_summed_over_tensor_ranks():
    small = {"model": {"hiddenSize": 96, "ffnHiddenSize": 96, "vocabSize": 300}}
    kernels, recipe = choose_kernels(recipe_of(OTHER_LAYOUTS["retro-split"] | small), print)
    with as_rank(recipe, 0):  # on the meta device, Transformer Engine sets neither mark
        weights = dict(Engine(recipe, kernels, torch.device("cpu")).chunks[0].named_parameters())
    sharded = {name for name, weight in weights.items() if weight.tensor_model_parallel}
    summed = {name for name, weight in weights.items() if getattr(weight, "sequence_parallel", False)}

    replicated = {name for name in weights if "norm" in name or name.endswith(("proj.bias", "fc2.bias"))}
    assert kernels.name == "transformerEngine"
    assert summed == replicated == set(weights) - sharded


@pytest.mark.parametrize("preset", ["llama32_1b", "deepseek_v3"])
def test_no_adapter_reads_its_input_before_a_fused_norm(preset):
    with built(recipe_of({"preset": preset, "task": "finetune"})) as engine:
        adapted = [module for module in engine.chunks[0].modules() if hasattr(module, "lora")]

    assert adapted
    assert all(isinstance(module, Linear) for module in adapted)


@pytest.mark.parametrize("encoding", ["hybrid", "e4m3"])
@pytest.mark.parametrize("scaling", FP8_RECIPES)
def test_an_fp8_recipe_reaches_transformer_engine(gpu, scaling, encoding):
    training = {"precision": "fp8", "fp8": {"scaling": scaling, "format": encoding}}
    recipe = recipe_of({"preset": "llama32_1b", "training": training})

    with gpu.of_generation(BLACKWELL), built(recipe) as engine, get_fp8_context(engine.chunks[0].config):
        assert FP8GlobalStateManager.is_fp8_enabled()
        active = FP8GlobalStateManager.get_fp8_recipe()

    assert isinstance(active, FP8_RECIPES[scaling])
    assert active.fp8_format == te_recipes.Format[encoding.upper()]
