"""Takes a rank from nothing to its first step: the checkpoint, the data, the model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from kubetron.parallelism.grid import Grid
from kubetron.recipe.spec import Recipe
from kubetron.report import Activity
from kubetron_trainer.assignment import Assignment, Link
from kubetron_trainer.checkpoints import resume
from kubetron_trainer.checkpoints.catalog import Checkpoint
from kubetron_trainer.checkpoints.position import Position
from kubetron_trainer.data.formats import open_splits
from kubetron_trainer.kernels.choice import choose_kernels
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.herald import Herald
from kubetron_trainer.training.loop import Loop
from kubetron_trainer.training.world import World


def run(assignment: Assignment, link: Link, device: torch.device) -> bool:
    world, herald = World(assignment, device), Herald(assignment, link)
    checkpoint = world.decide_on_rank_0(partial(resume.pick, assignment, link))
    if checkpoint and world.is_rank_0:
        link.tell(checkpoint.as_news())
    recipe = assignment.recipe
    if checkpoint and checkpoint.step >= recipe.training.steps and not recipe.evaluation.test_batches:
        herald.reached(checkpoint.marker.position)
        finished = True
    else:
        finished = _prepare(assignment, link, world, herald, checkpoint).run()
    world.leave()
    return finished


def _prepare(
    assignment: Assignment, link: Link, world: World, herald: Herald, checkpoint: Checkpoint | None
) -> Loop:
    kernels, recipe = choose_kernels(assignment.recipe, herald.warn)
    assignment = replace(assignment, recipe=recipe)

    herald.now_doing(Activity.PREPARING_DATA)
    splits = open_splits(assignment, world.decide_on_rank_0)

    herald.now_doing(Activity.LOADING)
    if world.is_rank_0:
        origin = f"from {checkpoint.path}" if checkpoint else "from the start"
        print(
            f"training {origin}: {Grid.of(recipe)} on {world.device.type}, {kernels.name} kernels", flush=True
        )
    engine = Engine(recipe, kernels, world.device)
    position = Position(data_order=splits.order, architecture=recipe.megatron.architecture())
    if checkpoint:
        resume.load(checkpoint, engine.chunks, engine.optimizer)
        saved = checkpoint.marker.position
        if engine.scaler and saved.loss_scale:
            engine.scaler.resume(saved.loss_scale)
        for message in _inexactness(recipe, saved, splits.order):
            herald.warn(message)
        position = saved.model_copy(update={"data_order": splits.order})
    herald.reached(position)
    return Loop(assignment, link, world, herald, engine, splits, position)


def _inexactness(recipe: Recipe, saved: Position, data_order: str) -> Iterator[str]:
    """How a resumed run will differ from an unbroken one."""
    if saved.data_order != data_order:
        yield (
            f"the data, training.seed or training.sequenceLength changed after step {saved.step}; "
            f"training goes on at sample {saved.samples} of the new order, "
            "so some text may be repeated or passed over"
        )
    if recipe.training.precision == "fp8" and recipe.training.fp8.scaling == "delayed":
        yield (
            f"FP8's delayed scales are not in a checkpoint, and start afresh after step {saved.step}; "
            "training.fp8.scaling tensorwise and blockwise keep no state"
        )
