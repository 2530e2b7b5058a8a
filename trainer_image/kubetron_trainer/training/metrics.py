"""metrics.jsonl, TensorBoard and the line on the console."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from kubetron.recipe.spec import Recipe
from kubetron.report import Record
from kubetron_trainer import storage

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

FILE = "metrics.jsonl"
TAIL_BYTES = 4096  # many lines


class StepMetrics(Record):
    step: int
    loss: float
    grad_norm: float
    lr: float
    step_seconds: float
    validation_loss: float | None = None

    def describe(self, steps: int) -> str:
        line = (
            f"step {self.step:>{len(str(steps))}}/{steps}  loss {self.loss:.4f}  "
            f"grad norm {self.grad_norm:.3f}  lr {self.lr:.2e}  {self.step_seconds:.2f} s"
        )
        return line if self.validation_loss is None else f"{line}  validation loss {self.validation_loss:.4f}"


class MetricsLog:
    def __init__(self, recipe: Recipe, run_folder: Path, first_step: int) -> None:
        self._path, self._steps = run_folder / FILE, recipe.training.steps
        self._board: SummaryWriter | None = None
        with storage.writing(run_folder):
            drop_torn_line(self._path)
            if recipe.logging.tensorboard:
                from torch.utils import tensorboard

                # The purge hides what an earlier generation logged past its last checkpoint.
                self._board = tensorboard.SummaryWriter(
                    str(run_folder / "tensorboard"), purge_step=first_step
                )

    def write(self, metrics: StepMetrics) -> None:
        with storage.writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(metrics.model_dump_json(exclude_none=True) + "\n")
        if self._board:
            with storage.writing(Path(self._board.log_dir)):
                for name, value in metrics.model_dump(exclude={"step"}, exclude_none=True).items():
                    self._board.add_scalar(name, value, metrics.step)
        print(metrics.describe(self._steps), flush=True)

    def close(self) -> None:
        if self._board:
            self._board.close()


def drop_torn_line(path: Path) -> None:
    """A crash can leave part of a line, which the next one would be joined to."""
    with path.open("a+b") as file:
        end = size = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(0, end - TAIL_BYTES))
            whole_lines = file.read(end - start).rfind(b"\n") + 1
            end = start + whole_lines
            if whole_lines:
                break
        if end < size:
            file.truncate(end)
