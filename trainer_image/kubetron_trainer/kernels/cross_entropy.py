"""The cross entropy of every family and both sets of kernels, over a vocabulary that tensor ranks share.

Megatron's keeps an fp32 copy of the logits, and passes over it many times. This one reads the logits once
in each direction, computes in fp32 all the same, and writes their gradient over them.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor


class UnpaddedLoss(LanguageModule):  # type: ignore[misc]
    """A base for Megatron's language models, whose loss leaves out the padding of the vocabulary."""

    unpadded_vocab_size: int

    def compute_language_model_loss(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Keeps the vocabulary's padding, which grows with TP, out of the softmax."""
        first_token = self.pg_collection.tp.rank() * logits.size(-1)
        # Hidden from autograd, which would copy the logits: the gradient at -inf is zero by itself.
        logits.data[..., max(0, self.unpadded_vocab_size - first_token) :] = -math.inf
        if not self.config.cross_entropy_loss_fusion:
            return token_losses(logits, labels, self.pg_collection.tp)
        losses: Tensor = super().compute_language_model_loss(labels, logits)
        return losses


def token_losses(logits: Tensor, labels: Tensor, tensor_group: dist.ProcessGroup) -> Tensor:
    """Returns each token's cross entropy.

    `logits` are [sequence, batch, this rank's vocabulary]. Labels and losses are [batch, sequence].
    """
    columns = labels.T.flatten() - tensor_group.rank() * logits.size(-1)
    losses: Tensor = _CrossEntropy.apply(logits.flatten(0, 1), columns, tensor_group)  # type: ignore[no-untyped-call]
    return losses.view(logits.shape[:2]).T.contiguous()


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, group: dist.ProcessGroup) -> Tensor:
        log_sums, chosen = _log_sums_and_chosen(logits.detach(), columns)
        if group.size() > 1:
            gathered = log_sums.new_empty(2 * group.size(), len(logits))
            dist.all_gather_into_tensor(gathered, torch.stack([log_sums, chosen]), group)
            log_sums, chosen = gathered[::2].logsumexp(0), gathered[1::2].sum(0)
        ctx.save_for_backward(logits, columns, log_sums)
        return log_sums - chosen

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        logits, columns, log_sums = ctx.saved_tensors
        gradient = logits.detach()
        _turn_into_gradient(gradient, columns, log_sums, weights.contiguous())
        return gradient, None, None


@torch.compile
def _log_sums_and_chosen(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """A label that another rank holds adds 0."""
    nearest = columns.clamp(0, logits.size(1) - 1)
    chosen = logits.gather(1, nearest[:, None]).squeeze(1).float()
    return logits.float().logsumexp(1), torch.where(nearest == columns, chosen, 0)


@torch.compile
def _turn_into_gradient(logits: Tensor, columns: Tensor, log_sums: Tensor, weights: Tensor) -> None:
    is_label = torch.arange(logits.size(1), device=logits.device) == columns[:, None]
    logits.copy_(((logits.float() - log_sums[:, None]).exp() - is_label.float()) * weights[:, None])
