"""What members and the leader say to each other, as JSON over a WebSocket."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from kubetron.report import Activity, Fault, Identity, Progress, Record, Report, SavedCheckpoint

JOIN_PATH = "/join"


class Join(Record):
    kind: Literal["join"] = "join"
    identity: Identity
    index: int
    node: str
    started: float
    """Of two pods with one index, the later wins."""


class News(Record):
    kind: Literal["news"] = "news"
    activity: Activity | None = None
    progress: Progress | None = None
    checkpoint: SavedCheckpoint | None = None
    warning: str | None = None


class Leaving(Record):
    """The pod has been told to end."""

    kind: Literal["leaving"] = "leaving"


class Done(Record):
    """This member's workers have finished, stopped, failed or been killed."""

    kind: Literal["done"] = "done"
    finished: bool = False
    fault: Fault | None = None
    traceback: str = ""


class Start(Record):
    kind: Literal["start"] = "start"
    generation: int
    store_port: int


class Abort(Record):
    """Kill the workers, and answer with Done."""

    kind: Literal["abort"] = "abort"


class Rejoin(Record):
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


type ToLeader = Join | News | Leaving | Done
type ToMember = Start | Abort | Rejoin | End | Dismiss

TO_LEADER: TypeAdapter[ToLeader] = TypeAdapter(Annotated[ToLeader, Field(discriminator="kind")])
TO_MEMBER: TypeAdapter[ToMember] = TypeAdapter(Annotated[ToMember, Field(discriminator="kind")])
