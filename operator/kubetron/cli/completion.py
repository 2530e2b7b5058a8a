"""What the Tab key offers. A shell calls these, so they answer quickly and never complain."""

import os
import shlex
import sys
from contextlib import suppress

import typer

from kubetron.cli.cluster.target import Target
from kubetron.cli.errors import UsageError

PATIENCE_SECONDS = 2


def presets() -> list[str]:
    from kubetron.recipe.presets import names

    return list(names())


def runs(ctx: typer.Context) -> list[str]:
    from kubetron.cli.cluster.server import Server
    from kubetron.manifests.kinds import RECIPE

    with suppress(UsageError):
        return Server(Target.of(ctx), PATIENCE_SECONDS).names(RECIPE)
    return []


def for_kubectl() -> None:
    """`kubectl_complete-kubetron`, to which kubectl gives the words so far. It prints a choice a line."""
    from kubetron.cli.app import app

    words = sys.argv[1:] or [""]
    os.environ.update(
        _KUBETRON_COMPLETE="complete_bash",
        COMP_WORDS=shlex.join(["kubetron", *words]),
        COMP_CWORD=str(len(words)),
    )
    app(prog_name="kubetron")
