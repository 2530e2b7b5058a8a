"""What may differ between a checkpoint and the recipe that resumes from it.

A difference that would make the weights mean something else is refused. One that only keeps the run from
equalling an unbroken one is a warning.
"""

from collections.abc import Iterator

from megatron.core.distributed import DistributedDataParallel

from kubetron.recipe.base import Json, differences
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.checkpoints.base_digest import base_digest
from kubetron_trainer.data.types import Splits
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.history import kept_decay
from kubetron_trainer.storage.train_state import TrainState

MASKED = "-documentMask"  # ends the name of a validation set, whose samples then have another loss


def initial_state(recipe: Recipe, splits: Splits) -> TrainState:
    """The state at step 0 of a run with this recipe and data."""
    evaluated = recipe.evaluation.batches * recipe.training.global_batch_size
    masked = MASKED if recipe.data.document_mask else ""
    return TrainState(
        data_order=splits.order,
        data=splits.state,
        vocabulary=splits.vocabulary,
        documents=recipe.data.tokenizer.documents | splits.documents,
        chat_templates=splits.chat_templates,
        validation_set=splits.validation_order and f"{splits.validation_order}-{evaluated}{masked}",
        decay_steps=recipe.schedule.decay_steps,
        origin=recipe.init_from.to_json(),
        architecture=recipe.megatron.architecture(),
    )


def resumed_state(saved: TrainState, initial: TrainState) -> TrainState:
    """The `saved` state, with the data and the schedule that the recipe has now."""
    changes = {
        "data_order": initial.data_order,
        "data": initial.data or saved.data,
        "documents": initial.documents or saved.documents or {},
        "chat_templates": initial.chat_templates,
        "validation_set": initial.validation_set,
        "decay_steps": initial.decay_steps,
    }
    return saved.model_copy(update=changes | {"vocabulary": initial.vocabulary or saved.vocabulary})


def resume_warnings(recipe: Recipe, saved: TrainState, initial: TrainState) -> Iterator[str]:
    """How a resumed run will differ from an unbroken one."""
    if saved.data_order != initial.data_order:
        outcome = f"training goes on at sample {saved.samples} of the new order, so some text may be repeated"
        if initial.data and initial.data.first_sample == saved.samples:
            outcome = "each source goes on from its own place, and one with new content from its start"
        elif initial.validation_set and initial.data and any(each.split for each in initial.data.sources):
            outcome += ", and data.split may now hold out some that was trained on"
        yield (
            f"the data, training.seed or training.sequenceLength changed after step {saved.step}, "
            f"or this release has mended how the data is tokenized; {outcome}"
        )
    if recipe.data.traits.has_neighbors and saved.step and not saved.history:  # which 0.1.0 did not keep
        yield (
            f"after step {saved.step}, a neighbor that is an exact copy of its chunk and the continuation is "
            "masked, which release 0.1.0 showed; the loss may rise"
        )
    if saved.validation_set and initial.validation_set and saved.validation_set != initial.validation_set:
        is_remasked = saved.validation_set.endswith(MASKED) != initial.validation_set.endswith(MASKED)
        change = "has another data.documentMask" if is_remasked else "reads other samples"
        yield (
            f"evaluation {change} after step {saved.step}, so its losses do not compare with "
            "those before; checkpoint.keepBest keeps the best of each"
        )
    if kept_decay(saved) not in (None, 0, initial.decay_steps) and recipe.schedule.type != "constant":
        yield (
            f"schedule.decaySteps was {saved.decay_steps} up to step {saved.step} and is now "
            f"{initial.decay_steps}, so the learning rate may jump; "
            f"set it to {saved.decay_steps} if unintended"
        )
    if recipe.training.precision == "fp8" and recipe.training.fp8.scaling == "delayed":
        yield (
            f"FP8's delayed scales are not in a checkpoint, and start afresh after step {saved.step}; "
            "training.fp8.scaling tensorwise and blockwise keep no state"
        )


def ensure_same_architecture(checkpoint: CommittedCheckpoint, recipe: Recipe) -> None:
    """Refuses a change of what `megatron.transformer` adds to the model."""
    _ensure_same(
        checkpoint, "megatron.transformer", checkpoint.state.architecture, recipe.megatron.architecture()
    )


def ensure_same_adapter(checkpoint: CommittedCheckpoint, recipe: Recipe) -> None:
    """Refuses a change of the shape of `peft`, or of whether it is on."""
    _ensure_same(
        checkpoint, "peft", checkpoint.state.adapter or {"method": "none"}, recipe.peft.fingerprint()
    )


def with_base_digest(
    state: TrainState,
    recipe: Recipe,
    chunks: list[DistributedDataParallel],
    base: CommittedCheckpoint | None,
    resumed: CommittedCheckpoint | None,
) -> TrainState:
    """`state` with what an adapter is trained on. Other weights than those of `resumed` are refused.

    All ranks call it, once the frozen weights are loaded. `base` is initFrom's checkpoint, if any.
    """
    if not recipe.peft.is_on:
        return state
    digest = base_digest(chunks, recipe.model.vocab_size)
    if resumed and (saved := resumed.state).base_digest != digest:
        origin = (
            saved.origin.get("huggingface") or f"step {saved.base_step} of {saved.origin.get('checkpoint')}"
        )
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"initFrom gives other weights than the adapter in {resumed.path} was trained on, which were "
            f"those of {origin}; restore them, undo an edit of initFrom or training.precision, "
            "or use another storage.path",
        )
    fields = {
        "adapter": recipe.peft.fingerprint(),
        "base_digest": digest,
        "base_step": base.step if base else 0,
    }
    return state.model_copy(update=fields)


def _ensure_same(checkpoint: CommittedCheckpoint, section: str, saved: Json, asked: Json) -> None:
    for name, before, after in differences(saved, asked):
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"{checkpoint.path} was trained with {section}.{name} {before}, and not {after}; "
            "undo the edit, or use another storage.path",
        )
