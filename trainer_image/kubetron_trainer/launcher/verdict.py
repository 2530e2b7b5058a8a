"""Which of a generation's faults is the cause, which are its echoes, and whether a node is to blame."""

import re
from collections.abc import Iterable

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.protocol import Done

# When a rank vanishes its peers raise connection errors or wait, often before anyone has noticed.
MAY_BE_ECHOES = (Cause.WORKER_KILLED, Cause.STALLED, Cause.WORKER_ERROR)
_LEAST_TELLING_LAST = (Cause.NODE_LOST, Cause.POD_LOST, *MAY_BE_ECHOES)
_DEVICE_TROUBLE = re.compile(r"\b(ECC|Xid|NVLink|CUDA error(?!: device-side assert)|unhandled cuda error)")


def root_cause(answers: Iterable[Done], *, someone_is_leaving: bool) -> Done | None:
    """`answers` are in the order in which they arrived."""
    first = min((answer for answer in answers if answer.fault), key=_vagueness, default=None)
    if first and first.fault and someone_is_leaving and first.fault.cause in (Cause.POD_LOST, *MAY_BE_ECHOES):
        return first.model_copy(update={"fault": as_interruption(first.fault)})
    return first


def as_interruption(fault: Fault) -> Fault:
    return fault.model_copy(update={"cause": Cause.INTERRUPTED})


def blamed_node(fault: Fault) -> str | None:
    """An error of the recipe or the code would be raised on any node, so only the device's errors count."""
    if fault.cause is Cause.WORKER_ERROR:
        return fault.node if _DEVICE_TROUBLE.search(fault.message) else None
    blames = fault.cause in (Cause.WORKER_KILLED, Cause.STALLED, Cause.NODE_LOST, Cause.NO_DEVICE)
    return fault.node if blames else None


def _vagueness(answer: Done) -> int:
    assert answer.fault is not None
    cause = answer.fault.cause
    return _LEAST_TELLING_LAST.index(cause) if cause in _LEAST_TELLING_LAST else -1
