"""Which of a generation's faults is the cause, and which are its echoes."""

from collections.abc import Iterable

from kubetron.report import Cause
from kubetron_trainer.launcher.protocol import Done

# When a rank vanishes its peers raise connection errors, often before anyone has noticed that it is gone.
_LEAST_TELLING_LAST = (Cause.POD_LOST, Cause.WORKER_KILLED, Cause.WORKER_ERROR)


def root_cause(answers: Iterable[Done], *, someone_is_leaving: bool) -> Done | None:
    """`answers` are in the order in which they arrived."""
    first = min((answer for answer in answers if answer.fault), key=_vagueness, default=None)
    if first and first.fault and someone_is_leaving and first.fault.cause in _LEAST_TELLING_LAST:
        return first.model_copy(update={"fault": first.fault.model_copy(update={"cause": Cause.INTERRUPTED})})
    return first


def _vagueness(answer: Done) -> int:
    assert answer.fault is not None
    cause = answer.fault.cause
    return _LEAST_TELLING_LAST.index(cause) if cause in _LEAST_TELLING_LAST else -1
