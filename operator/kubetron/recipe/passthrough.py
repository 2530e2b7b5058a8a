"""Megatron's own settings, for whatever the schema has no field for."""

from pydantic import Field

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
