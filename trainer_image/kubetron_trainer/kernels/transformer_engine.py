"""Megatron's Transformer Engine layers, with the fusions that change nothing but speed."""

from importlib.util import find_spec
from typing import Any

from megatron.core.extensions import transformer_engine
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.recipe.spec import Recipe


class TransformerEngineKernels:
    name = "transformerEngine"

    @staticmethod
    def is_installed() -> bool:
        return bool(transformer_engine.HAVE_TE)

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return {
            "transformer_impl": "transformer_engine",
            "apply_rope_fusion": True,
            "bias_dropout_fusion": True,
            "bias_activation_fusion": recipe.model.activation == "swiglu",  # the fused GELU needs a bias
            # Megatron's own fusion, since Transformer Engine's is unstable. It rounds gradients to bf16.
            "cross_entropy_loss_fusion": recipe.training.precision == "bf16",
            "cross_entropy_fusion_impl": "native",
            # The output layer is Megatron's own, and takes this kernel from Apex.
            "gradient_accumulation_fusion": find_spec("fused_weight_gradient_mlp_cuda") is not None,
        }

    def decoder(self, config: TransformerConfig, chunk: int | None) -> TransformerBlockSubmodules:
        return get_gpt_decoder_block_spec(config, use_transformer_engine=True, vp_stage=chunk)
