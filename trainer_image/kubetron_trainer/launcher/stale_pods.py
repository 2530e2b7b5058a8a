"""How a stale pod finds out that it has been replaced, or that its run has ended.

A pod that is cut off from the cluster can live on beside its replacement, and its kubelet may even start it
again. So the leader records in roster.json which pods have held each index. A launcher reads that when it
starts and before each connection to the leader, and the leader checks it when an agent joins.
"""

from contextlib import suppress
from typing import Self

from pydantic import Field

from kubetron.report import Identity, VersionedRecord
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.launcher.protocol import Dismiss, End
from kubetron_trainer.storage.atomic import write_atomically
from kubetron_trainer.storage.records import RecordError, read_record
from kubetron_trainer.storage.run_dir import RunDir

PODS_PER_INDEX = 4  # that the roster remembers


class Roster(VersionedRecord):
    """The contents of roster.json: which pods have held each index, and where the leader is."""

    identity: Identity | None = None
    leader_address: str | None = None
    """A new leader is found by this sooner than by its name, which resolvers cache."""
    pods: dict[int, list[str]] = Field({})
    """The pods' UIDs by index. The last one holds it."""

    @classmethod
    def load(cls, run_dir: RunDir) -> Self:
        with suppress(OSError, RecordError):
            return read_record(cls, run_dir.roster)
        return cls()

    def store(self, run_dir: RunDir) -> None:
        write_atomically(run_dir.roster, self.model_dump_json(exclude_none=True) + "\n")

    def is_replaced(self, index: int, pod_uid: str) -> bool:
        return pod_uid in self.pods.get(index, [])[:-1]

    def with_leader(self, identity: Identity, pod_uid: str, address: str | None) -> Self:
        return self.with_pods({0: pod_uid}).model_copy(
            update={"identity": identity, "leader_address": address}
        )

    def with_pods(self, uid_by_index: dict[int, str]) -> Self:
        changes = {
            index: [*before, uid][-PODS_PER_INDEX:]
            for index, uid in uid_by_index.items()
            if uid not in (before := self.pods.get(index, []))
        }
        return self.model_copy(update={"pods": self.pods | changes})


def check_ended_or_replaced(config: LauncherConfig, roster: Roster) -> End | Dismiss | None:
    """What the leader would say to this pod, if the volume shows that it has nothing left to do."""
    if result := config.run_dir.read_result(config.identity):
        return End(report=result, is_stored=True)
    if roster.is_replaced(config.index, config.pod_uid):
        return dismiss_as_replaced(config.index)
    return None


def dismiss_as_replaced(index: int) -> Dismiss:
    return Dismiss(reason=f"a newer pod has index {index}", is_final=True)
