"""Transformer Engine's own checks of a rank's layers, which it would make in their first forward pass."""

from contextlib import suppress
from unittest.mock import Mock, patch

import torch
from megatron.core.fp8_utils import get_fp8_context
from transformer_engine.pytorch import GroupedLinear, LayerNormLinear, Linear
from transformer_engine.pytorch.module.base import fill_userbuffers_buffer_for_all_gather, get_ub
from transformer_engine.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer
from transformer_engine.pytorch.utils import assert_dim_for_fp8_exec

EXPERT_TOKENS = 128  # Megatron pads an expert's tokens to what the recipe needs


class _AcceptedError(Exception):
    """The checks have passed, and a kernel would run."""


def check_layers(recipe, chunks):
    """Raises what Transformer Engine would, and returns how many linear layers it has."""
    linears = [
        (name, module)
        for chunk in chunks
        for name, module in chunk.named_modules()
        if isinstance(module, Linear | LayerNormLinear | GroupedLinear)
    ]
    kinds = {(name.rpartition(".")[2], ".experts." in name, _weight(m).shape): m for name, m in linears}
    with get_fp8_context(chunks[0].config):  # which checks the recipe against the GPU
        for (_, is_expert, _), module in kinds.items():
            _check_linear(module, EXPERT_TOKENS if is_expert else _tokens(recipe))
    return len(linears)


def _tokens(recipe):
    """The fewest that a layer is given: a rank's own, before any are gathered."""
    training, sizes = recipe.training, recipe.parallelism
    ranks = sizes.context * (sizes.tensor if sizes.sequence else 1)
    return training.sequence_length * training.micro_batch_size // ranks


def _weight(module):
    return module.weight0 if isinstance(module, GroupedLinear) else module.weight


def _check_linear(module, tokens):
    module.init_fp8_metadata(getattr(module, "num_gemms", 1))
    weight = _weight(module)
    gradient, given = (
        torch.empty(tokens, width, dtype=weight.dtype, device="meta") for width in weight.shape
    )
    quantizer = module.quantizers["scaling_fwd"][0] if module.fp8 else None
    if module.fp8:
        assert_dim_for_fp8_exec(given, weight, gradient)
    if isinstance(quantizer, MXFP8Quantizer):
        for tensor in (given, weight, gradient):
            if not quantizer.is_quantizable(tensor):
                raise ValueError(f"MXFP8 cannot quantize a tensor of {tuple(tensor.shape)}")
    if any(
        value is True for name, value in vars(module).items() if name.startswith(("ub_overlap", "ub_bulk"))
    ):
        get_ub(f"{module.ub_name}_fprop", module.fp8)
        if quantizer:
            with (
                patch.object(type(quantizer), "__call__", side_effect=_AcceptedError),
                suppress(_AcceptedError),
            ):
                fill_userbuffers_buffer_for_all_gather(
                    Mock(with_cublasmp=lambda: False), given, quantizer, module.tp_group
                )
