"""faults.json, which is on the volume so that a new leader goes on with the same counts."""

from collections import Counter
from contextlib import suppress
from typing import Self

from pydantic import Field

from kubetron.recipe.schema.runtime import Recovery
from kubetron.report import MAX_LISTED, Cause, Fault, Identity, Restarts, VersionedRecord
from kubetron_trainer.launcher.root_cause import blamed_node
from kubetron_trainer.storage.atomic import write_atomically
from kubetron_trainer.storage.records import RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

FAULTS_TO_SUSPECT = (2, 3)  # the fewer for a small budget, so that a restart is left to use elsewhere


class FaultLog(VersionedRecord):
    """A run's restarts, the budget that they have used, the nodes to blame, and the work that is kept."""

    identity: Identity
    restarts: Restarts = Restarts()
    charged: int = 0
    """Faults that count against recovery.maxRestarts."""
    blame: dict[str, int] = Field({})
    """Faults by node. No checkpoint clears them."""
    checkpoint_step: int = 0
    furthest_checkpoint_step: int = 0
    """Only passing it renews the budget, so going back and forth does not."""
    step: int | None = None
    """The furthest step that was made and has not been counted as lost."""
    inherited_seconds: float = 0
    """The time of the steps that another run had made, when this one first began to train."""
    saved_seconds: float = 0
    """The time of the steps in the newest checkpoint."""
    loss_curve: str | None = None
    leader_node: str | None = None
    """Set while a generation is open. A leader that finds it set knows that the one before was lost."""
    witness_node: str | None = None
    """The node of a leader that found others silent. If it is replaced, it was the one that was cut off."""

    @classmethod
    def load(cls, run_dir: RunDir, identity: Identity) -> Self:
        """Reads or begins this run's log. An edit or a new attempt keeps the totals, with a new budget."""
        with suppress(FileNotFoundError, RecordError):
            stored = read_record(cls, run_dir.faults)
            if stored.identity == identity:
                return stored
            if stored.identity.uid == identity.uid:
                blame = stored.blame if stored.identity.attempt == identity.attempt else {}
                return stored.replace(
                    identity=identity, charged=0, blame=blame, leader_node=None, witness_node=None
                )
        return cls(identity=identity)

    def store(self, run_dir: RunDir) -> None:
        write_atomically(run_dir.faults, self.model_dump_json(indent=2, exclude_none=True) + "\n")

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def suspect_nodes(self, recovery: Recovery) -> list[str]:
        """The nodes that are blamed often enough to be avoided, the worst first."""
        fewest, most = FAULTS_TO_SUSPECT
        enough = min(max(fewest, recovery.max_restarts), most)
        return [node for node, faults in Counter(self.blame).most_common(MAX_LISTED) if faults >= enough]

    def with_restart(self, fault: Fault) -> Self:
        return self._with_count(fault, 1)

    def with_last_restart_corrected(self, fault: Fault) -> Self:
        """Counts the last restart under this fault instead, once a truer cause is known."""
        last = self.restarts.last
        return (self._with_count(last, -1) if last else self).with_restart(fault)

    def with_failure(self, fault: Fault) -> Self:
        """Records the fault that ends the run, which is no restart."""
        return self.replace(restarts=self.restarts.model_copy(update={"last": fault}))

    def with_checkpoint(self, step: int, seconds: float) -> Self:
        furthest = max(self.checkpoint_step, self.furthest_checkpoint_step)
        return self.replace(
            checkpoint_step=step,
            furthest_checkpoint_step=max(step, furthest),
            saved_seconds=seconds,
            charged=0 if step > furthest else self.charged,
        )

    def with_step(self, step: int) -> Self:
        return self.replace(step=max(step, self.step or 0))

    def rewound_to(self, step: int, seconds: float) -> Self:
        """Counts the steps after that checkpoint as lost. `seconds` is the time of the steps in it."""
        lost = self.restarts.lost_steps + max(0, (self.step or 0) - step)
        return self.replace(
            restarts=self.restarts.model_copy(update={"lost_steps": lost}),
            step=step,
            checkpoint_step=step,
            saved_seconds=seconds,
            inherited_seconds=min(seconds, self.inherited_seconds if self.step is not None else seconds),
        )

    def _with_count(self, fault: Fault, times: int) -> Self:
        by_cause, blame = Counter(self.restarts.by_cause), Counter(self.blame)
        by_cause[fault.cause.value] += times
        if node := blamed_node(fault):
            blame[node] += times * (max(FAULTS_TO_SUSPECT) if fault.cause is Cause.NO_DEVICE else 1)
        restarts = {"count": self.restarts.count + times, "by_cause": dict(+by_cause), "last": fault}
        charge = 0 if fault.cause.is_exempt_from_budget else times
        return self.replace(
            restarts=self.restarts.model_copy(update=restarts),
            charged=max(0, self.charged + charge),
            blame=dict(+blame),
        )
