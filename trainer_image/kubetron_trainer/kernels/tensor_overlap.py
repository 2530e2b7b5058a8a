"""The buffers through which Transformer Engine overlaps tensor-parallel traffic with matrix products."""

from megatron.core.transformer.transformer_config import TransformerConfig

from kubetron.recipe.schema.training import Training


def allocate_buffers(training: Training, config: TransformerConfig) -> None:
    """All ranks call this before they build a layer."""
    from transformer_engine.pytorch.module.base import UserBufferQuantizationMode, initialize_ub

    modes = [UserBufferQuantizationMode.FP8] if config.fp8 else []
    if not config.fp8 or config.first_last_layers_bf16:
        modes.append(UserBufferQuantizationMode.NONE)
    tokens = training.sequence_length * training.micro_batch_size // config.context_parallel_size
    initialize_ub(
        shape=[tokens, config.hidden_size],
        tp_size=config.tensor_model_parallel_size,
        quantization_modes=modes,
        dtype=config.params_dtype,
        bootstrap_backend=config.tp_comm_bootstrap_backend,
    )
