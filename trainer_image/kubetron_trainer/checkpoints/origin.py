"""`initFrom.checkpoint`: a run's first weights, from another run's folder, which is never written to."""

from collections.abc import Callable
from pathlib import Path

from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.serialization import load_tensors_metadata
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer

from kubetron.recipe import yaml_io
from kubetron.recipe.model import Model
from kubetron.recipe.pod_contract import STORAGE_MOUNT
from kubetron.recipe.problems import either
from kubetron.recipe.section import differences
from kubetron.recipe.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.assignment import Assignment, TrainingError
from kubetron_trainer.checkpoints import catalog, resume
from kubetron_trainer.checkpoints.catalog import Checkpoint
from kubetron_trainer.checkpoints.optimizer_state import MOMENTS

# What a new stage of training may change, such as the positions for a longer context.
FREE_FIELDS = ("rope.", "hiddenDropout", "attentionDropout", "initStd", "mtp.lossScale", "moe.balancing")
FREE_FIELDS_OF_EXPERTS = ("auxLossScale", "zLossScale", "biasUpdateRate", "capacityFactor", "padToCapacity")
MAX_NAMES_IN_A_WARNING = 10


def pick(assignment: Assignment) -> Checkpoint | None:
    """Only one rank may call it."""
    recipe, origin = assignment.recipe, assignment.recipe.init_from
    if origin.checkpoint is None:
        return None
    is_on_the_volume = assignment.folder.is_relative_to(STORAGE_MOUNT)
    folder = Path(STORAGE_MOUNT if is_on_the_volume else Path.cwd(), origin.checkpoint)
    try:
        whole = [found for found in catalog.survey(folder) if isinstance(found, Checkpoint)]
    except OSError as error:
        raise _refusal(f"checkpoint: cannot read {folder} ({error.strerror}); give a run's folder") from None
    if not whole:
        raise _refusal(
            f"checkpoint: {folder} has no whole checkpoint; give the folder that holds checkpoints/"
        )
    chosen = next((found for found in whole if origin.step in (0, found.step)), None)
    if chosen is None:
        steps = either(sorted({found.step for found in whole}))
        raise _refusal(f"step: {folder} has no checkpoint of step {origin.step}; use {steps}")
    if origin.load == "all" and chosen.step >= recipe.training.steps:
        raise _refusal(
            f"load: all goes on after step {chosen.step}; raise training.steps, or load the weights"
        )
    if origin.strict:
        _ensure_same_model(folder, chosen, recipe)
    return chosen


def _ensure_same_model(folder: Path, checkpoint: Checkpoint, recipe: Recipe) -> None:
    """Shapes alone would not tell: two models can differ in their heads or vocabulary, and not in those."""
    try:
        (stored,) = yaml_io.load_all((folder / "recipe.yaml").read_bytes())
        theirs = Model.model_validate(stored["spec"]["model"]).fingerprint()
    except (OSError, ValueError, LookupError):
        raise _refusal(
            f"checkpoint: {folder}/recipe.yaml is unreadable; restore it, or set strict to false"
        ) from None
    free = (*FREE_FIELDS, *(f"moe.{name}" for name in FREE_FIELDS_OF_EXPERTS))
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
    warn: Callable[[str], None],
) -> None:
    """With Adam's exact copy of them, and without its moments."""
    stored = load_tensors_metadata(str(checkpoint.path))
    moments = tuple(f"optimizer.state.{name}." for name in MOMENTS)
    unmatched: set[str] = set()

    def is_wanted(shard: ShardedTensor) -> bool:
        shape = stored[shard.key].global_shape if shard.key in stored else None
        own_axes = slice(1 if shard.allow_shape_mismatch else 0, None)  # the vocabulary's padding may differ
        matches = shape is not None and tuple(shape[own_axes]) == tuple(shard.global_shape[own_axes])
        if not matches and not shard.key.startswith("optimizer."):
            unmatched.add(shard.key)
        return matches and not shard.key.startswith(moments)

    resume.load_part(checkpoint, chunks, optimizer, 0, is_wanted)
    if unmatched:
        names = ", ".join(sorted(unmatched)[:MAX_NAMES_IN_A_WARNING])
        warn(
            f"initFrom: {len(unmatched)} weights have no match in {checkpoint.path} and start afresh: {names}"
        )


def _refusal(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_CONFIGURATION, f"initFrom.{message}")
