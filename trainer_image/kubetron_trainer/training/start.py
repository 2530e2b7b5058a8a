"""Takes a rank from nothing to its first step: the checkpoint, the data, the model."""

from dataclasses import replace
from functools import partial

import torch

from kubetron.parallelism.grid import Grid
from kubetron.report import Activity
from kubetron_trainer.assignment import Assignment, Link
from kubetron_trainer.checkpoints import origin, resume
from kubetron_trainer.checkpoints.catalog import Checkpoint
from kubetron_trainer.data.formats import open_splits
from kubetron_trainer.kernels.choice import choose_kernels
from kubetron_trainer.training import continuity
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
    assignment: Assignment, link: Link, world: World, herald: Herald, own: Checkpoint | None
) -> Loop:
    kernels, recipe = choose_kernels(assignment.recipe, herald.warn)
    assignment = replace(assignment, recipe=recipe)
    source = own or world.decide_on_rank_0(partial(origin.pick, assignment))

    herald.now_doing(Activity.PREPARING_DATA)
    splits = open_splits(assignment, world.decide_on_rank_0)
    for message in splits.warnings:
        herald.warn(message)
    position = continuity.first_position(recipe, splits)
    if source and (own or recipe.init_from.strict):
        world.decide_on_rank_0(partial(continuity.ensure_same_vocabulary, source, position))

    herald.now_doing(Activity.LOADING)
    if world.is_rank_0:
        start = f"from {source.path}" if source else "from the start"
        print(
            f"training {start}: {Grid.of(recipe)} on {world.device.type}, {kernels.name} kernels", flush=True
        )
    engine = Engine(recipe, kernels, world.device)
    if source and (own or recipe.init_from.load == "all"):
        resume.load(source, engine.chunks, engine.optimizer)
        saved = source.marker.position
        if not own:
            saved = saved.model_copy(update={"origin": position.origin})
        if engine.scaler and saved.loss_scale:
            engine.scaler.resume(saved.loss_scale)
        for message in continuity.inexactness(recipe, saved, position):
            herald.warn(message)
        position = continuity.carried_on(saved, position)
    elif source:
        origin.load_weights(source, engine.chunks, engine.optimizer, link.warn)
    herald.reached(position)
    return Loop(assignment, link, world, herald, engine, splits, position)
