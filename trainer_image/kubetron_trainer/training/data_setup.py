"""From a recipe to its samples: what a run and `kubetron data show` both do, with no model and no weights."""

from dataclasses import replace
from functools import partial

from kubetron_trainer.checkpoints import init_from, vocabulary
from kubetron_trainer.contract import LauncherChannel, OnRankZero, WorkerContext
from kubetron_trainer.data.types import Splits
from kubetron_trainer.data_formats import open_splits
from kubetron_trainer.storage import history
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.train_state import TrainState


def settle_tokenizer(
    ctx: WorkerContext, channel: LauncherChannel, on_rank_0: OnRankZero, resumed: CommittedCheckpoint | None
) -> WorkerContext:
    """Gives the recipe the tokenizer of the weights that the run begins with. All ranks call it."""
    ctx = init_from.pin_origin(ctx, channel, on_rank_0, resumed)
    return replace(ctx, recipe=on_rank_0(partial(vocabulary.check_tokenizer, ctx, resumed, channel.warn)))


def steps_done(ctx: WorkerContext, resumed: CommittedCheckpoint | None) -> TrainState:
    """The state that the run goes on from: its own checkpoint's, another run's, or that of step 0."""
    source = resumed
    if source is None and ctx.recipe.init_from.load == "all":
        base = init_from.find_base(ctx.recipe, ctx.run_dir, None, with_tensors=False)
        source = base if isinstance(base, CommittedCheckpoint) else None
    return history.state_of(source) if source else TrainState()


def open_data(
    ctx: WorkerContext,
    channel: LauncherChannel,
    on_rank_0: OnRankZero,
    resumed: CommittedCheckpoint | None,
    opened: Splits | None = None,
) -> Splits:
    """The run's datasets, once they are found to suit its weights. All ranks call it."""
    splits = opened or open_splits(ctx, on_rank_0)
    if ctx.rank == 0:
        for message in splits.warnings:
            channel.warn(message)
    on_rank_0(partial(vocabulary.check_prepared, ctx, resumed, splits.vocabulary, channel.warn))
    return splits
