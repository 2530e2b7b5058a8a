"""Takes a rank from nothing to its first step, and on to the export: the checkpoint, the data, the model.

The cheap checks come first, so that a run which cannot succeed fails before it downloads or loads anything.
"""

import os
from dataclasses import replace
from functools import partial

import torch

from kubetron.parallelism.grid import Grid
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.urls import is_url
from kubetron.report import Activity
from kubetron.stages import EXPORT_VARIABLE
from kubetron_trainer.checkpoints import compatibility, init_from, load
from kubetron_trainer.checkpoints.stages import longest_context
from kubetron_trainer.contract import Continued, LauncherChannel, OnRankZero, WorkerContext
from kubetron_trainer.data.types import Splits
from kubetron_trainer.data_formats import check_files, open_splits
from kubetron_trainer.distributed import Communicator
from kubetron_trainer.export import exporter
from kubetron_trainer.kernels.select import choose_kernels
from kubetron_trainer.nccl_network import checking_network
from kubetron_trainer.storage import atomic, history, ownership
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.copy_state import CopyState
from kubetron_trainer.storage.train_state import TrainState, UpdateCount
from kubetron_trainer.training import data_setup, length
from kubetron_trainer.training.engine import Engine
from kubetron_trainer.training.progress import ProgressReporter
from kubetron_trainer.training.stop_tokens import ensure_stops_are_trained
from kubetron_trainer.training.trainer import Trainer


def run_rank(ctx: WorkerContext, channel: LauncherChannel, device: torch.device) -> bool:
    """Does all of one rank's work. Returns True once the run has finished, or False after a stop."""
    comm = Communicator(ctx, device)
    on_rank_0 = comm.decide_on_rank_0
    checkpoint = on_rank_0(partial(load.find_resume_checkpoint, ctx, channel))
    if checkpoint:
        compatibility.ensure_same_adapter(checkpoint, ctx.recipe)
    ctx = data_setup.settle_tokenizer(ctx, channel, on_rank_0, checkpoint)
    done = on_rank_0(partial(data_setup.steps_done, ctx, checkpoint))
    ctx, splits = settle_length(replace(ctx, done=done), channel, on_rank_0)
    recipe, progress = ctx.recipe, ProgressReporter(ctx, channel)
    is_done = checkpoint is not None and has_nothing_to_do(checkpoint, done, recipe)
    if checkpoint:
        on_rank_0(partial(ownership.ensure_can_go_on, checkpoint, ctx.launch, recipe.training.steps))
        if is_done and not splits:
            progress.begin(Activity.PREPARING_DATA)
            on_rank_0(partial(check_files, ctx))
        if is_done:
            progress.begin(Activity.LOADING)
            load.check_share(checkpoint, ctx)
            comm.barrier()
        on_rank_0(partial(_announce, checkpoint, done, ctx, channel))
    if is_done:
        progress.report(done)
        _export(ctx, comm, progress)
        on_rank_0(partial(_record, ctx, done))
        finished = True
    else:
        with checking_network(ctx, channel.warn):
            trainer = _build_trainer(ctx, channel, comm, progress, checkpoint, splits)
        if finished := trainer.run():
            _export(ctx, comm, progress)
    comm.close()
    return finished


def settle_length(
    ctx: WorkerContext, channel: LauncherChannel, on_rank_0: OnRankZero
) -> tuple[WorkerContext, Splits | None]:
    """Gives the recipe its steps and the decay that it goes on with. That may take opening the data."""
    asked, done, progress, splits = ctx.recipe, ctx.done, ProgressReporter(ctx, channel), None
    if length.needs_the_data(asked):
        progress.begin(Activity.PREPARING_DATA)
        splits = open_splits(ctx, on_rank_0)
    if asked.training.given_steps is None:
        recipe = length.with_steps_counted(asked, splits, done)
    else:
        recipe = asked.model_copy(update={"schedule": history.recipe_after(done, ctx.launch).schedule})
    length.ensure_rate_is_left(recipe, done, ctx.launch)
    for message in length.schedule_warnings(asked, recipe, done):
        progress.warn(message)
    return replace(ctx, recipe=recipe), splits


def has_nothing_to_do(checkpoint: CommittedCheckpoint, done: TrainState, recipe: Recipe) -> bool:
    """Whether a run needs no model: it has made its steps, and nothing is left to test or to judge."""
    base_has_moved = recipe.peft.is_on and done.recipe["initFrom"] != recipe.init_from.to_json()
    is_in_doubt = base_has_moved or checkpoint.is_suspect or done.is_untrained
    return done.step == recipe.training.steps and not (is_in_doubt or recipe.evaluation.test_batches)


