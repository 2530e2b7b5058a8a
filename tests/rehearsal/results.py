"""What a rehearsal gives, as plain data, and the limits that it is held to."""

from typing import NamedTuple

from kubetron.parallelism.communicators import communicators as planned_communicators
from tests.rehearsal.matching import Trace, communicators

PLANNING_SECONDS = 5


class CheckpointFigures(NamedTuple):
    """The seconds are CPU time, on the slowest rank."""

    elements: dict[str, int]
    chunks: int
    files: int
    gathered_bytes: int
    """What rank 0 is sent in its largest gather."""
    index_bytes: int
    save_seconds: float
    load_seconds: float


class Rehearsal(NamedTuple):
    traces: list[Trace]
    checkpoint: CheckpointFigures


def check_checkpoint(figures):
    """It has Adam's three values for each parameter, and is planned in time."""
    weights = {key: size for key, size in figures.elements.items() if not key.startswith("optimizer.")}
    trained = {key: size for key, size in weights.items() if not key.endswith("expert_bias")}
    for name in ("param", "exp_avg", "exp_avg_sq"):
        assert {key: figures.elements[f"optimizer.state.{name}.{key}"] for key in trained} == trained
    assert max(figures.save_seconds, figures.load_seconds) < PLANNING_SECONDS


def check_communicators(recipe, traces):
    """The planner budgets memory for as many as each rank uses, of the same sizes."""
    for trace in traces:
        used = {group.name + str(group.stages): group.size for group in communicators(trace)}
        planned = planned_communicators(recipe, trace.stage)
        assert sorted(used.values()) == sorted(planned.values()), f"rank {trace.rank}: {used}, {planned}"


def summary(rehearsal):
    figures = rehearsal.checkpoint
    most = max(len(communicators(trace)) for trace in rehearsal.traces)
    return (
        f"{len(rehearsal.traces)} ranks built, {most} communicators, {figures.chunks} chunks, "
        f"index {figures.index_bytes / 1e6:.0f} MB, gather {figures.gathered_bytes / 1e6:.0f} MB, "
        f"save {figures.save_seconds:.2f} s, load {figures.load_seconds:.2f} s"
    )
