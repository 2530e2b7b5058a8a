"""Picks the checkpoint to go on from, and loads it."""

from collections.abc import Callable

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer
from torch.distributed.checkpoint.api import CheckpointException

from kubetron.recipe.base import differences
from kubetron.report import Cause
from kubetron_trainer.checkpoints.state_dict import (
    allocate_optimizer_state,
    checkpointed_weights,
    model_shards,
    optimizer_shards,
)
from kubetron_trainer.contract import LauncherChannel, WorkerContext
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.models.fsdp import FsdpChunk
from kubetron_trainer.models.sharding import Weight
from kubetron_trainer.storage import atomic, checkpoint_store
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint


def find_resume_checkpoint(ctx: WorkerContext, channel: LauncherChannel) -> CommittedCheckpoint | None:
    """Only one rank may call it: another could see the folder at another moment."""
    folder = ctx.run_dir.checkpoints.path
    damages: list[checkpoint_store.DamagedError] = []
    with atomic.writing(folder):
        ctx.run_dir.checkpoints.remove_unfinished(ctx.generation)
        ctx.run_dir.checkpoints.retry_if_all_given_up()
        for found in ctx.run_dir.checkpoints.survey():
            if isinstance(found, CommittedCheckpoint):
                for damage in damages:
                    channel.warn(f"a damaged checkpoint is passed over: {damage}")
                _ensure_same_architecture(found, ctx)
                return found
            damages.append(found)
    if damages:
        raise TrainingError(
            Cause.STORAGE_ERROR,
            f"every checkpoint is damaged, and in the newest {damages[0]}; "
            f"restore one, or move {folder} away to train from the start",
            is_final=True,
        )
    return None


def _ensure_same_architecture(checkpoint: CommittedCheckpoint, ctx: WorkerContext) -> None:
    saved, asked = checkpoint.marker.position.architecture, ctx.recipe.megatron.architecture()
    for name, before, after in differences(saved, asked):
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"{checkpoint.path} was trained with megatron.transformer.{name} {before}, and not {after}; "
            "undo the edit, or use another storage.path",
        )


def load_checkpoint(
    checkpoint: CommittedCheckpoint, chunks: list[DistributedDataParallel], optimizer: ChainedOptimizer
) -> None:
    """Adam's settings are not in a checkpoint, so the recipe's always hold."""
    steps_taken = checkpoint.step - checkpoint.marker.position.skipped_steps
    load_selected(checkpoint, chunks, optimizer, steps_taken, lambda shard: True)


def load_selected(
    checkpoint: CommittedCheckpoint,
    chunks: list[DistributedDataParallel],
    optimizer: ChainedOptimizer,
    steps_taken: int,
    is_wanted: Callable[[ShardedTensor], bool],
    held: list[Weight] | None = None,
) -> None:
    """`held` is by default what a checkpoint of this model holds."""
    held = checkpointed_weights(chunks) if held is None else held
    _load_in_place(list(filter(is_wanted, model_shards(chunks, held))), checkpoint)
    # Second, because in fp32 Adam's copy is the weights themselves, and is the exact one of the two.
    allocate_optimizer_state(optimizer, steps_taken)
    _load_in_place(list(filter(is_wanted, optimizer_shards(optimizer, held))), checkpoint)
    for chunk in chunks:
        if isinstance(chunk, FsdpChunk):
            chunk.module.install_optimized_model_weights()
        elif chunk.ddp_config.use_distributed_optimizer:
            chunk.start_param_sync(force_sync=True)


def _load_in_place(shards: list[ShardedTensor], checkpoint: CommittedCheckpoint) -> None:
    try:
        dist_checkpointing.load({"shards": shards}, str(checkpoint.path), validate_access_integrity=False)
    except (CheckpointException, CheckpointingException, OSError) as error:
        causes = error.failures.values() if isinstance(error, CheckpointException) else [(error, None)]
        reason = "; ".join(str(cause)[:300] for cause, _ in causes)
        raise checkpoint_store.UnreadableError(checkpoint.path, reason) from error
