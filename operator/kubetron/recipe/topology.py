"""The levels of a cluster's network, and the limits that a recipe sets in their terms."""

from collections.abc import Iterator, Sequence

from pydantic import Field

from kubetron.recipe.problems import Problem
from kubetron.recipe.section import Section, Text

# The two levels that every topology has.
CLUSTER = "cluster"
NODE = "node"
HOSTNAME_LABEL = "kubernetes.io/hostname"

LABEL_KEY = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"


class Level(Section):
    name: str = Field(min_length=1, max_length=63)
    """What recipes and the status call it, such as `leaf`."""
    node_label: str = Field(max_length=317, pattern=LABEL_KEY)
    """The node label whose value names a domain of this level."""
    nvlink: bool = False
    """Whether NVLink joins the nodes of one domain, as in a GB200 rack."""
    cost: float | None = Field(None, gt=0, le=1_000_000)
    """What a byte pays to leave a domain of this level, where leaving NVLink costs 1. Default: 1 with
    `nvlink`; otherwise 2 for the narrowest level, and twice as much for each wider one."""


class KeepWithin(Section):
    tensor: Text | None = None
    """The level that no tensor-parallel group may leave: one of the profile's topology, `node`, or
    `cluster`, which lifts a profile's limit."""
    context: Text | None = None
    """The same, for context-parallel groups."""
    expert: Text | None = None
    """The same, for expert-parallel groups."""
    data: Text | None = None
    """The same, for the groups that exchange gradients."""
    pipeline: Text | None = None
    """The same, for pipelines."""
    all: Text | None = Field(None)
    """The same, for the whole run."""

    @property
    def limits(self) -> dict[str, str]:
        """The level of each field that limits something."""
        return {field: level for field, level in self.to_json().items() if level != CLUSTER}


def level_names(levels: Sequence[Level]) -> list[str]:
    """Widest first. A level's index here is its depth."""
    return [CLUSTER, *(level.name for level in levels), NODE]


def level_problems(levels: Sequence[Level]) -> Iterator[Problem]:
    for index, level in enumerate(levels):
        field, wider = f"topology[{index}]", levels[:index]
        if level.name in (CLUSTER, NODE):
            yield Problem(f"{field}.name", f"the level {level.name} is implied", "remove or rename this one")
        elif any(other.name == level.name for other in wider):
            yield Problem(f"{field}.name", f"two levels are called {level.name}", "give each its own name")
        elif any(other.node_label == level.node_label for other in wider):
            yield Problem(f"{field}.nodeLabel", f"two levels read {level.node_label}", "keep one")
        elif wider and wider[-1].nvlink and not level.nvlink:
            message = f"{level.name} lies inside {wider[-1].name}, which is NVLink"
            yield Problem(f"{field}.nvlink", message, "list the levels widest first, or set it to true")