def _announce(
    checkpoint: CommittedCheckpoint, done: TrainState, ctx: WorkerContext, channel: LauncherChannel
) -> None:
    """Reports the checkpoint that the run goes on from, and whether that is another run's."""
    channel.send(checkpoint.as_report())
    url, parts = ctx.recipe.checkpoint.copy_to, []
    if ownership.is_of_another_run(ctx.run_dir, ctx.launch.owner.uid):
        parts.append(history.describe_continuation(done, ctx.launch, ctx.recipe.training.steps))
    if url and CopyState.load(ctx.run_dir, url).fetched == checkpoint.path.name:
        parts.append(f"step {checkpoint.step} was fetched from the copy in {url}")
    if parts:
        channel.send(Continued("; ".join(parts)))


def _record(ctx: WorkerContext, state: TrainState) -> None:
    """Records the launch in its folder. Rank 0 calls it once every check has passed."""
    with atomic.writing(ctx.run_dir.path):
        ctx.ensure_newest()
        ctx.run_dir.checkpoints.remove_unfinished(ctx.generation)  # first, since they may fill the volume
        ownership.record_launch(ctx.run_dir, ctx.launch, state)


def log_sources(ctx: WorkerContext, splits: Splits) -> None:
    if ctx.rank == 0:
        for source in splits.sources:
            print(f"data: {source.describe(ctx.recipe)}", flush=True)


def _export(ctx: WorkerContext, comm: Communicator, progress: ProgressReporter) -> None:
    if ctx.recipe.export.format != "none" and os.environ.get(EXPORT_VARIABLE) != "1":
        progress.begin(Activity.EXPORTING)
        progress.report_export(exporter.export_from_run(ctx, comm.decide_on_rank_0, progress.warn))


def _build_trainer(
    ctx: WorkerContext,
    channel: LauncherChannel,
    comm: Communicator,
    progress: ProgressReporter,
    resumed: CommittedCheckpoint | None,
    splits: Splits | None,
) -> Trainer:
    kernels, recipe = choose_kernels(ctx.recipe, progress.warn)
    ctx, done = replace(ctx, recipe=recipe), ctx.done
    comm.decide_on_rank_0(partial(exporter.dry_run, ctx))

    progress.begin(Activity.PREPARING_DATA)  # first, so that bad data is found before a long download
    splits = data_setup.open_data(ctx, channel, comm.decide_on_rank_0, resumed, splits)
    log_sources(ctx, splits)
    state = compatibility.initial_state(recipe, splits)

    if (recipe.init_from.huggingface or is_url(recipe.init_from.checkpoint)) and (
        not resumed or recipe.peft.is_on
    ):
        progress.begin(Activity.DOWNLOADING)
    base = comm.decide_on_rank_0(partial(init_from.choose_base, ctx, channel, resumed))
    other_run = base if isinstance(base, CommittedCheckpoint) else None

    progress.begin(Activity.LOADING)
    engine = Engine(recipe, kernels, comm.device, on_pass=progress.within_step)
    if base and recipe.init_from.load == "weights":
        init_from.load_weights(base, recipe, engine.chunks, engine.optimizer, channel.warn)
    state = compatibility.with_base_digest(state, recipe, engine.chunks, other_run, resumed)
    # A run that has begun is only warned, so that what it has trained is not thrown away.
    ensure_stops_are_trained(recipe, splits, engine.chunks, progress.warn if resumed else None)
    if resumed:
        state = _resume(resumed, done, state, recipe, engine, progress)
    elif other_run and recipe.init_from.load == "all":
        own = {"origin": state.origin, "recipe": done.recipe, "updates": UpdateCount()}
        saved = other_run.state.model_copy(update=own)
        state = _resume(other_run, saved, state, recipe, engine, progress)
    elif other_run and recipe.init_from.load == "optimizer":
        _load_with_optimizer(other_run, engine)
        state = state.model_copy(update={"earlier_updates": other_run.state.adam_steps})
    if state.step < recipe.training.steps:
        before = comm.decide_on_rank_0(partial(longest_context, resumed or other_run))
        own = {"longest_context": max(before, recipe.training.sequence_length), "tokens": done.trained_tokens}
        state = history.with_recipe(state, done, ctx.launch).model_copy(update=own)
    comm.barrier()  # any rank may have found a fault in what it loaded
    if comm.is_rank_0:
        start = f"from {source.path}" if (source := resumed or base) else "from the start"
        print(
            f"training {start}: {Grid.of(recipe)} on {comm.device.type}, {kernels.name} kernels", flush=True
        )
    comm.decide_on_rank_0(partial(_record, ctx, state))
    if resumed and base:
        comm.decide_on_rank_0(partial(init_from.keep_adapters_base, ctx, base))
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
    _load_with_optimizer(source, engine)
    for message in compatibility.resume_warnings(recipe, saved, first):
        progress.warn(message)
    return compatibility.resumed_state(saved, first)


def _load_with_optimizer(source: CommittedCheckpoint, engine: Engine) -> None:
    load.load_checkpoint(source, engine.chunks, engine.optimizer)
    if engine.scaler and source.state.loss_scale:
        engine.scaler.resume(source.state.loss_scale)
