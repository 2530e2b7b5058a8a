"""The schema of `stages`: the CPU pods that prepare the data before training, and export the model after it.

Only the operator reads it, from the recipe and its profile as they now are. It is no part of a launch.
"""

from typing import Literal

from pydantic import Field

from kubetron.recipe.base import ObjectName, Section


class Toleration(Section):
    """A toleration of a node's taint, as in a pod."""

    key: str | None = None
    """The taint's key. Default: any."""
    operator: Literal["Equal", "Exists"] | None = None
    """Whether its value must be `value`. Default: Equal."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Default: any."""


class StageSize(Section):
    """`stages.export`, and what `stages.prepare` has in common with it."""

    separate: bool = True
    """False leaves the stage's work to the training pods, which hold their devices meanwhile."""
    cpu: float | None = Field(None, ge=0.001, le=1024)
    """The cores that each pod requests. Default: 3 to prepare and 1 to export, or 0.1 with `device: cpu`."""
    memory: str | None = Field(None, max_length=32, pattern=r"^[1-9][0-9]*(\.[0-9]+)?([MGT]i?)$")
    """The memory that each pod requests, such as 16Gi. Default: by the cores, or by the largest tensor."""


class PrepareSize(StageSize):
    """`stages.prepare`."""

    max_pods: int = Field(32, ge=1, le=32)
    """The most pods that tokenize at once. A small corpus takes fewer, and a ReadWriteOnce claim one."""


class StageSettings(Section):
    """`stages`: the nodes, size and number of the stages' pods."""

    node_selector: dict[str, str] | None = None
    """The labels of their nodes. Default: the podTemplate's conditions on nodes, less those on GPUs."""
    tolerations: list[Toleration] | None = Field(None, max_length=64)
    """Their tolerations. Default: none, or the training pods' if no node has room without them."""
    queue: ObjectName | None = Field(None, max_length=63)
    """Their LocalQueue of Kueue. Default: none, or the run's if Kueue admits every Job."""
    prepare: PrepareSize = PrepareSize()
    """The pods that download, tokenize and check the data before the run queues for its devices."""
    export: StageSize = StageSize()
    """The pod that writes the export after the devices are given back."""
