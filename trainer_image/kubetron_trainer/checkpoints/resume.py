"""Picks the checkpoint to go on from, and loads it."""

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer
from torch.distributed.checkpoint.api import CheckpointException

from kubetron.report import Cause
from kubetron_trainer import storage
from kubetron_trainer.assignment import Assignment, Link, TrainingError
from kubetron_trainer.checkpoints import catalog
from kubetron_trainer.checkpoints.catalog import Checkpoint
from kubetron_trainer.checkpoints.optimizer_state import allocate_state, optimizer_shards
from kubetron_trainer.models.shards import weights


def pick(assignment: Assignment, link: Link) -> Checkpoint | None:
    """Only one rank may call it: another could see the folder at another moment."""
    with storage.writing(assignment.folder / catalog.FOLDER):
        catalog.remove_unfinished(assignment.folder, assignment.generation)
        for found in catalog.survey(assignment.folder):
            if isinstance(found, Checkpoint):
                return found
            link.warn(f"a damaged checkpoint is passed over: {found}")
    return None


def load(checkpoint: Checkpoint, chunks: list[DistributedDataParallel], optimizer: ChainedOptimizer) -> None:
    """Adam's settings are not in a checkpoint, so the recipe's always hold."""
    _load_in_place([shard for weight in weights(chunks) for shard in weight.shards], checkpoint)
    # Second, because in fp32 Adam's copy is the weights themselves, and is the exact one of the two.
    allocate_state(optimizer, steps_taken=checkpoint.step)
    _load_in_place(list(optimizer_shards(optimizer, weights(chunks))), checkpoint)
    for chunk in chunks:
        if chunk.ddp_config.use_distributed_optimizer:
            chunk.start_param_sync(force_sync=True)


def _load_in_place(shards: list[ShardedTensor], checkpoint: Checkpoint) -> None:
    try:
        dist_checkpointing.load({"shards": shards}, str(checkpoint.path), validate_access_integrity=False)
    except (CheckpointException, CheckpointingException, OSError) as error:
        causes = error.failures.values() if isinstance(error, CheckpointException) else [(error, None)]
        reason = "; ".join(str(cause)[:300] for cause, _ in causes)
        raise TrainingError(
            Cause.STORAGE_ERROR,
            f"cannot load {checkpoint.path}: {reason}; check the volume, "
            "or move that folder away to resume from the checkpoint before it",
        ) from error
