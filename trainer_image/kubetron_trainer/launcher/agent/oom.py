"""Tells when the kernel has killed one of the container's processes for want of memory.

Where it kills only the largest process, the launcher lives on, and sees only a signal or a closed pipe.
"""

import time
from contextlib import suppress
from pathlib import Path

from kubetron.recipe.pod_contract import out_of_memory_message
from kubetron.recipe.quantities import ONE, quantity_text
from kubetron.report import Cause, Fault

CGROUP_ROOT = Path("/sys/fs/cgroup")  # in a container, its own
# The file that counts the kills and the file with the limit, in cgroup v2 and in v1.
FILES = (("memory.events", "memory.max"), ("memory/memory.oom_control", "memory/memory.limit_in_bytes"))
NO_LIMIT_FROM = 2**62  # v1 has no word for it
RECENT_SECONDS = 60  # a run may outlive a kill, as of a process from `kubectl exec`


class OomWatch:
    """The container's count of such kills, and when it last rose."""

    def __init__(self) -> None:
        self._kills, self._killed_at = 0, float("-inf")
        self._limit: int | None = None

    def poll(self) -> None:
        for events, limit in FILES:
            with suppress(OSError, KeyError):
                counts = dict(line.split() for line in (CGROUP_ROOT / events).read_text().splitlines())
                if (kills := int(counts["oom_kill"])) > self._kills:
                    self._kills, self._killed_at = kills, time.monotonic()
                    text = (CGROUP_ROOT / limit).read_text().strip()
                    self._limit = int(text) if text.isdecimal() and int(text) < NO_LIMIT_FROM else None

    def explain(self, fault: Fault) -> Fault:
        """The fault as OutOfMemory, if it has no better cause and such a kill came just before it."""
        self.poll()
        is_recent = time.monotonic() - self._killed_at < RECENT_SECONDS
        if not (is_recent and fault.cause in (Cause.WORKER_ERROR, Cause.WORKER_KILLED)):
            return fault
        message = out_of_memory_message(quantity_text(self._limit * ONE) if self._limit else None)
        return fault.model_copy(update={"cause": Cause.OUT_OF_MEMORY, "message": message})
