"""The dry run: what `kubetron plan` prints and the status sums up."""

from kubetron.parallelism.grid import Grid, microbatches
from kubetron.parallelism.pipeline import stages, stages_of_rank
from kubetron.planning.parameters import rank_parameters, total_parameters
from kubetron.planning.storage import checkpoint_bytes
from kubetron.recipe.layout_string import abbreviate
from kubetron.recipe.spec import Recipe
from kubetron.report import Record


class Stage(Record):
    """One pipeline rank, with all of its chunks."""

    layers: list[int]
    embedding: bool
    mtp_layers: int
    loss: bool
    parameters: int


class Plan(Record):
    parameters: int
    layout: str
    devices: int
    data_parallel: int
    microbatches: int
    pipeline_layout: str
    stages: list[Stage]
    tokens_per_step: int
    tokens: int
    checkpoint_bytes: int


def make_plan(recipe: Recipe) -> Plan:
    grid, training = Grid.of(recipe), recipe.training
    tokens_per_step = training.global_batch_size * training.sequence_length
    return Plan(
        parameters=total_parameters(recipe),
        layout=str(grid),
        devices=grid.world,
        data_parallel=grid.data,
        microbatches=microbatches(recipe),
        pipeline_layout=abbreviate(stages(recipe)),
        stages=[_stage(recipe, rank) for rank in range(grid.pipeline)],
        tokens_per_step=tokens_per_step,
        tokens=tokens_per_step * training.steps,
        checkpoint_bytes=checkpoint_bytes(recipe),
    )


def _stage(recipe: Recipe, rank: int) -> Stage:
    chunks = stages_of_rank(recipe, rank)
    return Stage(
        layers=[chunk.count("t") for chunk in chunks],
        embedding="E" in chunks[0],
        mtp_layers=chunks[-1].count("m"),
        loss="L" in chunks[-1],
        parameters=rank_parameters(recipe, rank),
    )
