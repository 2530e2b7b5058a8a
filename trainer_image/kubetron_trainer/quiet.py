"""Hides what torch and Megatron say in every healthy run. Each is matched by its words, so all else shows."""

import logging
import warnings

WARNINGS = (
    # The trainer warns once of a missing Transformer Engine, where it matters.
    r"Transformer Engine and Apex are not installed",
    r"Apex is not installed",
    # Megatron, on its own defaults and imports.
    r"full scope is deprecated",
    r"MimoModelConfig is experimental",
    r"If you are using transformer_engine as the transformer implementation",
    r"`sequence_parallel` is set to `True`, but tensor model parallel size is 1",  # of experts, with ETP 1
    r"There are still pending all-gather tasks",  # FSDP gathers ahead of a save or an evaluation
    # Multi-token prediction uses its copy of the embedding late.
    r"The next bucket's parameter all-gather operation has already been dispatched",
    # torch, on the way that Megatron calls it.
    r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is deprecated",
    r"barrier\(\): using the device under current context",
    r"Please use DTensor instead",
    r"The \.grad attribute of a Tensor that is not a leaf",
    r"The argument order of load has been changed",
    r"torch\.distributed is disabled, unavailable or uninitialized, assuming the intent is to load",
)
# These are for Kubetron's developers, and a user can do nothing about them: see docs/megatron-upgrade.md.
DEPRECATION_NOTICES = {
    "megatron.core.models.gpt.gpt_model": "GPTModel IS DEPRECATED",
}
LOG_MESSAGES = {
    **DEPRECATION_NOTICES,
    "megatron.core.datasets.gpt_dataset": "Unable to save",  # an epoch's order is never cached
    "megatron.core.distributed.distributed_data_parallel": "full_param_layout not provided",
    "megatron.core.tensor_parallel.random": "CPU RNG state changed",  # on the CPU there is no other
    "torch.utils.cpp_extension": "No CUDA runtime is found",
}


def hide_noise() -> None:
    for start in WARNINGS:
        warnings.filterwarnings("ignore", start)
    for logger in LOG_MESSAGES:
        logging.getLogger(logger).addFilter(_is_shown)


def _is_shown(record: logging.LogRecord) -> bool:
    return LOG_MESSAGES[record.name] not in str(record.msg)
