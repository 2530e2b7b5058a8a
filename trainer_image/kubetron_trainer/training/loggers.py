"""The loggers of a step's metrics: metrics.jsonl, TensorBoard and the console.

A logger is a `MetricsLogger` in `LOGGERS`. `MetricsWriter` feeds each the same `StepMetrics`, on rank 0 alone
and on a thread of its own, so that a slow volume does not hold up training.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Semaphore
from typing import Protocol

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.storage import atomic
from kubetron_trainer.training.metrics import StepMetrics

TAIL_BYTES = 4096  # many lines
MAX_BACKLOG = 1000  # a volume that is further behind does hold up training
CONSOLE_FORMATS = {
    "loss": "loss {:.4f}",
    "grad_norm": "grad norm {:.3f}",
    "lr": "lr {:.2e}",
    "loss_scale": "loss scale {:g}",
    "skipped": "skipped",
    "step_seconds": "{:.2f} s",
    "validation_loss": "validation loss {:.4f}",
    "test_loss": "test loss {:.4f}",
}


class MetricsLogger(Protocol):
    """A place to which a run's metrics go. Rank 0 makes one in each generation."""

    def __init__(self, ctx: WorkerContext, first_step: int) -> None:
        """An earlier generation may have logged `first_step` and later ones, past its last checkpoint."""

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return True

    def log(self, metrics: StepMetrics) -> None:
        """Logs one step. A step may come again, and its last values stand. An error fails the run."""

    def close(self) -> None:
        """Ends the log of a run that has finished or stopped. A run that fails does not call it."""
        return


class JsonLinesLogger(MetricsLogger):
    """Appends a line for each step to metrics.jsonl."""

    def __init__(self, ctx: WorkerContext, first_step: int) -> None:
        self._path = ctx.run_dir.metrics
        with atomic.writing(ctx.run_dir.path):
            _drop_torn_line(self._path)

    def log(self, metrics: StepMetrics) -> None:
        with atomic.writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(metrics.model_dump_json(exclude_none=True) + "\n")


class TensorBoardLogger(MetricsLogger):
    """Writes each metric as a scalar, under its key in metrics.jsonl."""

    def __init__(self, ctx: WorkerContext, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._folder = ctx.run_dir.tensorboard
        with atomic.writing(ctx.run_dir.path):
            # The purge hides what an earlier generation logged past its last checkpoint.
            self._writer = SummaryWriter(str(self._folder), purge_step=first_step)

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return recipe.logging.tensorboard

    def log(self, metrics: StepMetrics) -> None:
        with atomic.writing(self._folder):
            for name, value in metrics.model_dump(exclude={"step"}, exclude_none=True).items():
                self._writer.add_scalar(name, value, metrics.step)

    def close(self) -> None:
        self._writer.close()


class ConsoleLogger(MetricsLogger):
    """Prints a line for each step, for people to read."""

    def __init__(self, ctx: WorkerContext, first_step: int) -> None:
        self._steps = ctx.recipe.training.steps

    def log(self, metrics: StepMetrics) -> None:
        parts = [f"step {metrics.step:>{len(str(self._steps))}}/{self._steps}"]
        for name, form in CONSOLE_FORMATS.items():
            if (value := getattr(metrics, name)) is not None:
                parts.append(form.format(value))
        print("  ".join(parts) + "\n", end="", flush=True)  # one write, beside other threads' lines


# In the order in which they are fed: a step on the console is already in the files.
LOGGERS: dict[str, type[MetricsLogger]] = {
    "jsonl": JsonLinesLogger,
    "tensorboard": TensorBoardLogger,
    "console": ConsoleLogger,
}


class MetricsWriter:
    """Feeds the recipe's loggers beside training. On all ranks but 0 it does nothing."""

    def __init__(self, ctx: WorkerContext, first_step: int) -> None:
        self._ctx = ctx
        self._background = BackgroundWriter()
        self._loggers: list[MetricsLogger] = []
        if ctx.rank == 0:
            self._loggers = [
                kind(ctx, first_step) for kind in LOGGERS.values() if kind.is_enabled(ctx.recipe)
            ]

    def write(self, metrics: StepMetrics) -> None:
        if self._ctx.rank == 0:
            self._background.submit(partial(self._write, metrics))

    def add_test_loss(self, step: int, loss: float | None) -> None:
        """Logs a step again, with the test loss beside the values that it had."""
        if self._ctx.rank == 0:
            self.flush()
            logged = _read_step(self._ctx.run_dir.metrics, step)
            self.write(logged.model_copy(update={"test_loss": loss}))

    def raise_failure(self) -> None:
        """Raises the error of an earlier write, and waits for none."""
        self._background.raise_failure()

    def wait(self) -> None:
        """Waits for all writes and raises no error of theirs, for a failing run whose own must stand."""
        self._background.wait()

    def flush(self) -> None:
        self.wait()
        self.raise_failure()

    def close(self) -> None:
        self.flush()
        for logger in self._loggers:
            logger.close()

    def _write(self, metrics: StepMetrics) -> None:
        self._ctx.ensure_newest()
        for logger in self._loggers:
            logger.log(metrics)


class BackgroundWriter:
    """Runs tasks in order on one thread. After one has failed it runs no more, and so leaves no gap."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._slots = Semaphore(MAX_BACKLOG)
        self._failure: BaseException | None = None

    def submit(self, task: Callable[[], None]) -> None:
        self._slots.acquire()
        self._thread.submit(self._run, task)

    def wait(self) -> None:
        """Waits for all that has been submitted."""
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
            self._slots.release()


def _read_step(path: Path, step: int) -> StepMetrics:
    """The last line of a step, whichever generation wrote it."""
    with atomic.writing(path), path.open("rb") as file:
        lines = [line for line in file if line.startswith(b'{"step":%d,' % step)]
    return StepMetrics.model_validate_json(lines[-1]) if lines else StepMetrics(step=step)


def _drop_torn_line(path: Path) -> None:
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
