"""The `kubetron` command, and the subcommands that need no file of their own.

A shell asks for help and completions between keystrokes, so each command imports what it needs when it runs.
"""

import json
import os
import shlex
import sys
from enum import StrEnum
from typing import Annotated

import typer

from kubetron import __version__
from kubetron.cli.commands import data
from kubetron.cli.commands.doctor import doctor
from kubetron.cli.commands.export import export
from kubetron.cli.commands.files import cp, delete, tensorboard
from kubetron.cli.commands.new import new
from kubetron.cli.commands.plan import plan
from kubetron.cli.commands.run import run
from kubetron.cli.commands.status import logs, status
from kubetron.cli.options import (
    FILE_HELP,
    ClusterTarget,
    Context,
    File,
    Kubeconfig,
    Namespace,
    Output,
    OutputFormat,
    Overrides,
    RecipeNamespace,
    UsageError,
)

WITH_A_CLUSTER = ("status", "logs", "cp", "tensorboard", "delete", "doctor")
WITH_A_NAMESPACE = (*WITH_A_CLUSTER, "validate", "plan", "render")

app = typer.Typer(
    help="Train Megatron models from one short YAML file.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(data.app, name="data")


class BackendChoice(StrEnum):
    """The values of `render --backend`."""

    AUTO = "auto"
    JOBSET = "jobset"
    PYTORCHJOB = "pytorchjob"
    JOB = "job"
    TRAINJOB = "trainjob"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    invocation: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    command = invocation.invoked_subcommand
    if (context or kubeconfig) and command not in WITH_A_CLUSTER:
        raise UsageError(f"{command} uses no cluster; remove --context and --kubeconfig")
    if namespace and command not in WITH_A_NAMESPACE:
        raise UsageError(f"{command} uses no cluster; remove --namespace")


@app.command()
def presets(output: Output = OutputFormat.TABLE) -> None:
    """List the ready-made recipes."""
    from rich.console import Console

    from kubetron.cli.views.plan import presets_table
    from kubetron.planning.plan import describe_presets

    if output is OutputFormat.JSON:
        print(json.dumps(describe_presets(), indent=2))
    else:
        Console().print(presets_table(describe_presets()))


app.command()(new)


@app.command()
def validate(
    invocation: typer.Context,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help=FILE_HELP)],
    overrides: Overrides = None,
    namespace: RecipeNamespace = None,
) -> None:
    """Make the operator's checks, with no cluster."""
    from kubetron.cli.inputs.check import check_all
    from kubetron.cli.inputs.files import read

    documents = read(files, overrides or [], ClusterTarget.of(invocation).namespace)
    checked = {launch.owner for launch in check_all(documents)}
    for document in documents.recipes:
        partly = "" if document.owner in checked else " in its own fields"
        print(f"{document.owner.name} is valid{partly}")
    for name in () if documents.recipes else documents.profiles:
        print(f"{name} is valid")


app.command()(plan)


@app.command()
def render(
    invocation: typer.Context,
    file: File,
    overrides: Overrides = None,
    backend: Annotated[
        BackendChoice | None,
        typer.Option(help="The kind of workload. With no cluster to ask, auto is jobset."),
    ] = None,
    namespace: RecipeNamespace = None,
) -> None:
    """Print, as YAML, the objects that the operator would make."""
    from kubetron.cli.inputs.check import check_labelled
    from kubetron.manifests.render import render_with_stages
    from kubetron.recipe import yaml_io

    chosen = [f"scheduling.backend={backend}"] if backend else []
    namespace = ClusterTarget.of(invocation).namespace
    checked = check_labelled(file, [*(overrides or []), *chosen], namespace=namespace)
    objects = [body for launch, context in checked for body in render_with_stages(launch, context)]
    print(yaml_io.dump_all(objects), end="")


app.command()(run)
app.command()(status)
app.command()(logs)
app.command()(cp)
app.command()(tensorboard)
app.command()(delete)
app.command()(export)
app.command()(doctor)


@app.command()
def verify(
    folder: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or copy, or one checkpoint.")],
    output: Output = OutputFormat.TABLE,
) -> None:
    """Check every byte of a run's checkpoints, and name each damaged file."""
    from kubetron.cli.runners.tools import exec_module

    exec_module("kubetron_trainer.checkpoints.verify", folder, output)


def main() -> None:
    try:
        app()
    except UsageError as error:
        sys.exit(str(error))
    except OSError as error:  # a full disk, say, or a current folder that was deleted
        sys.exit(f"{error.filename or 'kubetron'}: {error.strerror or error}")


def complete_for_kubectl() -> None:
    """`kubectl_complete-kubetron`, to which kubectl gives the words so far. It prints a choice a line."""
    words = sys.argv[1:] or [""]
    os.environ.update(
        _KUBETRON_COMPLETE="complete_bash",
        COMP_WORDS=shlex.join(["kubetron", *words]),
        COMP_CWORD=str(len(words)),
    )
    app(prog_name="kubetron")
