"""The bandwidth that a run's saves need, and the share of its time that saves and failures leave it."""

from math import exp, expm1, inf

from kubetron.planning.speed import Speed, five_digits
from kubetron.planning.storage import checkpoint_bytes
from kubetron.recipe.pod_contract import GRACE_SECONDS
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import SAVE_STALL_SHARE
from kubetron.report import Record

GPU_HOURS_PER_FAILURE = 50_000
RESTART_SECONDS = 300  # to find a fault, replace a pod and build the model
HOST_BYTES_PER_SECOND = 20e9  # from each GPU to pinned memory


class Goodput(Record):
    """What saves and failures cost a run, on a volume of just the bandwidth that it needs."""

    volume_bytes_per_second: float
    write_seconds: float
    stall_seconds: float
    """For which each save holds training up."""
    save_every_seconds: float
    gpu_hours_per_failure: float
    failures_per_day: float
    fraction: float
    """Of the run's time, that spent on steps which are kept."""


def goodput_of(recipe: Recipe, speed: Speed, gpu_hours_per_failure: float | None = None) -> Goodput | None:
    """None for a run whose speed is not predicted, or that saves only at an end which is not known."""
    if speed.step_seconds is None:
        return None
    settings, size, devices = recipe.checkpoint, checkpoint_bytes(recipe), recipe.resources.devices
    by_clock = max(settings.every_minutes * 60, speed.step_seconds) if settings.every_minutes else inf
    by_steps = min(settings.every_steps * speed.step_seconds or inf, speed.run_seconds or inf)
    if (asked := min(by_clock, by_steps)) == inf:
        return None
    allowed = asked if settings.async_ else asked * SAVE_STALL_SHARE
    # A stop may have to finish one save and make another.
    write = min(allowed, GRACE_SECONDS / 2, recipe.recovery.deadlines.save)
    beside_training = write if settings.async_ else 0
    stall = size / devices / HOST_BYTES_PER_SECOND + write - beside_training
    trained = min(by_steps, max(by_clock, settings.seconds_after(stall)) + beside_training)
    hours = gpu_hours_per_failure or GPU_HOURS_PER_FAILURE
    between_failures = hours * 3600 / devices
    # A failure also costs a restart, a load, and the steps beside a write that was not yet committed.
    lost = RESTART_SECONDS + write + beside_training
    # Failures come at random, so each cycle is tried until one passes with none.
    cycle, loss = (trained + stall) / between_failures, lost / between_failures
    fraction = trained / between_failures * exp(-loss - cycle) / -expm1(-cycle)
    return Goodput(
        volume_bytes_per_second=five_digits(size / write),
        write_seconds=five_digits(write),
        stall_seconds=five_digits(stall),
        save_every_seconds=five_digits(trained + stall),
        gpu_hours_per_failure=hours,
        failures_per_day=five_digits(86_400 / between_failures),
        fraction=five_digits(fraction),
    )
