"""Takes a rank from nothing to its first step: the checkpoint, the data, the model."""

from dataclasses import replace
from functools import partial

import torch

from kubetron.parallelism.grid import Grid
from kubetron.report import Activity
from kubetron_trainer.assignment import Assignment, Link
from kubetron_trainer.checkpoints import resume
from kubetron_trainer.checkpoints.catalog import Checkpoint, Position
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
    if checkpoint and checkpoint.step >= assignment.recipe.training.steps:
        herald.reached(checkpoint.marker.position)
        finished = True
    else:
        finished = _prepare(assignment, link, world, herald, checkpoint).run()
    world.leave()
    return finished


def _prepare(
    assignment: Assignment, link: Link, world: World, herald: Herald, checkpoint: Checkpoint | None
) -> Loop:
    recipe = assignment.recipe
    warn = link.warn if world.is_rank_0 else lambda message: None
    kernels, recipe = choose_kernels(recipe, warn)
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
    position = Position(data_order=splits.order)
    if checkpoint:
        resume.load(checkpoint, engine.chunks, engine.optimizer)
        if checkpoint.marker.position.data_order != splits.order:
            warn(
                f"the data, training.seed or training.sequenceLength changed after step {checkpoint.step}; "
                f"training goes on at sample {checkpoint.marker.position.samples} of the new order, "
                "so some text may be repeated or passed over"
            )
        position = checkpoint.marker.position.model_copy(update={"data_order": splits.order})
    herald.reached(position)
    return Loop(assignment, link, world, herald, engine, splits, position)
