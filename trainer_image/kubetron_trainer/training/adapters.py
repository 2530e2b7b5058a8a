"""A checkpoint that holds only an adapter is worth nothing over other weights than it was trained on."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.distributed import DistributedDataParallel

from kubetron.huggingface.tensors import numbered, stacked_axes
from kubetron.recipe.base import differences
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.checkpoints.base_digest import as_text, part_of
from kubetron_trainer.checkpoints.model_state import base_layout
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.storage.checkpoint_store import Checkpoint, Position


def ensure_same_adapter(checkpoint: Checkpoint, recipe: Recipe) -> None:
    saved = checkpoint.marker.position.adapter or {"method": "none"}
    for name, before, after in differences(saved, recipe.peft.fingerprint()):
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"{checkpoint.path} was trained with peft.{name} {before}, and not {after}; "
            "undo the edit, or use another storage.path",
        )


def on_this_base(
    position: Position,
    recipe: Recipe,
    chunks: list[DistributedDataParallel],
    base: Checkpoint | None,
    own: Checkpoint | None,
) -> Position:
    """All ranks call it, once the frozen weights are loaded. `base` is initFrom's checkpoint, if any."""
    if not recipe.peft.is_on:
        return position
    digest = _base_digest(chunks, recipe.model.vocab_size)
    if own and (saved := own.marker.position).base_digest != digest:
        origin = (
            saved.origin.get("huggingface") or f"step {saved.base_step} of {saved.origin.get('checkpoint')}"
        )
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"initFrom gives other weights than the adapter in {own.path} was trained on, which were those "
            f"of {origin}; restore them, undo an edit of initFrom or training.precision, "
            "or use another storage.path",
        )
    pins = {
        "adapter": recipe.peft.fingerprint(),
        "base_digest": digest,
        "base_step": base.step if base else 0,
    }
    return position.model_copy(update=pins)


def _base_digest(chunks: list[DistributedDataParallel], vocab_size: int) -> str:
    # In two halves, whose sums over the ranks cannot overflow.
    halves = divmod(sum(_parts(chunks, vocab_size)) % 2**64, 2**32)
    sums = torch.tensor(halves, device=torch.cuda.current_device())
    dist.all_reduce(sums)
    high, low = sums.tolist()
    return as_text((high << 32) + low)


def _parts(chunks: list[DistributedDataParallel], vocab_size: int) -> Iterator[int]:
    for shard in (shard for weight in base_layout(chunks) for shard in weight.shards):
        values = shard.data
        if shard.allow_shape_mismatch:  # it has a row for each token, and padding that grows with TP
            values = values[: max(0, vocab_size - shard.global_offset[0])]
        if is_main_replica(shard.replica_id) and values.numel():
            offset = shard.global_offset
            yield part_of(numbered(shard.key, offset), values, offset[stacked_axes(shard.key) :])
