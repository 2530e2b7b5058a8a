"""`initFrom.checkpoint`: a run's first weights, from another run's folder, which is never written to."""

from pathlib import Path

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.serialization import load_tensors_metadata
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer

from kubetron.recipe.base import differences
from kubetron.recipe.launch import spec_in
from kubetron.recipe.problems import either
from kubetron.recipe.schema.finetune import IN_PLACE_OF_NEMO, NO_NEMO
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.checkpoints import resume
from kubetron_trainer.checkpoints.leftovers import Leftovers
from kubetron_trainer.checkpoints.model_state import base_layout
from kubetron_trainer.checkpoints.optimizer_state import MOMENTS
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.hub import root_for
from kubetron_trainer.storage import checkpoint_store
from kubetron_trainer.storage.checkpoint_store import Checkpoint

# What a new stage of training may change, such as the positions for a longer context.
FREE_FIELDS = ("rope.", "hiddenDropout", "attentionDropout", "initStd", "mtp.lossScale", "moe.balancing")
FREE_FIELDS_OF_EXPERTS = ("auxLossScale", "zLossScale", "biasUpdateRate", "capacityFactor", "padToCapacity")
# In an extracted archive of NeMo 1, and in a checkpoint of NeMo 2.
NEMO_FILES = ("model_config.yaml", "context/model.yaml")


def find(name: str, step: int, run_folder: Path) -> Checkpoint:
    """Step 0 is the newest."""
    folder = root_for(run_folder) / name
    try:
        if any((folder / sign).exists() for sign in NEMO_FILES):
            raise _refusal(f"checkpoint: {NO_NEMO}, and {folder} is one; {IN_PLACE_OF_NEMO}")
        whole = [found for found in checkpoint_store.survey(folder) if isinstance(found, Checkpoint)]
    except OSError as error:
        raise _refusal(f"checkpoint: cannot read {folder} ({error.strerror}); give a run's folder") from None
    if not whole:
        raise _refusal(
            f"checkpoint: {folder} has no whole checkpoint; give the folder that holds checkpoints/"
        )
    chosen = next((found for found in whole if step in (0, found.step)), None)
    if chosen is None:
        steps = either(sorted({found.step for found in whole}))
        raise _refusal(f"step: {folder} has no checkpoint of step {step}; use {steps}")
    if chosen.marker.position.base_digest:
        raise _refusal(
            f"checkpoint: {folder} holds only an adapter; export it merged, and use initFrom.huggingface"
        )
    return chosen


def check(chosen: Checkpoint, recipe: Recipe) -> None:
    origin = recipe.init_from
    if origin.load == "all" and chosen.step >= recipe.training.steps:
        raise _refusal(
            f"load: all goes on after step {chosen.step}; raise training.steps, or load the weights"
        )
    if origin.strict:
        _ensure_same_model(chosen.path.parents[1], chosen, recipe)


def _ensure_same_model(folder: Path, checkpoint: Checkpoint, recipe: Recipe) -> None:
    """Shapes alone would not tell: two models can differ in their heads or vocabulary, and not in those."""
    try:
        theirs = Model.model_validate(spec_in(folder)["model"]).fingerprint()
    except (OSError, ValueError, LookupError):
        raise _refusal(
            f"checkpoint: {folder}/recipe.yaml is unreadable; restore it, or set strict to false"
        ) from None
    free = (*FREE_FIELDS, *(f"moe.{name}" for name in FREE_FIELDS_OF_EXPERTS))
    if not recipe.model.mtp.layers and recipe.init_from.load == "weights":
        free += ("mtp.",)  # the prediction layers may be left behind
    changes = [
        *(
            change
            for change in differences(theirs, recipe.model.fingerprint())
            if not change[0].startswith(free)
        ),
        *differences(checkpoint.marker.position.architecture, recipe.megatron.architecture()),
    ]
    if changes:
        listed = ", ".join(f"{path} is {there} there and {here} here" for path, there, here in changes)
        raise _refusal(
            f"checkpoint: {folder} holds another model: {listed}; match them, or set strict to false"
        )


def load_weights(
    checkpoint: Checkpoint,
    chunks: list[DistributedDataParallel],
    optimizer: ChainedOptimizer,
) -> Leftovers:
    """With Adam's exact copy of them, and without its moments."""
    stored = load_tensors_metadata(str(checkpoint.path))
    moments = tuple(f"optimizer.state.{name}." for name in MOMENTS)
    loaded: set[str] = set()
    unmatched: set[str] = set()

    def is_wanted(shard: ShardedTensor) -> bool:
        shape = stored[shard.key].global_shape if shard.key in stored else None
        own_axes = slice(1 if shard.allow_shape_mismatch else 0, None)  # the vocabulary's padding may differ
        matches = shape is not None and tuple(shape[own_axes]) == tuple(shard.global_shape[own_axes])
        if not shard.key.startswith("optimizer."):
            (loaded if matches else unmatched).add(shard.key)
        return matches and not shard.key.startswith(moments)

    resume.load_part(checkpoint, chunks, optimizer, 0, is_wanted, base_layout(chunks))
    return Leftovers({key for key in stored if not key.startswith("optimizer.")}, loaded, unmatched)


def _refusal(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_CONFIGURATION, f"initFrom.{message}")
