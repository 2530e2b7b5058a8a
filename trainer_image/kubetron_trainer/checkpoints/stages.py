"""What a checkpoint hands on to the next stage of training: its model, and the longest context trained."""

from kubetron.recipe.schema.model import Model
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.history import trained_spec
from kubetron_trainer.storage.run_dir import RunDir


def trained_model(checkpoint: CommittedCheckpoint) -> Model | None:
    """The `model` that a checkpoint holds, or None if its recipe is lost."""
    try:
        return Model.model_validate(trained_spec(checkpoint)["model"])
    except TrainingError:
        return None


def earlier_stage(run_dir: RunDir, name: str | None) -> CommittedCheckpoint | None:
    """The newest checkpoint of the run that an `initFrom.checkpoint` names, if that is still there."""
    try:
        return RunDir(run_dir.root / name).checkpoints.newest() if name else None
    except (OSError, TrainingError):
        return None


def longest_context(checkpoint: CommittedCheckpoint | None) -> int:
    """The longest sequence that trained a checkpoint's weights, in its own run or in one before it.

    A marker of release 0.1.0 does not say, so the recipes of its stages are read, while they last.
    """
    longest, seen = 0, set()
    while checkpoint and checkpoint.path not in seen:
        if checkpoint.state.longest_context:
            return max(longest, checkpoint.state.longest_context)
        seen.add(checkpoint.path)
        try:
            longest = max(longest, trained_spec(checkpoint)["training"]["sequenceLength"])
        except TrainingError:
            break
        run_dir = RunDir(checkpoint.path.parents[1])
        checkpoint = earlier_stage(run_dir, checkpoint.state.origin.get("checkpoint"))
    return longest
