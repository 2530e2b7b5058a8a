"""What members and the leader say to each other, as JSON over a WebSocket."""

import time
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from kubetron.report import (
    Absence,
    Activity,
    Fault,
    Identity,
    Progress,
    Record,
    Report,
    SavedCheckpoint,
)
from kubetron_trainer.contract import Heartbeat

JOIN_PATH = "/join"

PARTING_SECONDS = 5  # once one rank has ended, for those that have long waited for it to end too


class Join(Record):
    kind: Literal["join"] = "join"
    identity: Identity
    index: int
    node: str
    pod: str
    started: float
    """Of two pods with one index, the later wins."""
    step: int | None = None
    """The last that its workers made. A new leader counts the lost steps from it."""
    leader_fell_silent: bool = False
    """Whether that is how it lost the leader before."""


class WorkerUpdate(Record):
    kind: Literal["news"] = "news"
    pulse: Heartbeat | None = None
    activity: Activity | None = None
    progress: Progress | None = None
    checkpoint: SavedCheckpoint | None = None
    export: str | None = None
    warning: str | None = None


class Liveness(Record):
    """Sent when it changes. Overdue: no worker here is within the deadline of what it is doing."""

    kind: Literal["timeliness"] = "timeliness"
    state: Literal["onTime", "overdue", "frozen"]


class RankStack(Record):
    """One rank, as it was found in a stall."""

    rank: int
    node: str
    lateness: str
    """What it has not done, and for how long."""
    is_frozen: bool = False
    is_waiting: bool = False
    """For other ranks."""
    frames: list[str] = Field([])
    """Of its main thread, the innermost first."""


class Leaving(Record):
    """The pod has been told to end."""

    kind: Literal["leaving"] = "leaving"


class Done(Record):
    """This member's workers have finished, stopped, failed or been killed."""

    kind: Literal["done"] = "done"
    finished: bool = False
    fault: Fault | None = None
    is_final: bool = False
    """A retry cannot mend the fault, whatever its cause."""
    traceback: str = ""
    sightings: list[RankStack] = Field([])


class Start(Record):
    kind: Literal["start"] = "start"
    generation: int
    store_port: int


class Stop(Record):
    """Have the workers save and stop."""

    kind: Literal["stop"] = "stop"


class Abort(Record):
    """Give up on the workers, and answer with Done."""

    kind: Literal["abort"] = "abort"
    wants_sightings: bool = False


class Rejoin(Record):
    """Kill the workers, and join again."""

    kind: Literal["rejoin"] = "rejoin"


class End(Record):
    kind: Literal["end"] = "end"
    report: Report
    is_stored: bool
    """Whether the report is in result.json."""


class Dismiss(Record):
    kind: Literal["dismiss"] = "dismiss"
    reason: str
    is_final: bool
    """Otherwise it may be the leader that is stale, and the member should look for another."""


def replaced(index: int) -> Dismiss:
    return Dismiss(reason=f"a newer pod has index {index}", is_final=True)


type ToLeader = Join | WorkerUpdate | Liveness | Leaving | Done
type ToMember = Start | Stop | Abort | Rejoin | End | Dismiss

TO_LEADER: TypeAdapter[ToLeader] = TypeAdapter(Annotated[ToLeader, Field(discriminator="kind")])
TO_MEMBER: TypeAdapter[ToMember] = TypeAdapter(Annotated[ToMember, Field(discriminator="kind")])


def absence(index: int, last_heard: float) -> Absence:
    return Absence(index=index, seconds=round(time.monotonic() - last_heard, 1))
