"""Megatron's Transformer Engine layers, with the fusions that change nothing but speed."""

import os
from collections.abc import Container
from functools import partial
from importlib.util import find_spec
from typing import Any

from megatron.core.extensions import transformer_engine
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_decoder_layer_specs
from megatron.core.transformer.multi_token_prediction import get_mtp_layer_spec
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import OverlapTuning
from kubetron.report import Cause
from kubetron_trainer.compat.layers import fix_latent_attention
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.kernels.documents import within_documents


class TransformerEngineKernels:
    """The kernels of NVIDIA's Transformer Engine, which need a GPU."""

    name = "transformerEngine"

    @staticmethod
    def is_installed() -> bool:
        return bool(transformer_engine.HAVE_TE)

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        if recipe.model.moe.dispatcher == "flex" and not find_spec("deep_ep"):
            raise TrainingError(
                Cause.BAD_CONFIGURATION,
                "the image has no DeepEP, which model.moe.dispatcher: flex asks for; "
                "use an image that has it, or use alltoall",
            )
        return {
            "transformer_impl": "transformer_engine",
            "apply_rope_fusion": not recipe.model.mla.kv_rank,  # latent attention's is experimental
            "bias_dropout_fusion": True,
            "bias_activation_fusion": recipe.model.activation == "swiglu",  # the fused GELU approximates
            # The output layer is Megatron's own, and takes this kernel from Apex. Under FSDP it overwrites
            # the gradient, which loses micro-batches where a rank is its own group, and a tied embedding's.
            "gradient_accumulation_fusion": not recipe.parallelism.fsdp
            and find_spec("fused_weight_gradient_mlp_cuda") is not None,
            # Each layer would keep its whole weights in FP8 for the step, which undoes their sharding.
            "disable_parameter_transpose_cache": recipe.parallelism.fsdp,
        }

    def decoder(self, config: TransformerConfig, chunk: int | None) -> TransformerBlockSubmodules:
        block = get_gpt_decoder_block_spec(config, use_transformer_engine=True, vp_stage=chunk)
        block.layer_specs = [fix_latent_attention(layer) for layer in block.layer_specs]
        return block

    def document_attention(self) -> type[nn.Module]:
        return within_documents(transformer_engine.TEDotProductAttention)

    def linears(self) -> tuple[type[nn.Module], type[nn.Module]]:
        return transformer_engine.TEColumnParallelLinear, transformer_engine.TERowParallelLinear

    def mtp_layer(self, config: TransformerConfig) -> ModuleSpec:
        last = get_gpt_decoder_layer_specs(config, use_transformer_engine=True)[-1]
        return get_mtp_layer_spec(fix_latent_attention(last), use_transformer_engine=True)


def separate_norms(layer: ModuleSpec, linears: Container[str]) -> None:
    """Takes any fused norm out of the named linear layers, so that an adapter can read its output.

    In a checkpoint the norm keeps its fused name. A layer of the torch kernels has nothing to take out.
    """
    parts = layer.submodules
    attention, mlp = parts.self_attention.submodules, parts.mlp.keywords["submodules"]
    for owner, linear, norm_owner, norm in (
        (attention, "self_attention.linear_qkv", parts, "input_layernorm"),
        (attention, "self_attention.linear_q_up_proj", attention, "self_attention.q_layernorm"),
        (attention, "self_attention.linear_kv_up_proj", attention, "self_attention.kv_layernorm"),
        (mlp, "mlp.linear_fc1", parts, "pre_mlp_layernorm"),
    ):
        name = linear.rpartition(".")[2]
        if name in linears and getattr(owner, name) is transformer_engine.TELayerNormColumnParallelLinear:
            setattr(owner, name, transformer_engine.TEColumnParallelLinear)
            setattr(norm_owner, norm.rpartition(".")[2], transformer_engine.TENorm)
            parts.sharded_state_dict_keys_map |= {f"{norm}.": f"{linear}.layer_norm_"}


def allocate_buffers(recipe: Recipe, config: TransformerConfig) -> None:
    """Allocates the buffers through which tensor-parallel traffic overlaps with matrix products.

    All ranks call this before they build a layer.
    """
    from transformer_engine.pytorch.module.base import UserBufferQuantizationMode, initialize_ub

    training, tuning = recipe.training, recipe.communication.tensor_overlap_tuning or ()
    modes = [UserBufferQuantizationMode.FP8] if config.fp8 else []
    if not config.fp8 or config.first_last_layers_bf16:
        modes.append(UserBufferQuantizationMode.NONE)
    tokens = training.sequence_length * training.micro_batch_size // config.context_parallel_size
    initialize = partial(
        initialize_ub,
        shape=[tokens, config.hidden_size],
        tp_size=config.tensor_model_parallel_size,
        quantization_modes=modes,
        dtype=config.params_dtype,
        ub_cfgs={entry.product: _userbuffer(entry) for entry in tuning},
        bootstrap_backend=config.tp_comm_bootstrap_backend,
    )
    try:
        initialize()
    except RuntimeError as error:
        # Its first check, before it has made anything: an A100 has no multicast, nor has any GPU on PCIe.
        if "UB_SKIPMC" not in str(error):
            raise
        os.environ["UB_SKIPMC"] = "1"
        initialize()


def _userbuffer(entry: OverlapTuning) -> dict[str, Any]:
    """As in NVIDIA's recipes, only a forward product leaves multiprocessors free for its collective."""
    settings: dict[str, Any] = {"num_sm": entry.multiprocessors, "set_sm_margin": entry.is_forward}
    if not entry.multiprocessors:
        settings |= {"method": "ring_exchange", "num_sm": 1, "cga_size": 1}
    return settings
