"""`kubetron run`: training with no Kubernetes."""

from pathlib import Path
from typing import Annotated

import typer

from kubetron.cli import slurm
from kubetron.cli.errors import UsageError
from kubetron.cli.options import File, Overrides

FOR_ANY_RUN = ("file", "output", "overrides")


def run(
    context: typer.Context,
    file: File,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="The run's folder. A run that is there goes on.")
    ],
    overrides: Overrides = None,
    on_slurm: slurm.Chosen = False,
    account: slurm.Account = None,
    partition: slurm.Partition = None,
    time: slurm.Time = None,
    save_seconds: slurm.SaveSeconds = None,
    no_requeue: slurm.NoRequeue = False,
    container_image: slurm.ContainerImage = None,
    container_mounts: slurm.ContainerMounts = None,
    variables: slurm.Variables = None,
    sbatch_options: slurm.SbatchOptions = None,
    host: slurm.Host = None,
    python: slurm.Python = None,
    tag: slurm.Tag = None,
    dry_run: slurm.DryRun = False,
) -> None:
    """Train with no Kubernetes: on this machine, where Ctrl-C saves and stops, or under Slurm."""
    from kubetron.cli import local, submission
    from kubetron.cli.launches import check_one
    from kubetron.slurm.job import Job

    if not on_slurm:
        _refuse_slurm_options(context)
        local.run(check_one(file, overrides or [], local.history_in(output)), output)
    login = submission.Login(host)
    folder = login.locate(output)
    job = Job(
        folder=folder,
        working_folder=folder if host else login.locate(Path()),
        python=python or login.python(in_container=bool(container_image)),
        time=time or slurm.DEFAULT_TIME,
        save_seconds=save_seconds,
        requeue=not no_requeue,
        tag=tag,
        account=account,
        partition=partition,
        sbatch_options=sbatch_options or [],
        variables=variables or [],
        container_image=container_image,
        container_mounts=container_mounts or [],
    )
    launch = check_one(file, overrides or [], login.history_in(folder, may_connect=not dry_run))
    submission.submit(launch, job, login, is_dry_run=dry_run)


def _refuse_slurm_options(context: typer.Context) -> None:
    for option in context.command.params:
        if option.name not in FOR_ANY_RUN and context.params.get(option.name or ""):
            raise UsageError(f"{option.opts[0]} is for a Slurm job; add --slurm, or leave it out")
