"""The loss of multi-token prediction.

Megatron's own weighs each token by how many others its rank holds, which changes with CP and the micro-batch.
Here a token weighs as it does in the main loss, which is also how DeepSeek-V3 defines it.
"""

from collections.abc import Callable

import torch
from megatron.core import parallel_state
from megatron.core.transformer.multi_token_prediction import (
    MTPLossAutoScaler,
    MTPLossLoggingHelper,
    roll_tensor,
)
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor


def loss_with_predictions(
    config: TransformerConfig,
    states: Tensor,
    labels: Tensor,
    mask: Tensor,
    loss_of: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """The main loss of each token, whose backward pass also runs that of the prediction layers.

    `states` are the decoder's and then each prediction layer's, joined along the sequence.
    """
    depth = config.mtp_num_layers
    # As one batch, so that the output layer and its collectives run once.
    losses = loss_of(torch.cat(states.chunk(1 + depth), dim=1), torch.cat([labels, _ahead(labels, depth)]))
    main, further = losses[: len(labels)], losses[len(labels) :]
    mask = _ahead(mask, depth)
    total = (further * mask).sum()
    MTPLossLoggingHelper.save_metrics_to_tracker(total, total.new_zeros(()), mask.sum(), 0, 1)
    attached: Tensor = MTPLossAutoScaler.apply(main, total * config.mtp_loss_scaling_factor / depth)
    return attached


def _ahead(rows: Tensor, depth: int) -> Tensor:
    """The rows as they are 1 to `depth` tokens later, with zeros past the end, joined along the batch."""
    shifted = [rows]
    for _ in range(depth):
        shifted.append(roll_tensor(shifted[-1], cp_group=parallel_state.get_context_parallel_group())[0])
    return torch.cat(shifted[1:])
