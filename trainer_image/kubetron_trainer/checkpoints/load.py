"""Finds the checkpoint that a run resumes from, and loads a checkpoint at any layout."""

from collections.abc import Callable

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer
from torch.distributed.checkpoint.api import CheckpointException

from kubetron.report import Cause
from kubetron_trainer.checkpoints.compatibility import ensure_same_architecture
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
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.checkpoint_store import (
    CheckpointLoadError,
    CommittedCheckpoint,
    DamagedCheckpointError,
)


def find_resume_checkpoint(ctx: WorkerContext, channel: LauncherChannel) -> CommittedCheckpoint | None:
    """The run's newest whole checkpoint, or None if it has never saved. It removes unfinished saves.

    Only one rank may call it: another could see the folder at another moment.
    """
    store = ctx.run_dir.checkpoints
    damages: list[DamagedCheckpointError] = []
    with atomic.writing(store.path):
        store.remove_unfinished(ctx.generation)
        store.retry_if_all_given_up()
        newest = store.newest(ignore_divergence=ctx.recipe.recovery.ignores_divergence)
        for found in store.scan():
            if isinstance(found, CommittedCheckpoint):
                if found.is_diverged and found != newest:
                    continue
                for damage in damages:
                    channel.warn(f"a damaged checkpoint is passed over: {damage}")
                ensure_same_architecture(found, ctx.recipe)
                return found
            damages.append(found)
    if damages:
        raise TrainingError(
            Cause.STORAGE_ERROR,
            f"every checkpoint is damaged, and in the newest {damages[0]}; "
            f"restore one, or move {store.path} away to train from the start",
            is_final=True,
        )
    return None


def load_checkpoint(
    checkpoint: CommittedCheckpoint, chunks: list[DistributedDataParallel], optimizer: ChainedOptimizer
) -> None:
    """Loads the weights and Adam's state. Adam's settings are not saved, so the recipe's always hold."""
    steps_taken = checkpoint.step - checkpoint.state.skipped_steps
    load_selected(
        checkpoint, chunks, optimizer, steps_taken, checkpointed_weights(chunks), lambda shard: True
    )


def load_selected(
    checkpoint: CommittedCheckpoint,
    chunks: list[DistributedDataParallel],
    optimizer: ChainedOptimizer,
    steps_taken: int,
    weights: list[Weight],
    is_wanted: Callable[[ShardedTensor], bool],
) -> None:
    """Loads those shards of `weights`, and of Adam's state for them, that `is_wanted` selects."""
    _load_in_place(list(filter(is_wanted, model_shards(chunks, weights))), checkpoint)
    # Second, because in fp32 Adam's copy is the weights themselves, and is the exact one of the two.
    allocate_optimizer_state(optimizer, steps_taken)
    _load_in_place(list(filter(is_wanted, optimizer_shards(optimizer, weights))), checkpoint)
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
        raise CheckpointLoadError(checkpoint.path, reason) from error
