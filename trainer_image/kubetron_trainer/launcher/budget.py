"""Whether a fault is followed by a restart, and how soon."""

from kubetron.report import Cause, Fault
from kubetron_trainer.launcher.ledger import Ledger
from kubetron_trainer.launcher.seat import Seat

MOVING_SECONDS = 30  # at most; the operator asks for the report every few


def allows_restart(seat: Seat, ledger: Ledger, fault: Fault) -> bool:
    # A run that has trained had its GPUs, so one has dropped out and another node can mend that.
    has_lost_a_device = fault.cause is Cause.NO_DEVICE and seat.is_pod and ledger.step is not None
    is_mendable = fault.cause.is_retried or has_lost_a_device
    return fault.cause.is_free or (is_mendable and ledger.charged < seat.recovery.max_restarts)


def seconds_to_move(seat: Seat, ledger: Ledger, fault: Fault) -> float:
    """The last restart is not spent on a suspect node before the operator could move its pod."""
    is_last_chance = ledger.charged >= seat.recovery.max_restarts or fault.cause is Cause.NO_DEVICE
    is_suspect = seat.is_pod and not fault.cause.is_free and fault.node in ledger.suspects(seat.recovery)
    return min(seat.recovery.node_loss_seconds, MOVING_SECONDS) if is_last_chance and is_suspect else 0
