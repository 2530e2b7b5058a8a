"""Writes a step's metrics to metrics.jsonl, TensorBoard and the console.

metrics.jsonl, TensorBoard and the line on the console.

Takes writes to the run's volume off the training thread.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Semaphore
from typing import TYPE_CHECKING, Literal, Self

from pydantic import ConfigDict

from kubetron.report import Record
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.storage import atomic
from kubetron_trainer.training.engine import StepResult
from kubetron_trainer.training.metrics import Measures
from kubetron_trainer.training.nonfinite import finite

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

TAIL_BYTES = 4096  # many lines
CONSOLE = {
    "loss": "loss {:.4f}",
    "grad_norm": "grad norm {:.3f}",
    "lr": "lr {:.2e}",
    "loss_scale": "loss scale {:g}",
    "skipped": "skipped",
    "step_seconds": "{:.2f} s",
    "validation_loss": "validation loss {:.4f}",
    "test_loss": "test loss {:.4f}",
}

BACKLOG = 1000  # a volume that is further behind does hold up training


class StepMetrics(Record):
    """A value that is not finite is left out. The further keys are the model's auxiliary losses."""

    model_config = ConfigDict(extra="allow")

    step: int
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    loss_scale: float | None = None
    skipped: Literal[True] | None = None
    step_seconds: float | None = None
    validation_loss: float | None = None
    test_loss: float | None = None

    @classmethod
    def of(cls, step: int, measures: Measures, update: StepResult, seconds: float) -> Self:
        return cls(
            step=step,
            loss=finite(measures.loss),
            grad_norm=finite(measures.grad_norm),
            lr=update.lr,
            loss_scale=update.loss_scale,
            skipped=update.is_skipped or None,
            step_seconds=seconds,
            **{name: finite(value) for name, value in measures.auxiliary_losses.items()},
        )

    def describe(self, steps: int) -> str:
        values = ((form, getattr(self, name)) for name, form in CONSOLE.items())
        words = [form.format(value) for form, value in values if value is not None]
        return "  ".join([f"step {self.step:>{len(str(steps))}}/{steps}", *words])


class MetricsLog:
    """Writes beside training. Silent on all ranks but 0."""

    def __init__(self, ctx: WorkerContext, first_step: int) -> None:
        recipe, run_dir = ctx.recipe, ctx.run_dir
        self._ctx, self._path, self._steps = ctx, run_dir.metrics, recipe.training.steps
        self._scribe = BackgroundWriter()
        self._board: SummaryWriter | None = None
        if ctx.rank > 0:
            return
        with atomic.writing(run_dir.path):
            drop_torn_line(self._path)
            if recipe.logging.tensorboard:
                from torch.utils import tensorboard

                # The purge hides what an earlier generation logged past its last checkpoint.
                self._board = tensorboard.SummaryWriter(str(run_dir.tensorboard), purge_step=first_step)

    def write(self, metrics: StepMetrics) -> None:
        if self._ctx.rank == 0:
            self._scribe.submit(partial(self._write, metrics))

    def add_test_loss(self, step: int, loss: float | None) -> None:
        if self._ctx.rank == 0:
            self.flush()
            self.write(self._last_of(step).model_copy(update={"test_loss": loss}))

    def check(self) -> None:
        """Raises the error of an earlier write, and waits for none."""
        self._scribe.raise_failure()

    def wait(self) -> None:
        """For a run that is failing already, whose own error must stand."""
        self._scribe.wait()

    def flush(self) -> None:
        self.wait()
        self.check()

    def close(self) -> None:
        self.flush()
        if self._board:
            self._board.close()

    def _write(self, metrics: StepMetrics) -> None:
        self._ctx.ensure_newest()
        with atomic.writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(metrics.model_dump_json(exclude_none=True) + "\n")
        if self._board:
            with atomic.writing(Path(self._board.log_dir)):
                for name, value in metrics.model_dump(exclude={"step"}, exclude_none=True).items():
                    self._board.add_scalar(name, value, metrics.step)
        print(metrics.describe(self._steps) + "\n", end="", flush=True)  # whole, beside other threads' lines

    def _last_of(self, step: int) -> StepMetrics:
        """The line that stands for a step, whichever generation wrote it."""
        with atomic.writing(self._path), self._path.open("rb") as file:
            lines = [line for line in file if line.startswith(b'{"step":%d,' % step)]
        return StepMetrics.model_validate_json(lines[-1]) if lines else StepMetrics(step=step)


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


class BackgroundWriter:
    """Runs tasks at once and in order. After one has failed it runs no more, and so leaves no gap."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "scribe")
        self._room = Semaphore(BACKLOG)
        self._failure: BaseException | None = None

    def submit(self, task: Callable[[], None]) -> None:
        self._room.acquire()
        self._thread.submit(self._run, task)

    def wait(self) -> None:
        """For all that has been submitted."""
        self._thread.submit(lambda: None).result()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _run(self, task: Callable[[], None]) -> None:
        try:
            if not self._failure:
                task()
        except BaseException as failure:
            self._failure = failure
        finally:
            self._room.release()
