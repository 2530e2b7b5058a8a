"""A job's time limit, and how long before it the run is told to save."""

import re

from kubetron.slurm.job import Job, JobError

SAVE_SHARE = 5  # by default, a fifth of the limit
DEFAULT_SAVE_SECONDS = (30, 600)  # the least and the most
SAVE_SECONDS = range(20, 2**16)  # Slurm keeps it in 16 bits
EARLY_SECONDS = 60  # Slurm may send the signal that much too soon

_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")


def seconds_in(time: str) -> int:
    """As sbatch reads it. 0 is no limit."""
    if time.lower() in ("unlimited", "infinite"):
        return 0
    if not (match := _CLOCK.fullmatch(time)):
        raise JobError("--time", f"{time!r} is not a time", "write minutes, HH:MM:SS or DAYS-HH:MM:SS")
    days, parts = match[1], match[2].split(":")
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))


def seconds_to_save(job: Job) -> int:
    limit, (least, most) = seconds_in(job.time), DEFAULT_SAVE_SECONDS
    seconds = job.save_seconds
    if seconds is None:
        seconds = min(max(least, limit // SAVE_SHARE), most) if limit else most
    if seconds not in SAVE_SECONDS:
        fix = f"use {SAVE_SECONDS[0]} to {SAVE_SECONDS[-1]}"
        raise JobError("--save-seconds", f"{seconds} is out of range", fix)
    if 0 < limit <= seconds + EARLY_SECONDS:
        message = f"{limit} s leave none to train, as the save may begin {seconds} + {EARLY_SECONDS} s sooner"
        raise JobError("--time", message, "raise it, or lower --save-seconds")
    return seconds
