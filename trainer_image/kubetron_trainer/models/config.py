"""A recipe in the words of Megatron's TransformerConfig."""

from typing import Any

import torch
from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.parallelism import pipeline
from kubetron.recipe.spec import Recipe
from kubetron.recipe.training import Recompute
from kubetron.report import Cause
from kubetron_trainer.assignment import TrainingError
from kubetron_trainer.kernels.interface import Kernels
from kubetron_trainer.models.architecture import architecture, config_class

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def transformer_config(recipe: Recipe, kernels: Kernels) -> TransformerConfig:
    try:
        return config_class(recipe.model)(
            **architecture(recipe.model),
            **_precision(recipe),
            **_parallelism(recipe),
            **_recompute(recipe.training.recompute),
            **kernels.settings(recipe),
            calculate_per_token_loss=True,
            perform_initialization=False,  # Megatron's draws depend on the layout: see initialize.py
        )
    except (AssertionError, ValueError) as error:
        raise TrainingError(
            Cause.BAD_CONFIGURATION, f"Megatron refuses this model, parallelism or training: {error}"
        ) from error


def _precision(recipe: Recipe) -> dict[str, Any]:
    dtype = DTYPES[recipe.training.precision]
    return {"bf16": dtype == torch.bfloat16, "params_dtype": dtype, "pipeline_dtype": dtype}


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
