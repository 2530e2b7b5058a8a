"""Every reason that the operator gives. docs/failures.md has an entry for each.

A failed run's reason is the launcher's `Cause`, or one of the last group here.
"""

from dataclasses import dataclass
from enum import StrEnum

from kubetron.report import Cause

MAX_MESSAGE_LENGTH = 8192


class Reason(StrEnum):
    VALID = "Valid"
    INVALID_RECIPE = "InvalidRecipe"
    PROFILE_NOT_FOUND = "ProfileNotFound"
    REJECTED = "Rejected"
    LAUNCH_UNREADABLE = "LaunchUnreadable"

    WAITING_FOR_NODES = "WaitingForNodes"
    WAITING_IN_LINE = "WaitingInLine"
    WAITING_FOR_KUEUE = "WaitingForKueue"
    CANNOT_FIT = "CannotFit"
    GANG_INCOMPLETE = "GangIncomplete"

    WAITING_FOR_PODS = "WaitingForPods"
    PODS_SCHEDULED = "PodsScheduled"
    NAME_IN_USE = "NameInUse"
    CREATE_FAILED = "CreateFailed"
    CLAIM_UNBOUND = "ClaimUnbound"
    UNSCHEDULABLE = "Unschedulable"

    STARTING = "Starting"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    MOUNT_FAILED = "MountFailed"
    CONTAINER_FAILED = "ContainerFailed"
    TRAINING = "Training"
    EXPORTING = "Exporting"
    RECOVERING = "Recovering"
    POD_SILENT = "PodSilent"
    LAUNCHERS_MISSING = "LaunchersMissing"
    LEADER_UNREACHABLE = "LeaderUnreachable"

    STOPPING = "Stopping"
    SUSPENDED = "Suspended"
    RESUMED = "Resumed"
    REOPENED = "Reopened"

    COMPLETED = "Completed"
    WORKLOAD_FAILED = "WorkloadFailed"
    NO_RESULT = "NoResult"


SHORTAGES = {Reason.WAITING_FOR_NODES, Reason.WAITING_IN_LINE, Reason.CANNOT_FIT}
ROUTINE_REASONS = {
    Reason.VALID,
    Reason.WAITING_FOR_NODES,
    Reason.WAITING_IN_LINE,
    Reason.WAITING_FOR_KUEUE,
    Reason.WAITING_FOR_PODS,
    Reason.PODS_SCHEDULED,
    Reason.STARTING,
    Reason.TRAINING,
    Reason.EXPORTING,
    Reason.STOPPING,
    Reason.SUSPENDED,
    Reason.RESUMED,
    Reason.REOPENED,
    Reason.COMPLETED,
}


@dataclass(frozen=True)
class Why:
    reason: Reason | Cause
    message: str

    @property
    def is_trouble(self) -> bool:
        return self.reason not in ROUTINE_REASONS


class RefusedError(Exception):
    """The recipe, or something that it needs made, was turned down."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.why = Why(reason, message)
