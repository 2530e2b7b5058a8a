"""The limit on a process's open files."""

import resource
from contextlib import suppress


def allow_many_open_files() -> None:
    """Raises the limit. Each connection or mapping holds one, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS names a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
