"""The loss that every family takes in place of Megatron's."""

import math

from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor

from kubetron_trainer.kernels.loss import token_losses


class UnpaddedLoss(LanguageModule):  # type: ignore[misc]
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
