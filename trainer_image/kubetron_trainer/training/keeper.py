"""What becomes of a run's checkpoints as its loss vouches for them, or fails to."""

from functools import partial
from threading import Thread

from kubetron_trainer.checkpoints import base_copy
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.distributed import Communicator
from kubetron_trainer.storage import atomic, retention
from kubetron_trainer.storage.train_state import TrainState


class CheckpointKeeper:
    """Prunes checkpoints, and gives up those of a failed run. All ranks call it, and rank 0 acts.

    Pruning runs on a thread, since it looks at every file of every checkpoint, and deletes terabytes.
    """

    def __init__(self, ctx: WorkerContext, comm: Communicator) -> None:
        self._ctx, self._comm = ctx, comm
        self._store = ctx.run_dir.checkpoints
        self._unvouched_step: int | None = None
        self._pruning: Thread | None = None
        self._failure: Exception | None = None

    def prune(self, saved_step: int, state: TrainState) -> None:
        """Starts to prune after the commit of `saved_step`. Training has come to `state` since."""
        self._unvouched_step = saved_step if saved_step > state.healthy_step else None
        if self._comm.is_rank_0:
            args = (self._pruning, saved_step, state)
            self._pruning = Thread(target=self._prune_after, args=args, daemon=True)
            self._pruning.start()

    def wait(self) -> None:
        """Waits for the pruning that is under way, and raises its error."""
        if self._pruning:
            self._pruning.join()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def prune_once_healthy(self, state: TrainState) -> None:
        """Prunes what was only kept until the loss had vouched for the last save."""
        if self._unvouched_step is not None and self._unvouched_step <= state.healthy_step:
            self.prune(self._unvouched_step, state)

    def note_divergence(self, state: TrainState, reason: str) -> None:
        """Keeps every later attempt from the saves that the loss has not vouched for."""
        self.wait()  # for the note on the last healthy one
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
        self.wait()
        return self._comm.decide_on_rank_0(partial(self._settle_failure, state))

    def _prune_after(self, earlier: Thread | None, saved_step: int, state: TrainState) -> None:
        if earlier:
            earlier.join()
        try:
            self._prune(saved_step, state)
        except Exception as error:
            self._failure = self._failure or error

    def _prune(self, saved_step: int, state: TrainState) -> None:
        ctx = self._ctx
        with atomic.writing(self._store.path):
            retention.prune(self._store, ctx.generation, saved_step, ctx.recipe, state.healthy_step)
            if not ctx.recipe.peft.is_on and ctx.run_dir.base.path.exists() and self._can_fall_back():
                ctx.ensure_newest()
                base_copy.release(ctx.run_dir)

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
