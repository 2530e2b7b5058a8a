"""The state of a run, as one pass of the controller finds it."""

from dataclasses import dataclass
from enum import Enum, auto

from kubetron.controller.reasons import Why
from kubetron.controller.status import Phase, Release
from kubetron.report import Fault


class Action(Enum):
    NONE = auto()
    START = auto()
    STOP = auto()


@dataclass(frozen=True)
class State:
    phase: Phase
    why: Why
    action: Action = Action.NONE
    is_scheduled: bool = False
    is_settled: bool = False
    """Nothing will change until someone edits something."""
    fault: Fault | None = None
    """One that no launcher could report."""
    wants_pods: bool = False
    is_incomplete: bool = False
    """The run has been given nodes, and not all of its pods are there to use them."""
    release: Release | None = None
    """It has been so for too long."""
