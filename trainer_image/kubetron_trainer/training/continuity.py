"""What has changed between a checkpoint and the recipe that goes on from it."""

from collections.abc import Iterator

from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.data.types import Splits
from kubetron_trainer.storage.checkpoint_store import Checkpoint, Position


def first_position(recipe: Recipe, splits: Splits) -> Position:
    evaluated = recipe.evaluation.batches * recipe.training.global_batch_size
    return Position(
        data_order=splits.order,
        vocabulary=splits.vocabulary,
        validation_set=splits.validation_order and f"{splits.validation_order}-{evaluated}",
        decay_steps=recipe.schedule.decay_steps,
        origin=recipe.init_from.to_json(),
        architecture=recipe.megatron.architecture(),
    )


def carried_on(saved: Position, first: Position) -> Position:
    changes = {
        "data_order": first.data_order,
        "validation_set": first.validation_set,
        "decay_steps": first.decay_steps,
    }
    return saved.model_copy(update=changes | {"vocabulary": first.vocabulary or saved.vocabulary})


def ensure_same_vocabulary(checkpoint: Checkpoint, first: Position) -> None:
    """The recipe's name for a tokenizer can stay the same while its files change."""
    saved = checkpoint.marker.position.vocabulary
    if saved and first.vocabulary and saved != first.vocabulary:
        raise TrainingError(
            Cause.FOLDER_MISMATCH,
            f"data.tokenizer has another vocabulary than {checkpoint.path} was trained with; restore it",
        )


def inexactness(recipe: Recipe, saved: Position, first: Position) -> Iterator[str]:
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
