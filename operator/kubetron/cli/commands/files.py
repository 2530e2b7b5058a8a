"""`kubetron cp`, `tensorboard` and `delete`."""

from typing import TYPE_CHECKING, Annotated

import typer

from kubetron.cli.commands.status import complete_runs
from kubetron.cli.options import ClusterTarget, Context, Kubeconfig, Namespace

if TYPE_CHECKING:
    from kubetron.cli.cluster.client import ClusterClient

RUN_HELP = "A TrainingRecipe, or a deleted one's folder as pvc/CLAIM:PATH."
Image = Annotated[
    str | None,
    typer.Option("--image", metavar="IMAGE", help="Of the pod that mounts the claim. Default: the run's."),
]


def cp(
    invocation: typer.Context,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="FROM... TO",
            help="One side is local. The other is RECIPE:PATH in a run's folder, or pvc/CLAIM:PATH.",
        ),
    ],
    force: Annotated[
        bool, typer.Option("--force", help="Also change a run's checkpoints or records.")
    ] = False,
    recursive: Annotated[bool, typer.Option("-r", "-R", "--recursive", hidden=True)] = False,
    image: Image = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Copy files and folders to or from a run's volume, or any claim."""
    from kubetron.cli.files.copy import CopyRequest, copy

    request = CopyRequest.parse(paths, force=force)
    copy(_client(invocation), request, image)


def tensorboard(
    invocation: typer.Context,
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME...", help=RUN_HELP, autocompletion=complete_runs),
    ],
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Default: the first free one from 6006.")
    ] = None,
    image: Image = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Open the curves of runs in TensorBoard, on a port of this machine."""
    from kubetron.cli.files.curves import serve_curves

    serve_curves(_client(invocation), names, port, image)


def delete(
    invocation: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help=RUN_HELP, autocompletion=complete_runs)],
    storage: Annotated[
        bool, typer.Option("--storage", help="Also remove its folder, or the claim that is its alone.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    image: Image = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Delete a recipe, and say what is left of its run."""
    from kubetron.cli.files.deletion import Deletion

    deletion = Deletion(_client(invocation), ClusterTarget.of(invocation), name, image, asks=not yes)
    if storage:
        deletion.delete_with_storage()
    else:
        deletion.delete_recipe()


def _client(invocation: typer.Context) -> "ClusterClient":
    from kubetron.cli.cluster.client import ClusterClient
    from kubetron.cli.doctor.visit import treat_signals_as_ctrl_c

    treat_signals_as_ctrl_c()
    return ClusterClient(ClusterTarget.of(invocation))
