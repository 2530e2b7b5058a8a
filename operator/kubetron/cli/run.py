"""`kubetron run`: training with no Kubernetes."""

from pathlib import Path
from typing import Annotated

import typer

from kubetron.cli.options import File, Overrides


def run(
    file: File,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="The run's folder. A run that is there goes on.")
    ],
    overrides: Overrides = None,
) -> None:
    """Train on this machine, with no Kubernetes. Ctrl-C saves and stops."""
    from kubetron.cli import local
    from kubetron.cli.launches import check_one

    local.run(check_one(file, overrides or [], local.history_in(output)), output)
