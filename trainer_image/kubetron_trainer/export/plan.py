"""What one export is of: which checkpoint, in which form and precision."""

from dataclasses import dataclass
from pathlib import Path

import torch

from kubetron.huggingface.architectures.base import HfArchitecture
from kubetron.huggingface.architectures.registry import architecture_for
from kubetron.recipe.problems import either
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.huggingface.pretrained import Pretrained, Warn
from kubetron_trainer.models.config import DTYPES
from kubetron_trainer.storage.checkpoint_store import CommittedCheckpoint
from kubetron_trainer.storage.damage import passed_over
from kubetron_trainer.storage.run_dir import RunDir


@dataclass(frozen=True)
class ExportPlan:
    """All that the writers of one export need to know. Rank 0 sends it to the others."""

    recipe: Recipe
    run_dir: RunDir
    checkpoint: CommittedCheckpoint
    draft: Path
    """Where the files are until all of them are whole."""
    base: CommittedCheckpoint | Pretrained | None = None
    """The frozen weights to merge an adapter into."""
    eos_ids: tuple[int, ...] = ()
    """The ids at which generation must stop."""

    @property
    def architecture(self) -> HfArchitecture:
        return architecture_for(self.recipe.model)

    @property
    def model(self) -> Model:
        """The part of the recipe's model that the export holds."""
        return self.architecture.exported(self.recipe.model)

    @property
    def is_adapter(self) -> bool:
        """Whether LoRA's adapter is exported alone, and not merged into its base."""
        return self.recipe.peft.is_on and self.recipe.export.lora == "adapter"

    @property
    def dtype(self) -> torch.dtype:
        asked = self.recipe.export.precision
        return DTYPES[self.recipe.training.precision if asked == "auto" else asked]


def choose_checkpoint(recipe: Recipe, run_dir: RunDir, warn: Warn, step: int = 0) -> CommittedCheckpoint:
    """The checkpoint of `step`, or with step 0 the one that `export.from` asks for."""
    store, whole = run_dir.checkpoints, run_dir.checkpoints.usable()
    last = store.at_step(step) if step else next(iter(whole), None)
    if last is None:
        raise refusal(_why_none(run_dir, step))
    if last.state.is_untrained:
        raise refusal(f"every update up to step {last.step} was skipped, so nothing was trained; train on")
    if not step and (newest := next(store.intact(), last)).generation == last.generation and newest != last:
        warn(f"export: step {newest.step} has diverged, so it is passed over")
    if not step:
        for damage in store.damages(after=last if recipe.export.source == "last" else None):
            warn(f"export: {passed_over(damage)}")
    if step or recipe.export.source == "last":
        return last
    monitor = recipe.checkpoint.monitor
    # Only losses on the samples that the run evaluates now compare.
    if best := store.best(monitor, 1).get(last.state.validation_key(monitor)):
        return next((found for found in whole if found.path in best), last)
    warn(f"export.from is best, and no checkpoint has a {monitor}, so the last is exported")
    return last


def _why_none(run_dir: RunDir, step: int) -> str:
    store = run_dir.checkpoints
    if damages := store.damages(step=step):
        return f"a checkpoint is damaged: {damages[0]}; restore that file, or export another step"
    if not (steps := sorted({found.step for found in store.intact()})):
        return f"{run_dir} has no whole checkpoint; give the folder of a run that has saved"
    if step:
        return f"{run_dir} has no checkpoint of step {step}; use {either(steps)}"
    return f"every checkpoint in {run_dir} has diverged; `kubetron export --step` takes one all the same"


def refusal(message: str) -> TrainingError:
    """The error for an export that no retry would mend."""
    return TrainingError(Cause.BAD_CONFIGURATION, f"export: {message}")
