"""What may differ between a checkpoint and the recipe that resumes from it.

What has changed between a checkpoint and the recipe that goes on from it.

A checkpoint that holds only an adapter is worth nothing over other weights than it was trained on.

A digest of the frozen weights beneath an adapter, which is the same at every layout.

Each value's bits, in bf16, are multiplied by odd numbers that depend on where it lies in the whole model.
The products add up, modulo 2^64, in any order and over any cut into boxes.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor

from kubetron.huggingface.tensors import numbered, stacked_axes
from kubetron.recipe.base import differences
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer import seeds
from kubetron_trainer.checkpoints.state_dict import base_weights
from kubetron_trainer.data.types import Splits
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint, TrainState

VALUES_AT_ONCE = 1 << 22
MIXERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)


def initial_state(recipe: Recipe, splits: Splits) -> TrainState:
    evaluated = recipe.evaluation.batches * recipe.training.global_batch_size
    return TrainState(
        data_order=splits.order,
        vocabulary=splits.vocabulary,
        validation_set=splits.validation_order and f"{splits.validation_order}-{evaluated}",
        decay_steps=recipe.schedule.decay_steps,
        origin=recipe.init_from.to_json(),
        architecture=recipe.megatron.architecture(),
    )


def resumed_state(saved: TrainState, first: TrainState) -> TrainState:
    changes = {
        "data_order": first.data_order,
        "validation_set": first.validation_set,
        "decay_steps": first.decay_steps,
    }
    return saved.model_copy(update=changes | {"vocabulary": first.vocabulary or saved.vocabulary})


def ensure_same_vocabulary(checkpoint: CommittedCheckpoint, first: TrainState) -> None:
    """The recipe's name for a tokenizer can stay the same while its files change."""
    saved = checkpoint.marker.position.vocabulary
    if saved and first.vocabulary and saved != first.vocabulary:
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"data.tokenizer has another vocabulary than {checkpoint.path} was trained with; restore it",
        )


def resume_warnings(recipe: Recipe, saved: TrainState, first: TrainState) -> Iterator[str]:
    """How a resumed run will differ from an unbroken one."""
    if saved.data_order != first.data_order:
        yield (
            f"the data, training.seed or training.sequenceLength changed after step {saved.step}; "
            f"training goes on at sample {saved.samples} of the new order, "
            "so some text may be repeated or passed over, and text that was trained on may be evaluated"
        )
    if saved.validation_set and first.validation_set and saved.validation_set != first.validation_set:
        yield (
            f"evaluation reads other samples after step {saved.step}, so its losses do not compare with "
            "those before; checkpoint.keepBest keeps the best of each"
        )
    if saved.decay_steps not in (0, first.decay_steps) and recipe.schedule.type != "constant":
        yield (
            f"schedule.decaySteps was {saved.decay_steps} up to step {saved.step} and is now "
            f"{first.decay_steps}, so the learning rate may jump; set it to {saved.decay_steps} if unintended"
        )
    if saved.origin != first.origin and not recipe.peft.is_on:  # whose base is checked by its content
        yield f"initFrom has changed, and has no effect: the run goes on from its own step {saved.step}"
    if recipe.training.precision == "fp8" and recipe.training.fp8.scaling == "delayed":
        yield (
            f"FP8's delayed scales are not in a checkpoint, and start afresh after step {saved.step}; "
            "training.fp8.scaling tensorwise and blockwise keep no state"
        )


def ensure_same_adapter(checkpoint: CommittedCheckpoint, recipe: Recipe) -> None:
    saved = checkpoint.marker.position.adapter or {"method": "none"}
    for name, before, after in differences(saved, recipe.peft.fingerprint()):
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"{checkpoint.path} was trained with peft.{name} {before}, and not {after}; "
            "undo the edit, or use another storage.path",
        )


def with_base_digest(
    position: TrainState,
    recipe: Recipe,
    chunks: list[DistributedDataParallel],
    base: CommittedCheckpoint | None,
    own: CommittedCheckpoint | None,
) -> TrainState:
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
    for shard in (shard for weight in base_weights(chunks) for shard in weight.shards):
        values = shard.data
        if shard.allow_shape_mismatch:  # it has a row for each token, and padding that grows with TP
            values = values[: max(0, vocab_size - shard.global_offset[0])]
        if is_main_replica(shard.replica_id) and values.numel():
            offset = shard.global_offset
            yield part_of(numbered(shard.key, offset), values, offset[stacked_axes(shard.key) :])


def as_text(total: int) -> str:
    return f"{total % 2**64:016x}"


@torch.no_grad()
def part_of(key: str, box: Tensor, offset: Sequence[int]) -> int:
    """What the box at `offset` in one layer's vector or matrix adds."""
    top, left = (0, *offset)[-2:]
    box = torch.atleast_2d(box)
    columns = _factors(key, "columns", left, box.size(1), box.device)
    sums = [(_bits(rows) * columns).sum(1) for rows in box.split(max(1, VALUES_AT_ONCE // box.size(1)))]
    return int((torch.cat(sums) * _factors(key, "rows", top, len(box), box.device)).sum())


def _bits(values: Tensor) -> Tensor:
    return values.bfloat16().view(torch.int16).long()


def _factors(key: str, axis: str, start: int, count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(start, start + count, device=device) + seeds.derive(0, key, axis)
    for mixer in MIXERS:
        mixed = mixed * mixer
        mixed = mixed ^ (mixed >> 31)
    return mixed | 1
