"""A run's faults and kept time, on the volume so that a new leader goes on with the same counts."""

from collections import Counter
from contextlib import suppress
from typing import Self

from pydantic import Field

from kubetron.recipe.schema.runtime import Recovery
from kubetron.report import (
    MAX_LISTED,
    Cause,
    Fault,
    Identity,
    Restarts,
    VersionedRecord,
)
from kubetron_trainer.launcher.root_cause import blamed_node
from kubetron_trainer.storage.atomic import write_atomically
from kubetron_trainer.storage.records import RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

FAULTS_TO_SUSPECT = (2, 3)  # the fewer for a small budget, so that a restart is left to use elsewhere


class FaultLog(VersionedRecord):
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
    """The furthest that was made and has not been counted as lost."""
    inherited_seconds: float = 0
    """The time of the steps that another run had made, when this one first began to train."""
    saved_seconds: float = 0
    """The time of the steps in the newest checkpoint."""
    loss_curve: str | None = None
    leader_node: str | None = None
    """Set while a generation is open, so that the next leader knows when this one was lost."""
    witness_node: str | None = None
    """Of a leader that has found others silent. If it is replaced, it was the one that was cut off."""

    @classmethod
    def load(cls, run_dir: RunDir, identity: Identity) -> Self:
        """An edit or a new attempt keeps the totals and gets a new budget."""
        with suppress(FileNotFoundError, RecordError):
            stored = read_record(cls, run_dir.faults)
            if stored.identity == identity:
                return stored
            if stored.identity.uid == identity.uid:
                blame = stored.blame if stored.identity.attempt == identity.attempt else {}
                return stored.but(
                    identity=identity, charged=0, blame=blame, leader_node=None, witness_node=None
                )
        return cls(identity=identity)

    def store(self, run_dir: RunDir) -> None:
        write_atomically(run_dir.faults, self.model_dump_json(indent=2, exclude_none=True) + "\n")

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def suspects(self, recovery: Recovery) -> list[str]:
        fewest, most = FAULTS_TO_SUSPECT
        enough = min(max(fewest, recovery.max_restarts), most)
        return [node for node, faults in Counter(self.blame).most_common(MAX_LISTED) if faults >= enough]

    def with_restart(self, fault: Fault) -> Self:
        return self._counting(fault, 1)

    def with_last_restart_for(self, fault: Fault) -> Self:
        """Once a truer cause is known."""
        last = self.restarts.last
        return (self._counting(last, -1) if last else self).with_restart(fault)

    def with_failure(self, fault: Fault) -> Self:
        return self.but(restarts=self.restarts.model_copy(update={"last": fault}))

    def with_checkpoint(self, step: int, seconds: float) -> Self:
        furthest = max(self.checkpoint_step, self.furthest_checkpoint_step)
        return self.but(
            checkpoint_step=step,
            furthest_checkpoint_step=max(step, furthest),
            saved_seconds=seconds,
            charged=0 if step > furthest else self.charged,
        )

    def reaching(self, step: int) -> Self:
        return self.but(step=max(step, self.step or 0))

    def going_back_to(self, step: int, seconds: float) -> Self:
        lost = self.restarts.lost_steps + max(0, (self.step or 0) - step)
        return self.but(
            restarts=self.restarts.model_copy(update={"lost_steps": lost}),
            step=step,
            checkpoint_step=step,
            saved_seconds=seconds,
            inherited_seconds=min(seconds, self.inherited_seconds if self.step is not None else seconds),
        )

    def _counting(self, fault: Fault, times: int) -> Self:
        by_cause, blame = Counter(self.restarts.by_cause), Counter(self.blame)
        by_cause[fault.cause.value] += times
        if node := blamed_node(fault):
            blame[node] += times * (max(FAULTS_TO_SUSPECT) if fault.cause is Cause.NO_DEVICE else 1)
        restarts = {"count": self.restarts.count + times, "by_cause": dict(+by_cause), "last": fault}
        return self.but(
            restarts=self.restarts.model_copy(update=restarts),
            charged=max(0, self.charged + times * (not fault.cause.is_free)),
            blame=dict(+blame),
        )
