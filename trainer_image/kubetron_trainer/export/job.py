"""What one export is of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from kubetron.huggingface.config import exported
from kubetron.recipe.problems import either
from kubetron.recipe.schema.model import Model
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.huggingface.pretrained import Pretrained
from kubetron_trainer.models.config import DTYPES
from kubetron_trainer.storage import checkpoint_store
from kubetron_trainer.storage.checkpoint_store import Checkpoint


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    run_folder: Path
    checkpoint: Checkpoint
    draft: Path
    """Where the files are until all of them are whole."""
    base: Checkpoint | Pretrained | None = None
    """The frozen weights to merge an adapter into."""
    ends: tuple[int, ...] = ()
    """The ids at which generation must stop."""

    @property
    def model(self) -> Model:
        return exported(self.recipe.model)

    @property
    def is_adapter(self) -> bool:
        return self.recipe.peft.is_on and self.recipe.export.lora == "adapter"

    @property
    def dtype(self) -> torch.dtype:
        asked = self.recipe.export.precision
        return DTYPES[self.recipe.training.precision if asked == "auto" else asked]


def choose_checkpoint(
    recipe: Recipe, run_folder: Path, warn: Callable[[str], None], step: int = 0
) -> Checkpoint:
    whole = [found for found in checkpoint_store.survey(run_folder) if isinstance(found, Checkpoint)]
    if not whole:
        raise refusal(f"{run_folder} has no whole checkpoint; give the folder of a run that has saved")
    if step and step not in (steps := sorted({found.step for found in whole})):
        raise refusal(f"{run_folder} has no checkpoint of step {step}; use {either(steps)}")
    last = next(found for found in whole if step in (0, found.step))
    if step or recipe.export.source == "last":
        return last
    monitor = recipe.checkpoint.monitor
    # Only losses on the samples that the run evaluates now compare.
    for path in checkpoint_store.best(run_folder, monitor, 1).get(
        last.marker.position.yardstick(monitor), {}
    ):
        return next((found for found in whole if found.path == path), last)
    warn(f"export.from is best, and no checkpoint has a {monitor}, so the last is exported")
    return last


def refusal(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_CONFIGURATION, f"export: {message}")
