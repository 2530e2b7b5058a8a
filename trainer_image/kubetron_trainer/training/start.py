"""Takes a rank from nothing to its first step: the checkpoint, the data, the model."""

from dataclasses import replace
from functools import partial

import torch

from kubetron.parallelism.grid import Grid
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Activity
from kubetron_trainer.checkpoints import init_from, resume
from kubetron_trainer.contract import Assignment, Link
from kubetron_trainer.data.formats import open_splits
from kubetron_trainer.distributed import World
from kubetron_trainer.export import in_run
from kubetron_trainer.kernels.select import choose_kernels
from kubetron_trainer.storage.checkpoint_store import Checkpoint, Position
from kubetron_trainer.training import adapters, continuity, length
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.herald import Herald
from kubetron_trainer.training.loop import Loop


def run(assignment: Assignment, link: Link, device: torch.device) -> bool:
    world = World(assignment, device)
    checkpoint = world.decide_on_rank_0(partial(resume.pick, assignment, link))
    if checkpoint:
        adapters.ensure_same_adapter(checkpoint, assignment.recipe)
    if checkpoint and world.is_rank_0:
        link.tell(checkpoint.as_news())
    assignment = init_from.settle(assignment, link, world.decide_on_rank_0, checkpoint)
    assignment = length.settle(assignment, link, world.decide_on_rank_0, checkpoint)
    recipe, herald = assignment.recipe, Herald(assignment, link)
    if checkpoint and checkpoint.step >= recipe.training.steps and not recipe.evaluation.test_batches:
        herald.reached(checkpoint.marker.position)
        finished = True
    else:
        finished = _prepare(assignment, link, world, herald, checkpoint).run()
    if finished and recipe.export.format != "none":
        herald.now_doing(Activity.EXPORTING)
        herald.exported(in_run.export(assignment, world.decide_on_rank_0, herald.warn))
    world.leave()
    return finished


def _prepare(
    assignment: Assignment, link: Link, world: World, herald: Herald, own: Checkpoint | None
) -> Loop:
    kernels, recipe = choose_kernels(assignment.recipe, herald.warn)
    assignment = replace(assignment, recipe=recipe)
    world.decide_on_rank_0(partial(in_run.rehearse, assignment))

    herald.now_doing(Activity.PREPARING_DATA)  # first, so that bad data is found before a long download
    splits = open_splits(assignment, world.decide_on_rank_0)
    for message in splits.warnings:
        herald.warn(message)
    position = continuity.first_position(recipe, splits)

    if recipe.init_from.huggingface and (not own or recipe.peft.is_on):
        herald.now_doing(Activity.DOWNLOADING)
    base = world.decide_on_rank_0(partial(init_from.pick, assignment, link, own))
    other_run = base if isinstance(base, Checkpoint) else None
    if trained := own or (other_run if recipe.init_from.strict else None):
        world.decide_on_rank_0(partial(continuity.ensure_same_vocabulary, trained, position))

    herald.now_doing(Activity.LOADING)
    if world.is_rank_0:
        start = f"from {source.path}" if (source := own or base) else "from the start"
        print(
            f"training {start}: {Grid.of(recipe)} on {world.device.type}, {kernels.name} kernels", flush=True
        )
    engine = Engine(recipe, kernels, world.device)
    if base and recipe.init_from.load == "weights":
        init_from.load_weights(base, recipe, engine.chunks, engine.optimizer, link.warn)
    position = adapters.on_this_base(position, recipe, engine.chunks, other_run, own)
    if own:
        position = _resume(own, own.marker.position, position, recipe, engine, herald)
    elif other_run and recipe.init_from.load == "all":
        saved = other_run.marker.position.model_copy(update={"origin": position.origin})
        position = _resume(other_run, saved, position, recipe, engine, herald)
    herald.reached(position)
    return Loop(assignment, link, world, herald, engine, splits, position)


def _resume(
    source: Checkpoint, saved: Position, first: Position, recipe: Recipe, engine: Engine, herald: Herald
) -> Position:
    resume.load(source, engine.chunks, engine.optimizer)
    if engine.scaler and saved.loss_scale:
        engine.scaler.resume(saved.loss_scale)
    for message in continuity.inexactness(recipe, saved, first):
        herald.warn(message)
    return continuity.carried_on(saved, first)
