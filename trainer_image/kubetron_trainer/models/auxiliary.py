"""The losses that layers add on their own: those of routers and of multi-token prediction."""

import torch
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from kubetron.parallelism.grid import Grid
from kubetron.recipe.spec import Recipe

BALANCING = {"auxLoss": "load_balancing_loss", "seqAuxLoss": "seq_load_balancing_loss"}


def take_auxiliary_losses(recipe: Recipe, microbatches: int) -> dict[str, float]:
    """Their means, before any weight, since the last call. Every rank calls this, and gets the same.

    Routers add nothing in an evaluation, after which this only serves to start afresh.
    """
    model, moe, grid = recipe.model, recipe.model.moe, Grid.of(recipe)
    balances = moe.experts and moe.balancing != "none" and moe.aux_loss_scale
    if not (balances or moe.z_loss_scale or model.mtp.layers):
        return {}
    balance, z, predicted, tokens = _take_sums(BALANCING.get(moe.balancing, ""))
    passes = (model.layers - moe.dense_layers + model.mtp.layers) * microbatches * grid.data
    losses = {}
    if balances:
        losses["auxLoss"] = balance / passes
    if moe.z_loss_scale:  # each rank has the mean over its own tokens
        losses["zLoss"] = z / (passes * grid.tensor * grid.context)
    if model.mtp.layers:
        losses["mtpLoss"] = predicted / max(tokens, 1)
    return losses


def _take_sums(balancing: str) -> list[float]:
    """Over all layers and ranks, in one collective where Megatron's own reports make several for each."""
    routers = get_moe_metrics_tracker()
    tracked = {name: entry.values for name, entry in routers.metrics.items()} | MTPLossLoggingHelper.tracker
    nothing = torch.zeros(1, device=torch.cuda.current_device())
    names = (balancing, "z_loss", "loss_values", "total_values")
    sums = torch.stack([tracked.get(name, nothing).sum(dtype=torch.float64) for name in names])
    routers.clear()
    MTPLossLoggingHelper.clean_metrics_in_tracker()
    torch.distributed.all_reduce(sums)
    return sums.tolist()
