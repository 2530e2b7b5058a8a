"""What a set of kernels provides."""

from typing import Any, Protocol

from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import nn

from kubetron.recipe.schema.spec import Recipe


class Kernels(Protocol):
    """A set of kernels: the modules from which Megatron builds its layers, and the settings they need."""

    name: str

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """Returns fields of Megatron's TransformerConfig."""

    def decoder(self, config: TransformerConfig, chunk: int | None) -> TransformerBlockSubmodules:
        """Returns the spec of one of this rank's chunks of layers."""

    def document_attention(self) -> type[nn.Module]:
        """Returns the core attention that stays within a document."""

    def linears(self) -> tuple[type[nn.Module], type[nn.Module]]:
        """Returns the column-parallel and the row-parallel linear layer, with no norm fused in."""

    def mtp_layer(self, config: TransformerConfig) -> ModuleSpec:
        """Returns the spec of an MTP layer, which holds a layer like the decoder's last."""
