"""Which pods have held each index, kept on the volume so that a replaced pod can tell, and stays out."""

from contextlib import suppress
from typing import Self

from pydantic import Field

from kubetron.report import Identity, VersionedRecord
from kubetron_trainer.storage.atomic import write_atomically
from kubetron_trainer.storage.records import RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

REMEMBERED = 4  # pods for each index


class Roster(VersionedRecord):
    identity: Identity | None = None
    leader_address: str | None = None
    """A new leader is found by this sooner than by its name, which resolvers cache."""
    pods: dict[int, list[str]] = Field({})
    """By index. The last holds it."""

    @classmethod
    def load(cls, run_dir: RunDir) -> Self:
        with suppress(OSError, RecordError):
            return read_record(cls, run_dir.roster)
        return cls()

    def store(self, run_dir: RunDir) -> None:
        write_atomically(run_dir.roster, self.model_dump_json(exclude_none=True) + "\n")

    def has_replaced(self, index: int, pod: str) -> bool:
        return pod in self.pods.get(index, [])[:-1]

    def with_leader(self, identity: Identity, pod: str, address: str | None) -> Self:
        return self.with_holders({0: pod}).model_copy(
            update={"identity": identity, "leader_address": address}
        )

    def with_holders(self, holders: dict[int, str]) -> Self:
        changes = {
            index: [*before, pod][-REMEMBERED:]
            for index, pod in holders.items()
            if pod not in (before := self.pods.get(index, []))
        }
        return self.model_copy(update={"pods": self.pods | changes})
