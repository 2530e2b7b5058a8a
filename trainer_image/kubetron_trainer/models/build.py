"""Builds this rank's chunks of the model, in the order that Megatron needs."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.module import Float16Module, MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.kernels.interface import Kernels
from kubetron_trainer.models.config import decode_passthrough, wrap_config_errors
from kubetron_trainer.models.fsdp import FsdpChunk, deferred_init, fsdp_settings, initialize_ranges
from kubetron_trainer.models.initialize import initialize
from kubetron_trainer.models.lora import add_adapters
from kubetron_trainer.models.sharding import weights, without_views

type ChunkBuilder = Callable[[Recipe, TransformerConfig, Kernels, int | None], MegatronModule]
"""Makes one chunk of a family's model, given its number on this rank, or None without interleaving."""


def build_model(
    recipe: Recipe,
    build_chunk: ChunkBuilder,
    config: TransformerConfig,
    kernels: Kernels,
    device: torch.device,
) -> list[DistributedDataParallel]:
    """Returns this rank's chunks on the device, initialized, and wrapped for data parallelism.

    Each keeps its weights' places in the whole model as `layout`, which with many experts is slow to find.
    """
    with deferred_init() if recipe.parallelism.fsdp else nullcontext():
        chunks = [chunk.to(device) for chunk in bare_chunks(recipe, build_chunk, config, kernels)]
    if config.bf16 or config.fp16:
        chunks = [Float16Module(config, chunk) for chunk in chunks]
    if recipe.parallelism.fsdp:
        wrapped = _wrap_data_parallel(chunks, config, ddp_config(recipe))
        for chunk in wrapped:
            initialize_ranges(chunk, recipe, config)
        return wrapped
    layouts = [list(weights([chunk])) for chunk in chunks]
    initialize(chain(*layouts), recipe, config)
    layouts = [list(map(without_views, layout)) for layout in layouts]
    wrapped = _wrap_data_parallel(chunks, config, ddp_config(recipe))
    for chunk, layout in zip(wrapped, layouts, strict=True):
        chunk.layout = layout
    return wrapped


def bare_chunks(
    recipe: Recipe, build_chunk: ChunkBuilder, config: TransformerConfig, kernels: Kernels
) -> list[MegatronModule]:
    """Returns this rank's chunks with their adapters, before any wrapper or initial weight."""
    count = recipe.parallelism.virtual_pipeline
    chunks = [build_chunk(recipe, config, kernels, chunk if count > 1 else None) for chunk in range(count)]
    if recipe.peft.is_on:
        for chunk in chunks:
            add_adapters(chunk, recipe)
    for parameter in (parameter for chunk in chunks for parameter in chunk.parameters()):
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    return chunks


def ddp_config(recipe: Recipe) -> DistributedDataParallelConfig:
    communication = recipe.communication
    with wrap_config_errors("data parallelism"):
        return DistributedDataParallelConfig(
            use_distributed_optimizer=recipe.optimizer.distributed,
            grad_reduce_in_fp32=communication.grad_reduce_in_fp32,
            overlap_grad_reduce=communication.overlap_grad_reduce,
            overlap_param_gather=communication.overlap_param_gather,
            align_param_gather=communication.align_param_gather,
            **(fsdp_settings(recipe) if recipe.parallelism.fsdp else {}),
            **decode_passthrough(recipe.megatron.ddp),
        )


def _wrap_data_parallel(
    chunks: list[MegatronModule], config: TransformerConfig, settings: DistributedDataParallelConfig
) -> list[DistributedDataParallel]:
    return [
        FsdpChunk(config, settings, chunk)
        if settings.use_megatron_fsdp
        # Later chunks reduce while earlier ones still compute, so small buckets would gain them nothing.
        else DistributedDataParallel(config, settings, chunk, disable_bucketing=index > 0)
        for index, chunk in enumerate(chunks)
    ]
