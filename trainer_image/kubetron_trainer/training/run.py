"""Takes a rank from nothing to its first step, and on to the export: the checkpoint, the data, the model.

The cheap checks come first, so that a run which cannot succeed fails before it downloads or loads anything.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import ceil

import torch

from kubetron.parallelism.grid import Grid
from kubetron.recipe.defaults import History, with_steps
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Activity
from kubetron_trainer.checkpoints import compatibility, init_from, load
from kubetron_trainer.contract import LauncherChannel, OnRankZero, WorkerContext
from kubetron_trainer.data.types import samples_in
from kubetron_trainer.data_formats import open_splits
from kubetron_trainer.distributed import Communicator
from kubetron_trainer.export import exporter
from kubetron_trainer.kernels.select import choose_kernels
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.train_state import TrainState
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.progress import ProgressReporter
from kubetron_trainer.training.trainer import Trainer


def run_rank(ctx: WorkerContext, channel: LauncherChannel, device: torch.device) -> bool:
    """Does all of one rank's work. Returns True once the run has finished, or False after a stop."""
    comm = Communicator(ctx, device)
    checkpoint = comm.decide_on_rank_0(partial(load.find_resume_checkpoint, ctx, channel))
    if checkpoint:
        compatibility.ensure_same_adapter(checkpoint, ctx.recipe)
    if checkpoint and comm.is_rank_0:
        channel.send(checkpoint.as_report())
    ctx = init_from.pin_origin(ctx, channel, comm.decide_on_rank_0, checkpoint)
    ctx = _resolve_epochs(ctx, channel, comm.decide_on_rank_0, checkpoint)
    recipe, progress = ctx.recipe, ProgressReporter(ctx, channel)
    if checkpoint and checkpoint.step >= recipe.training.steps and not recipe.evaluation.test_batches:
        progress.report(checkpoint.state)
        finished = True
    else:
        finished = _build_trainer(ctx, channel, comm, progress, checkpoint).run()
    if finished and recipe.export.format != "none":
        progress.begin(Activity.EXPORTING)
        progress.report_export(exporter.export_from_run(ctx, comm.decide_on_rank_0, progress.warn))
    comm.close()
    return finished


def _build_trainer(
    ctx: WorkerContext,
    channel: LauncherChannel,
    comm: Communicator,
    progress: ProgressReporter,
    resumed: CommittedCheckpoint | None,
) -> Trainer:
    kernels, recipe = choose_kernels(ctx.recipe, progress.warn)
    ctx = replace(ctx, recipe=recipe)
    comm.decide_on_rank_0(partial(exporter.dry_run, ctx))

    progress.begin(Activity.PREPARING_DATA)  # first, so that bad data is found before a long download
    splits = open_splits(ctx, comm.decide_on_rank_0)
    for message in splits.warnings:
        progress.warn(message)
    state = compatibility.initial_state(recipe, splits)

    if recipe.init_from.huggingface and (not resumed or recipe.peft.is_on):
        progress.begin(Activity.DOWNLOADING)
    base = comm.decide_on_rank_0(partial(init_from.choose_base, ctx, channel, resumed))
    other_run = base if isinstance(base, CommittedCheckpoint) else None
    if trained := resumed or (other_run if recipe.init_from.strict else None):
        comm.decide_on_rank_0(partial(compatibility.ensure_same_vocabulary, trained, state))

    progress.begin(Activity.LOADING)
    if comm.is_rank_0:
        start = f"from {source.path}" if (source := resumed or base) else "from the start"
        print(
            f"training {start}: {Grid.of(recipe)} on {comm.device.type}, {kernels.name} kernels", flush=True
        )
    engine = Engine(recipe, kernels, comm.device)
    if base and recipe.init_from.load == "weights":
        init_from.load_weights(base, recipe, engine.chunks, engine.optimizer, channel.warn)
    state = compatibility.with_base_digest(state, recipe, engine.chunks, other_run, resumed)
    if resumed:
        state = _resume(resumed, resumed.state, state, recipe, engine, progress)
    elif other_run and recipe.init_from.load == "all":
        saved = other_run.state.model_copy(update={"origin": state.origin})
        state = _resume(other_run, saved, state, recipe, engine, progress)
    progress.report(state)
    return Trainer(ctx, channel, comm, progress, engine, splits, state)


def _resume(
    source: CommittedCheckpoint,
    saved: TrainState,
    first: TrainState,
    recipe: Recipe,
    engine: Engine,
    progress: ProgressReporter,
) -> TrainState:
    load.load_checkpoint(source, engine.chunks, engine.optimizer)
    if engine.scaler and saved.loss_scale:
        engine.scaler.resume(saved.loss_scale)
    for message in compatibility.resume_warnings(recipe, saved, first):
        progress.warn(message)
    return compatibility.resumed_state(saved, first)


def _resolve_epochs(
    ctx: WorkerContext, channel: LauncherChannel, on_rank_0: OnRankZero, resumed: CommittedCheckpoint | None
) -> WorkerContext:
    """Fills in the steps and the schedule that `training.epochs` comes to, which only the data can say."""
    recipe, training = ctx.recipe, ctx.recipe.training
    if not training.epochs:
        return ctx
    progress = ProgressReporter(ctx, channel)
    progress.begin(Activity.PREPARING_DATA)
    samples = samples_in(training.epochs, open_splits(ctx, on_rank_0).samples_per_epoch)
    # From where the run is, since earlier steps may have had batches of another size.
    done = resumed.state if resumed else TrainState()
    steps = done.step + max(0, ceil((samples - done.samples) / training.global_batch_size))
    recipe = with_steps(recipe, steps, History(decay_steps=done.decay_steps))
    for message in _schedule_warnings(recipe, 0 if ctx.recipe.schedule.decay_steps else done.decay_steps):
        progress.warn(message)
    return replace(ctx, recipe=recipe)


def _schedule_warnings(recipe: Recipe, kept_decay: int) -> Iterator[str]:
    """The warnings that validation gives where it knows the steps."""
    training, schedule = recipe.training, recipe.schedule
    length, end = f"training.epochs comes to {training.steps} steps", training.steps - schedule.constant_steps
    if schedule.warmup_steps > training.steps:
        yield (
            f"{length}, which ends within the {schedule.warmup_steps}-step warm-up, below the peak rate; "
            "lower schedule.warmupSteps or training.globalBatchSize"
        )
    elif kept_decay == schedule.decay_steps < end:
        yield (
            f"{length}, and the run is at its lowest rate from step {schedule.decay_steps}; "
            f"set schedule.decaySteps to {end} to stretch the decay"
        )
