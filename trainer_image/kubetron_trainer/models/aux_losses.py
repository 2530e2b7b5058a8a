"""The losses that layers add on their own: those of MoE routers and of multi-token prediction (MTP).

Megatron's MTP loss weighs each token by how many others its rank holds, which changes with CP and the
micro-batch. Here a token weighs as it does in the main loss, which is also how DeepSeek-V3 defines it.
"""

from collections.abc import Callable

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import (
    MTPLossAutoScaler,
    MTPLossLoggingHelper,
    roll_tensor,
)
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from kubetron.parallelism.grid import Grid, microbatches
from kubetron.recipe.schema.spec import Recipe

BALANCING_METRICS = {"auxLoss": "load_balancing_loss", "seqAuxLoss": "seq_load_balancing_loss"}


def take_auxiliary_sums(recipe: Recipe) -> list[torch.Tensor]:
    """Returns and clears the sums of this rank's auxiliary losses, as scalars on the device.

    Megatron's own reports make several collectives for each. Routers add nothing in an evaluation,
    after which this only serves to start afresh.
    """
    model, moe = recipe.model, recipe.model.moe
    if not (_has_balancing_loss(recipe) or moe.z_loss_scale or model.mtp.layers):
        return []
    routers = get_moe_metrics_tracker()
    tracked = {name: entry.values for name, entry in routers.metrics.items()} | MTPLossLoggingHelper.tracker
    nothing = torch.zeros(1, device=torch.cuda.current_device())
    names = (BALANCING_METRICS.get(moe.balancing, ""), "z_loss", "loss_values", "total_values")
    sums = [tracked.get(name, nothing).sum(dtype=torch.float64) for name in names]
    routers.clear()
    MTPLossLoggingHelper.clean_metrics_in_tracker()
    return sums


def auxiliary_losses(recipe: Recipe, sums: list[float]) -> dict[str, float]:
    """Returns the means by metric name, before any weight, from a step's sums added over all ranks."""
    if not sums:
        return {}
    model, moe, grid = recipe.model, recipe.model.moe, Grid.of(recipe)
    balance, z, mtp, tokens = sums
    passes = (model.layers - moe.dense_layers + model.mtp.layers) * microbatches(recipe) * grid.data
    losses = {}
    if _has_balancing_loss(recipe):
        losses["auxLoss"] = balance / passes
    if moe.z_loss_scale:  # each rank has the mean over its own tokens
        losses["zLoss"] = z / (passes * grid.tensor * grid.context)
    if model.mtp.layers:
        losses["mtpLoss"] = mtp / max(tokens, 1)
    return losses


def mtp_loss(
    config: TransformerConfig,
    states: Tensor,
    labels: Tensor,
    mask: Tensor,
    positions: Tensor | None,
    loss_of: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Returns the main loss of each token, whose backward pass also runs that of the MTP layers.

    `states` are the decoder's and then each MTP layer's, joined along the sequence. With `positions`, which
    are the tokens' within their documents, a layer that has read on into the next document adds no loss.
    """
    depth = config.mtp_num_layers
    # As one batch, so that the output layer and its collectives run once.
    all_labels = torch.cat([labels, _shifted_left(labels, depth)])
    losses = loss_of(torch.cat(states.chunk(1 + depth), dim=1), all_labels)
    main, mtp_losses = losses[: len(labels)], losses[len(labels) :]
    mask = _shifted_left(mask, depth)
    if positions is not None:
        ahead = torch.arange(1, depth + 1, device=mask.device).repeat_interleave(len(labels))
        mask = mask * (_shifted_left(positions, depth) >= ahead[:, None])
    total = (mtp_losses * mask).sum()
    MTPLossLoggingHelper.save_metrics_to_tracker(total, total.new_zeros(()), mask.sum(), 0, 1)
    attached: Tensor = MTPLossAutoScaler.apply(main, total * config.mtp_loss_scaling_factor / depth)
    return attached


def _has_balancing_loss(recipe: Recipe) -> bool:
    moe = recipe.model.moe
    return bool(moe.experts and moe.balancing != "none" and moe.aux_loss_scale)


def _shifted_left(rows: Tensor, depth: int) -> Tensor:
    """The rows as they are 1 to `depth` tokens later, with zeros past the end, joined along the batch."""
    shifted = [rows]
    for _ in range(depth):
        shifted.append(roll_tensor(shifted[-1], cp_group=parallel_state.get_context_parallel_group())[0])
    return torch.cat(shifted[1:])
