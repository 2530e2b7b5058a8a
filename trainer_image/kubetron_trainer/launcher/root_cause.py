"""Picks the fault that caused a generation's other faults, and says whether a node is to blame for it."""

import re
from collections.abc import Iterable

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.protocol import Done

# When a rank vanishes its peers raise connection errors or wait, often before anyone has noticed.
MAY_BE_SECONDARY = (Cause.WORKER_KILLED, Cause.STALLED, Cause.WORKER_ERROR)
_PRECEDENCE = (Cause.NODE_LOST, Cause.POD_LOST, *MAY_BE_SECONDARY)  # any other cause goes before these
_DEVICE_ERROR = re.compile(r"\b(ECC|Xid|NVLink|CUDA error(?!: device-side assert)|unhandled cuda error)")


def root_cause(results: Iterable[Done], *, is_interrupted: bool) -> Done | None:
    """The result whose fault is the least likely to be secondary; of equals, the first to have arrived.

    `is_interrupted` says that the workers were told to stop, as in an eviction, which explains such faults.
    """
    first = min((result for result in results if result.fault), key=_precedence, default=None)
    if first and first.fault and is_interrupted and first.fault.cause in (Cause.POD_LOST, *MAY_BE_SECONDARY):
        return first.model_copy(update={"fault": as_interruption(first.fault)})
    return first


def as_interruption(fault: Fault) -> Fault:
    return fault.model_copy(update={"cause": Cause.INTERRUPTED})


def blamed_node(fault: Fault) -> str | None:
    """The node to blame, if any. An error of the recipe or the code would be raised on every node."""
    if fault.cause is Cause.WORKER_ERROR:
        return fault.node if _DEVICE_ERROR.search(fault.message) else None
    blames = fault.cause in (Cause.WORKER_KILLED, Cause.STALLED, Cause.NODE_LOST, Cause.NO_DEVICE)
    return fault.node if blames else None


def _precedence(result: Done) -> int:
    assert result.fault is not None
    cause = result.fault.cause
    return _PRECEDENCE.index(cause) if cause in _PRECEDENCE else -1
