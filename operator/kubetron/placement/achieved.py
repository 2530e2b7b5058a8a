"""What a placement amounts to, whoever made it."""

from collections.abc import Sequence
from dataclasses import dataclass

from kubetron.parallelism.groups import AXES
from kubetron.placement.cluster import Node
from kubetron.recipe.spec import Recipe
from kubetron.recipe.topology import Level
from kubetron.report import Record


class Spread(Record):
    widest: str
    """The narrowest level that holds each of the groups: `node`, one of the topology, or `cluster`."""
    split_groups: int
    """Groups that span more than one domain of the topology's narrowest level."""


@dataclass(frozen=True)
class Achieved:
    dimensions: dict[str, Spread]
    warnings: list[str]
    is_rank_order_lost: bool


def assess(recipe: Recipe, levels: Sequence[Level], nodes: Sequence[Node]) -> Achieved:
    return Achieved({axis: Spread(widest="cluster", split_groups=0) for axis in AXES}, [], False)
