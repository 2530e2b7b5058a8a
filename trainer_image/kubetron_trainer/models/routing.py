"""A router for sequences with padding, which must count in no balance, however the ranks share it."""

from typing import Any

from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor


class PaddedRouter(TopKRouter):  # type: ignore[misc]
    def attach_and_log_load_balancing_loss(self, *args: Any, valid_token_count: Tensor, **kwargs: Any) -> Any:
        """Megatron multiplies this count by the ranks, though with a mask it has summed it over them."""
        tokens = valid_token_count / self.tp_cp_group.size()
        return super().attach_and_log_load_balancing_loss(*args, valid_token_count=tokens, **kwargs)

    def _apply_expert_bias(self, routing_map: Tensor, padding_mask: Tensor) -> None:
        """Megatron lays the mask along the experts, and not the tokens."""
        super()._apply_expert_bias(routing_map, padding_mask[:, None])


def route_around_padding(layer: ModuleSpec) -> None:
    parts = layer.submodules.mlp.keywords["submodules"]
    if hasattr(parts, "router"):
        parts.router = PaddedRouter
