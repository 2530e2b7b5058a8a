"""What the pods of `kubetron doctor` measure, and how that reaches the command, which judges it.

The first pod prints the fields of `Measurements` to its log as it learns them. As with a run's report,
unknown keys are ignored and new ones need a default.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field

from kubetron.report import Record

MARK = "kubetron-doctor: "
STAGE_SECONDS = 180
"""The longest that a stage may take. It has room for a GPU worker's imports and compilations."""
JOINING = "joining the other pods"
KILLED_AT_STEP, SAVED_AT_STEP = 3, 2


class MachineFacts(Record):
    """What one pod finds on its node."""

    node: str
    versions: dict[str, str] = Field({})
    driver: str | None = None
    least_driver: int = 0
    """The oldest that the default image works with."""
    gpus: list[str] = Field([])
    """As the driver lists them."""
    usable_gpus: int = 0
    """As torch counts them."""
    gpu_error: str | None = None
    rdma_devices: list[str] = Field([])
    lockable_bytes: int | None = None
    """None is no limit."""
    shared_memory_bytes: int = 0


class VolumeFacts(Record):
    """What one pod finds of the volume."""

    node: str
    problems: dict[str, str] = Field({})
    """What does not hold, by operation: `sharing`, `mkdir`, `rename`, `flock` or `speed`."""
    write_rate: float | None = None
    """In bytes a second, while all pods write."""
    read_rate: float | None = None


class RankFacts(Record):
    """What one worker measures. A rate is an all-reduce's bus bandwidth, in bytes a second."""

    rank: int
    local_rank: int
    node: str = ""
    flops: float
    kernel_errors: dict[str, float] = Field({})
    """How far each kernel's result and gradients are from float64's, as a share of their largest value."""
    rate_within: float | None = None
    rates_between: list[float] = Field([])
    """With the same local rank on each neighboring node."""
    transport: str | None = None
    """NCCL's name for its network. Only a node's first rank asks."""
    uses_tcp: bool = False


class TrialResult(Record):
    """One short run of the small model."""

    kind: Literal["reference", "layout", "kernels", "resume"]
    name: str
    error: str | None = None
    losses: list[float] = Field([])
    grad_norms: list[float] = Field([])
    restarts: int = 0
    lost_steps: int = 0


class Measurements(Record):
    """All that is known so far."""

    stage: str = JOINING
    joined: list[str] = Field([])
    """The nodes whose pods have reached the first one."""
    device: str = "gpu"
    """What the recipe asks for."""
    devices_per_node: int = 1
    is_local: bool = False
    on_gpu: bool = False
    """Whether the workers use GPUs, which they do if every pod has enough."""
    machines: list[MachineFacts] = Field([])
    volume: list[VolumeFacts] = Field([])
    ranks: list[RankFacts] = Field([])
    trials: list[TrialResult] = Field([])
    error: str | None = None
    """Why the stage did not end, and no later one began."""
    is_over: bool = False
    files_left: str | None = None
    """Why the folder on the volume could not be removed."""


def as_line(**fields: Any) -> str:
    """The line of a log that sets those fields."""
    return MARK + Measurements(**fields).model_dump_json(include=set(fields))


def from_lines(lines: Iterable[str]) -> Measurements:
    """Reads a log, in which workers print too, and whose last line may be unfinished."""
    fields: dict[str, Any] = {}
    for line in lines:
        if MARK in line:
            with suppress(ValueError):
                fields |= json.JSONDecoder().raw_decode(line.partition(MARK)[2])[0]
    return Measurements.model_validate(fields)
