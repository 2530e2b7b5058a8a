"""The messages between the agents and the leader, sent as JSON over a WebSocket.

An agent sends `Join`, and is answered with `Start` once all have joined. While its workers run it sends
`WorkerUpdate` and `Liveness`, and may be sent `Stop` or `Abort`. It sends one `Done` for each `Start`. When
all have, the leader sends `Rejoin` or `End`. `Leaving` and `Dismiss` can come at any time.

None is sent or read until both sides have proved the run's key: see handshake.py.
"""

import time
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from kubetron.report import Absence, Activity, Fault, Identity, Progress, Record, Report, SavedCheckpoint
from kubetron_trainer.contract import Heartbeat

JOIN_PATH = "/join"
EXIT_GRACE_SECONDS = 5  # once one rank has ended, for those that have long waited for it to end too


class Join(Record):
    """An agent's request for a place in the next generation."""

    kind: Literal["join"] = "join"
    identity: Identity
    index: int
    node: str
    pod_uid: str = Field(alias="pod")
    started: float
    """When the agent started. Of two pods with one index, the later wins."""
    step: int | None = None
    """The last step that its workers made. A new leader counts the lost steps from it."""
    leader_fell_silent: bool = False
    """Whether it lost the previous leader to silence, and not to a closed connection."""


class WorkerUpdate(Record):
    """One event or warning of a worker, which its agent passes on."""

    kind: Literal["news"] = "news"
    heartbeat: Heartbeat | None = Field(None, alias="pulse")
    activity: Activity | None = None
    progress: Progress | None = None
    checkpoint: SavedCheckpoint | None = None
    export: str | None = None
    continuation: str | None = None
    warning: str | None = None


class Liveness(Record):
    """Whether an agent's ranks are making progress. It is sent when it changes."""

    kind: Literal["timeliness"] = "timeliness"
    state: Literal["onTime", "overdue", "frozen"]
    """Overdue: no rank here is within its deadline. Frozen: a signal has stopped one for too long."""


class Leaving(Record):
    """An agent's notice that its pod has been told to terminate."""

    kind: Literal["leaving"] = "leaving"


class RankStack(Record):
    """Where one rank was found in a stall."""

    rank: int
    node: str
    lateness: str
    """What it has not done, and for how long."""
    is_frozen: bool = False
    """Whether a signal had stopped it."""
    is_waiting: bool = False
    """Whether it was waiting for other ranks."""
    frames: list[str] = Field([])
    """Of its main thread, the innermost first."""


class Done(Record):
    """How a worker, or all of an agent's workers, ended: finished, stopped, failed or aborted."""

    kind: Literal["done"] = "done"
    finished: bool = False
    """Whether training is complete."""
    fault: Fault | None = None
    is_final: bool = False
    """Whether a retry cannot mend the fault, whatever its cause."""
    traceback: str = ""
    stacks: list[RankStack] = Field([], alias="sightings")


class Start(Record):
    """The leader's order to start the workers of a generation."""

    kind: Literal["start"] = "start"
    generation: int
    store_port: int
    """Of the generation's `env://` store, on the leader's host."""


class Stop(Record):
    """The leader's order to have the workers save and stop."""

    kind: Literal["stop"] = "stop"


class Abort(Record):
    """The leader's order to stop waiting for the workers, and to send `Done`."""

    kind: Literal["abort"] = "abort"
    dump_stacks: bool = Field(False, alias="wantsSightings")


class Rejoin(Record):
    """The leader's order to kill the workers, and to join again."""

    kind: Literal["rejoin"] = "rejoin"


class End(Record):
    """The leader's notice that the run has an outcome."""

    kind: Literal["end"] = "end"
    report: Report
    is_stored: bool
    """Whether the report is in result.json."""


class Dismiss(Record):
    """The end of an agent's connection while the run has no outcome."""

    kind: Literal["dismiss"] = "dismiss"
    reason: str
    is_final: bool
    """Whether the agent must exit. Otherwise the leader may be stale, and the agent looks for another."""


type ToLeader = Join | WorkerUpdate | Liveness | Leaving | Done
type ToAgent = Start | Stop | Abort | Rejoin | End | Dismiss

TO_LEADER: TypeAdapter[ToLeader] = TypeAdapter(Annotated[ToLeader, Field(discriminator="kind")])
TO_AGENT: TypeAdapter[ToAgent] = TypeAdapter(Annotated[ToAgent, Field(discriminator="kind")])


def absence(index: int, last_heard: float) -> Absence:
    """The report's entry for a pod that was last heard at that monotonic time."""
    return Absence(index=index, seconds=round(time.monotonic() - last_heard, 1))
