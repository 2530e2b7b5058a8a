"""What becomes of a run's checkpoints as its loss vouches for them, or fails to."""

from functools import partial

from kubetron.report import Activity
from kubetron_trainer.checkpoints import base_copy
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.distributed import Communicator
from kubetron_trainer.storage import atomic, retention
from kubetron_trainer.storage.train_state import TrainState
from kubetron_trainer.training.progress import ProgressReporter


class CheckpointKeeper:
    """Prunes checkpoints, and gives up those of a failed run. All ranks call it, and rank 0 acts."""

    def __init__(self, ctx: WorkerContext, comm: Communicator, progress: ProgressReporter) -> None:
        self._ctx, self._comm, self._progress = ctx, comm, progress
        self._store = ctx.run_dir.checkpoints
        self._unvouched_step: int | None = None

    def prune(self, saved_step: int, state: TrainState) -> None:
        """Prunes after the commit of `saved_step`. Training has come to `state` since."""
        self._unvouched_step = saved_step if saved_step > state.healthy_step else None
        if self._comm.is_rank_0:
            ctx = self._ctx
            with atomic.writing(self._store.path):
                retention.prune(self._store, ctx.generation, saved_step, ctx.recipe, state.healthy_step)
                if not ctx.recipe.peft.is_on and ctx.run_dir.base.path.exists() and self._can_fall_back():
                    ctx.ensure_newest()
                    base_copy.release(ctx.run_dir)

    def prune_once_healthy(self, state: TrainState) -> None:
        """Prunes what was only kept until the loss had vouched for the last save."""
        if self._unvouched_step is not None and self._unvouched_step <= state.healthy_step:
            self._progress.begin(Activity.SAVING)
            self.prune(self._unvouched_step, state)

    def note_divergence(self, state: TrainState, reason: str) -> None:
        """Keeps every later attempt from the saves that the loss has not vouched for."""
        if self._comm.is_rank_0 and not state.is_untrained:
            with atomic.writing(self._store.path):
                self._store.note_divergence(self._ctx.generation, state.healthy_step, reason)

    def forgive_newest(self) -> None:
        """Makes the checkpoint that a run with `onDivergence: ignore` goes on from an ordinary one."""
        if self._comm.is_rank_0:
            with atomic.writing(self._store.path):
                if (newest := self._store.newest(ignore_divergence=True)) and newest.is_suspect:
                    self._store.forgive(newest, self._ctx.generation)

    def settle_failure(self, state: TrainState) -> str:
        """Says where the next attempt starts, once no save is pending."""
        return self._comm.decide_on_rank_0(partial(self._settle_failure, state))

    def _can_fall_back(self) -> bool:
        """Whether no failure could send the run back to the weights that it began with."""
        return any(found.is_healthy and not found.state.is_untrained for found in self._store.usable())

    def _settle_failure(self, state: TrainState) -> str:
        with atomic.writing(self._store.path):
            if state.is_untrained:  # its saves hold nothing new, and would bring back the loss scale
                for found in reversed(list(self._store.intact())):
                    if found.state.is_untrained:
                        self._store.remove(found.path, self._ctx.generation)
            newest = self._store.newest()
        return f"the next attempt starts {f'from step {newest.step}' if newest else 'afresh'}"
