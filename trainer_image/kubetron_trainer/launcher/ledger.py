"""A run's faults, kept on the volume so that a new leader goes on with the same count and budget."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from kubetron.report import FORMAT_VERSION, Fault, Identity, Record, Restarts
from kubetron_trainer.files import write_atomically

FILE = "faults.json"


class Ledger(Record):
    format_version: int = FORMAT_VERSION
    identity: Identity
    restarts: Restarts = Restarts()
    charged: int = 0
    """Faults that count against recovery.maxRestarts."""
    checkpoint_step: int = 0
    leader_node: str | None = None
    """Set while a generation is open, so that the next leader knows when this one was lost."""

    @classmethod
    def load(cls, folder: Path, identity: Identity) -> Self:
        """An edit or a new attempt keeps the count and gets a new budget."""
        with suppress(FileNotFoundError, ValidationError):
            stored = cls.model_validate_json((folder / FILE).read_bytes())
            if stored.identity == identity:
                return stored
            if stored.identity.uid == identity.uid:
                return cls(identity=identity, restarts=stored.restarts)
        return cls(identity=identity)

    def store(self, folder: Path) -> None:
        write_atomically(folder / FILE, self.model_dump_json(indent=2, exclude_none=True) + "\n")

    def allows_restart(self, fault: Fault, max_restarts: int) -> bool:
        return fault.cause.is_free or (fault.cause.is_retried and self.charged < max_restarts)

    def with_restart(self, fault: Fault) -> Self:
        restarts = Restarts(count=self.restarts.count + 1, last=fault)
        return self.model_copy(
            update={"restarts": restarts, "charged": self.charged + (not fault.cause.is_free)}
        )

    def with_failure(self, fault: Fault) -> Self:
        return self.model_copy(update={"restarts": Restarts(count=self.restarts.count, last=fault)})

    def with_checkpoint(self, step: int) -> Self:
        if step <= self.checkpoint_step:
            return self
        return self.model_copy(update={"checkpoint_step": step, "charged": 0})

    def with_leader(self, node: str | None) -> Self:
        return self.model_copy(update={"leader_node": node})
