"""A recipe in the words of Megatron's TransformerConfig."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.parallelism import pipeline
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import Communication, Recompute, Training
from kubetron.report import Cause
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.kernels.interface import Kernels
from kubetron_trainer.models.architecture import architecture, config_class
from kubetron_trainer.models.passthrough import decoded

DTYPES = {"bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def transformer_config(recipe: Recipe, kernels: Kernels) -> TransformerConfig:
    tuning = kernels.settings(recipe) | decoded(recipe.megatron.transformer)
    with naming_refusals("model, parallelism or training"):
        return config_class(recipe.model)(**recipe_settings(recipe) | tuning)


def recipe_settings(recipe: Recipe) -> dict[str, Any]:
    """What the recipe's own fields decide, whatever the kernels."""
    return {
        **architecture(recipe.model),
        **_precision(recipe.training),
        **_parallelism(recipe),
        **_communication(recipe.communication),
        **_recompute(recipe.training.recompute),
        "calculate_per_token_loss": True,
        "perform_initialization": False,  # Megatron's draws depend on the layout: see initialize.py
    }


@contextmanager
def naming_refusals(subject: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        raise TrainingError(Cause.BAD_CONFIGURATION, f"Megatron refuses this {subject}: {error}") from error


def _precision(training: Training) -> dict[str, Any]:
    dtype = DTYPES[training.precision]
    fp8 = {"fp8": training.fp8.format, "fp8_recipe": training.fp8.scaling}
    return {
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        **(fp8 if training.precision == "fp8" else {}),
    }


def _communication(communication: Communication) -> dict[str, Any]:
    return {
        "tp_comm_overlap": communication.tensor_overlap,
        "defer_embedding_wgrad_compute": communication.defer_embedding_grad,
        "wgrad_deferral_limit": communication.defer_limit,
    }


def _parallelism(recipe: Recipe) -> dict[str, Any]:
    sizes = recipe.parallelism
    interleaved = sizes.virtual_pipeline > 1
    return {
        "tensor_model_parallel_size": sizes.tensor,
        "sequence_parallel": sizes.sequence,
        "context_parallel_size": sizes.context,
        "expert_model_parallel_size": sizes.expert,
        "expert_tensor_parallel_size": sizes.expert_tensor,
        "pipeline_model_parallel_size": sizes.pipeline,
        "virtual_pipeline_model_parallel_size": sizes.virtual_pipeline if interleaved else None,
        "pipeline_model_parallel_layout": "|".join(pipeline.stages(recipe)) if sizes.pipeline > 1 else None,
        "deallocate_pipeline_outputs": True,
        # Between two interleaved ranks, batched sends swap activations with gradients, and nothing fails.
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": interleaved,
    }


def _recompute(recompute: Recompute) -> dict[str, Any]:
    match recompute.granularity:
        case "none":
            return {}
        case "selective":
            return {"recompute_granularity": "selective", "recompute_modules": recompute.modules}
        case "full":
            return {
                "recompute_granularity": "full",
                "recompute_method": recompute.method,
                "recompute_num_layers": recompute.layers,
            }
