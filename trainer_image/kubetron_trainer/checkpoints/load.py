"""Finds the checkpoint that a run resumes from, and loads a checkpoint at any layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer

from kubetron.report import Cause
from kubetron_trainer.checkpoints.compatibility import ensure_same_architecture
from kubetron_trainer.checkpoints.index import CheckpointIndex, no_gc
from kubetron_trainer.checkpoints.reader import Destination, TensorReader
from kubetron_trainer.checkpoints.replicas import divide
from kubetron_trainer.checkpoints.state_dict import (
    allocate_optimizer_state,
    checkpointed_weights,
    model_shards,
    optimizer_shards,
)
from kubetron_trainer.compat.checkpointing import broadcast_all
from kubetron_trainer.contract import LauncherChannel, WorkerContext
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.models.fsdp import FsdpChunk
from kubetron_trainer.models.sharding import Weight
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.checkpoint_store import CheckpointLoadError, CommittedCheckpoint
from kubetron_trainer.storage.damage import DamagedCheckpointError, passed_over


def find_resume_checkpoint(ctx: WorkerContext, channel: LauncherChannel) -> CommittedCheckpoint | None:
    """The run's newest whole checkpoint, or None if it has never saved.

    Only one rank may call it: another could see the folder at another moment.
    """
    store = ctx.run_dir.checkpoints
    damages: list[DamagedCheckpointError] = []
    with atomic.writing(store.path):
        store.retry_if_all_given_up()
        newest = store.newest(ignore_divergence=ctx.recipe.recovery.ignores_divergence)
        for found in store.scan():
            if isinstance(found, CommittedCheckpoint):
                if found.is_diverged and found != newest:
                    continue
                for damage in damages:
                    channel.warn(passed_over(damage))
                ensure_same_architecture(found, ctx.recipe)
                return found
            damages.append(found)
        diverged = store.newest(ignore_divergence=True)
    if not damages:
        return None
    problem, cure = f"every checkpoint is damaged, and in the newest {damages[0]}", "restore one"
    if diverged:
        problem = f"every checkpoint has diverged or is damaged, and in the newest damaged one {damages[0]}"
        cure += f", set recovery.onDivergence to ignore to go on from {diverged.path.name}"
    raise TrainingError(
        Cause.STORAGE_ERROR,
        f"{problem}; {cure}, or move {store.path} away to train from the start",
        is_final=True,
    )


def check_share(checkpoint: CommittedCheckpoint, ctx: WorkerContext) -> None:
    """Checks this rank's share of a checkpoint that is not loaded. Between them, the ranks check it all."""
    with _reading(checkpoint.path):
        index = CheckpointIndex(checkpoint)
        index.check_the_rest()
        chunks = sorted(index.chunks(), key=lambda chunk: chunk.archive)
        first, end = (len(chunks) * rank // ctx.world_size for rank in (ctx.rank, ctx.rank + 1))
        for chunk in chunks[first:end]:
            index.check_chunk(chunk)


def open_checkpoint(checkpoint: CommittedCheckpoint) -> TensorReader:
    with _reading(checkpoint.path):
        return TensorReader(checkpoint)


@no_gc()
def load_checkpoint(
    checkpoint: CommittedCheckpoint, chunks: list[DistributedDataParallel], optimizer: ChainedOptimizer
) -> None:
    """Loads the weights and Adam's state. Adam's settings are not saved, so the recipe's always hold."""
    reader, steps_taken = open_checkpoint(checkpoint), checkpoint.state.adam_steps
    load_selected(reader, chunks, optimizer, steps_taken, checkpointed_weights(chunks), lambda shard: True)


@no_gc()
def load_selected(
    reader: TensorReader,
    chunks: list[DistributedDataParallel],
    optimizer: ChainedOptimizer,
    steps_taken: int,
    weights: list[Weight],
    is_wanted: Callable[[ShardedTensor], bool],
) -> None:
    """Loads those shards of `weights`, and of Adam's state for them, that `is_wanted` selects."""
    load_shards(list(filter(is_wanted, model_shards(chunks, weights))), reader)
    # Second, because in fp32 Adam's copy is the weights themselves, and is the exact one of the two.
    allocate_optimizer_state(optimizer, steps_taken)
    load_shards(list(filter(is_wanted, optimizer_shards(optimizer, weights))), reader)
    for chunk in chunks:
        if isinstance(chunk, FsdpChunk):
            chunk.module.install_optimized_model_weights()
        elif chunk.ddp_config.use_distributed_optimizer:
            chunk.start_param_sync(force_sync=True)


def load_shards(shards: list[ShardedTensor], reader: TensorReader) -> None:
    """Loads in place. All ranks call it: of those that hold a shard, one reads it and sends it to the rest.

    A rank that finds damage sends nothing, and its error ends the generation.
    """
    for shard in shards:
        stored = reader.tensors.get(shard.key)
        if stored is None or not has_shape(shard, stored.shape):
            raise CheckpointLoadError(reader.path, f"it has no {shard.key} of the shape {shard.global_shape}")
    shares = divide(shards)
    with _reading(reader.path):
        reader.fill(_destination(shard) for share in shares if share.is_own for shard in share.shards)
    for share in shares:
        if share.group:
            broadcast_all([shard.data for shard in share.shards], share.owner, share.group)


def _destination(shard: ShardedTensor) -> Destination:
    if shard.allow_shape_mismatch:  # rows of the vocabulary that the checkpoint does not have become 0
        shard.data.zero_()
    return Destination(shard.key, tuple(shard.global_offset), shard.data)


def has_shape(shard: ShardedTensor, shape: tuple[int, ...]) -> bool:
    """Whether the shard's whole tensor has that shape, but for the vocabulary's padding, which may differ."""
    own_axes = slice(1 if shard.allow_shape_mismatch else 0, None)
    return shape[own_axes] == tuple(shard.global_shape[own_axes])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A volume that fails is no damage to the checkpoint, which is tried again."""
    try:
        yield
    except OSError as error:
        raise CheckpointLoadError(path, str(error)) from error
