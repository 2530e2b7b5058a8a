"""`kubetron status` and `kubetron logs`."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from typing import Annotated

import typer

from kubetron.cli.options import ClusterTarget, Context, Kubeconfig, Namespace, UsageError

DELETED_EXIT_CODE = 3
COMPLETION_TIMEOUT_SECONDS = 2


class StageChoice(StrEnum):
    """The values of `logs --stage`."""

    PREPARE = "prepare"
    TRAIN = "train"
    EXPORT = "export"


def complete_runs(ctx: typer.Context) -> list[str]:
    """What the Tab key offers. A shell is waiting, so it answers quickly and never complains."""
    from kubetron.cli.cluster.client import ClusterClient
    from kubetron.manifests.kinds import RECIPE

    with suppress(UsageError):
        return ClusterClient(ClusterTarget.of(ctx), COMPLETION_TIMEOUT_SECONDS).names(RECIPE)
    return []


Name = Annotated[
    str,
    typer.Argument(metavar="NAME", help="A TrainingRecipe in the cluster.", autocompletion=complete_runs),
]


def status(
    invocation: typer.Context,
    name: Name,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Follow it to its end. Exits 0 only if it succeeds.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show how a run in the cluster is doing, or why it is not."""
    from kubetron.cli.cluster.client import ClusterClient
    from kubetron.cli.cluster.runs import find
    from kubetron.cli.cluster.watch import follow, show

    if isinstance(sys.stdout, io.TextIOWrapper):  # a message may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    target = ClusterTarget.of(invocation)
    client = ClusterClient(target)
    run = find(client, name)
    if not watch:
        show(run, target)
        return
    with _until_deleted():
        ended = follow(client, run, target).status
    # After a refused edit, the run that succeeded is not the one that was asked for.
    if ended.phase != "Succeeded" or not ended.holds("Validated"):
        raise typer.Exit(1)


def logs(
    invocation: typer.Context,
    name: Name,
    rank: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Default: the rank that failed, else the one that logs the loss."
        ),
    ] = None,
    stage: Annotated[
        StageChoice | None, typer.Option(help="Default: the stage that runs or has failed, else train.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the run ends, also with a new pod.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option(min=0, max=2**31, metavar="N", help="Begin with the last N lines.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print the log of the stage and the rank that matter."""
    from kubetron.cli.cluster import runs
    from kubetron.cli.cluster.client import ClusterClient
    from kubetron.cli.cluster.logs import PodLog

    if rank is not None and stage not in (None, StageChoice.TRAIN):
        raise UsageError(
            f"--rank is for training, and the {stage} stage has one log; leave out one of the two"
        )
    client = ClusterClient(ClusterTarget.of(invocation))
    log = PodLog(client, runs.find(client, name), rank, tail, stage if rank is None else StageChoice.TRAIN)
    if not follow:
        log.print_so_far()
        return
    with _until_deleted():
        log.follow()


@contextmanager
def _until_deleted() -> Iterator[None]:
    from kubetron.cli.cluster.runs import DeletedError

    try:
        yield
    except DeletedError as error:
        print(error, file=sys.stderr)
        raise typer.Exit(DELETED_EXIT_CODE) from None
