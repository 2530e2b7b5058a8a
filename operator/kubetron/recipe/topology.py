"""The levels of a cluster's network, and the limits that a recipe sets in their terms."""

from pydantic import Field

from kubetron.recipe.section import Section, Text


class Level(Section):
    name: Text
    """What recipes and the status call it, such as `leaf`."""
    node_label: Text
    """The node label whose value names a domain of this level."""


class KeepWithin(Section):
    tensor: Text | None = None
    """The level that no tensor-parallel group may leave."""
    context: Text | None = None
    """The same, for context-parallel groups."""
    expert: Text | None = None
    """The same, for expert-parallel groups."""
    data: Text | None = None
    """The same, for data-parallel groups."""
    pipeline: Text | None = None
    """The same, for pipelines."""
    all: Text | None = Field(None)
    """The same, for the whole run."""
