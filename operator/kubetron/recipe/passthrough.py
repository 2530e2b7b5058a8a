"""Megatron's own settings, for whatever the schema has no field for."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from kubetron.recipe import megatron
from kubetron.recipe.section import Json, Section


class Megatron(Section):
    transformer: Json = Field({})
    """Fields of TransformerConfig."""
    ddp: Json = Field({})
    """Fields of DistributedDataParallelConfig."""
    optimizer: Json = Field({})
    """Fields of OptimizerConfig."""
    dataset: Json = Field({})
    """Fields of the data set's configuration."""

    def architecture(self) -> Json:
        """The values that change what the weights mean, and so cannot be edited after launch."""
        names = megatron.config("transformer").architecture if self.transformer else []
        return {name: value for name, value in self.transformer.items() if name in names}

    def entries(self) -> Iterator[tuple[str, str, Any]]:
        """The section, name and value of all but the data set's."""
        for section in megatron.SECTIONS:
            yield from ((section, name, value) for name, value in getattr(self, section).items())
