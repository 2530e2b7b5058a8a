"""Starts the trainer's tools. The command never imports them, so each is a process of its own."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NoReturn

from kubetron.cli.options import UsageError


def require_extra(extra: str, *modules: str, subject: str = "this") -> None:
    """Refuses unless the modules, which that extra of the package brings, are installed."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(
            f"{subject} needs {' and '.join(missing)}; install Kubetron with its [{extra}] extra"
        )


def module_command(module: str, *arguments: object) -> list[str]:
    """The command that runs a module. `-P` keeps files in the current folder from shadowing a library."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


@contextmanager
def inherited_file(text: str) -> Iterator[int]:
    """The descriptor of a nameless file that holds the text, if too long or secret for an argument."""
    with tempfile.TemporaryFile() as file:
        file.write(text.encode())
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        yield file.fileno()


def exec_module(module: str, *arguments: object) -> NoReturn:
    """Replaces this process, so that signals and the exit code are the tool's own."""
    os.execv(sys.executable, module_command(module, *arguments))
