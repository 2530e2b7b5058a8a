"""`kubetron run`: training with no Kubernetes, on this machine or under Slurm."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kubetron.cli.options import File, Overrides, UsageError

DEFAULT_TIME = "01:00:00"
FOR_ANY_RUN = ("file", "output", "overrides")


def _option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


OnSlurm = Annotated[bool, _option("--slurm", None, "Submit a Slurm job. The options below need this one.")]
Account = Annotated[str | None, _option("--account", "NAME", "The account to charge.")]
Partition = Annotated[str | None, _option("--partition", "NAME", "The partition to run in.")]
Time = Annotated[str | None, _option("--time", "TIME", f"The job's time limit. Default: {DEFAULT_TIME}.")]
SaveSeconds = Annotated[
    int | None,
    _option("--save-seconds", "N", "Save this long before the limit. Default: a fifth of it, up to 600."),
]
NoRequeue = Annotated[bool, _option("--no-requeue", None, "Stop after that save, and do not queue again.")]
ContainerImage = Annotated[str | None, _option("--container-image", "IMAGE", "Run in this image, by pyxis.")]
ContainerMounts = Annotated[
    list[str] | None, _option("--container-mount", "SOURCE[:TARGET[:FLAGS]]", "Mount a path in it.")
]
Variables = Annotated[
    list[str] | None,
    _option("--env", "NAME[=VALUE]", "Set a variable, or pass on this shell's. No value is written down."),
]
SbatchOptions = Annotated[
    list[str] | None, _option("--sbatch", "OPTION[=VALUE]", "Any other option of sbatch, such as qos=high.")
]
Host = Annotated[str | None, _option("--host", "[USER@]HOST", "Submit on this login node, over SSH.")]
Python = Annotated[
    str | None, _option("--python", "PATH", "The nodes' Python, which has Kubetron and its trainer extra.")
]
Tag = Annotated[str | None, _option("--tag", "TEXT", "Add this to the job's name.")]
StageAccount = Annotated[
    str | None, _option("--stage-account", "NAME", "The account of the CPU jobs that prepare and export.")
]
StagePartition = Annotated[str | None, _option("--stage-partition", "NAME", "Their partition.")]
StageTime = Annotated[
    str | None,
    _option("--stage-time", "TIME", "Their time limit. Default: --time, or their own partition's."),
]
StageSbatchOptions = Annotated[
    list[str] | None, _option("--stage-sbatch", "OPTION[=VALUE]", "Any other option of sbatch for them.")
]
PrepareTasks = Annotated[
    int | None, _option("--prepare-tasks", "N", "The tasks that tokenize. Default: by the corpus's size.")
]
NoStages = Annotated[bool, _option("--no-stages", None, "Prepare and export in the training job.")]
DryRun = Annotated[bool, _option("--dry-run", None, "Print the batch script, and submit nothing.")]


def run(
    invocation: typer.Context,
    file: File,
    output: Annotated[
        Path, typer.Option(metavar="DIR", help="The run's folder. A run that is there goes on.")
    ],
    overrides: Overrides = None,
    on_slurm: OnSlurm = False,
    account: Account = None,
    partition: Partition = None,
    time: Time = None,
    save_seconds: SaveSeconds = None,
    no_requeue: NoRequeue = False,
    container_image: ContainerImage = None,
    container_mounts: ContainerMounts = None,
    variables: Variables = None,
    sbatch_options: SbatchOptions = None,
    host: Host = None,
    python: Python = None,
    tag: Tag = None,
    stage_account: StageAccount = None,
    stage_partition: StagePartition = None,
    stage_time: StageTime = None,
    stage_sbatch_options: StageSbatchOptions = None,
    prepare_tasks: PrepareTasks = None,
    no_stages: NoStages = False,
    dry_run: DryRun = False,
) -> None:
    """Train with no Kubernetes: on this machine, where Ctrl-C saves and stops, or under Slurm."""
    from kubetron.cli.inputs.check import check_one, check_one_with_stages
    from kubetron.cli.runners import local, slurm
    from kubetron.cli.runners.folder_record import FolderRecord
    from kubetron.slurm.job import SlurmJob

    if not on_slurm:
        _refuse_slurm_options(invocation)
        launch = check_one(file, overrides or [], FolderRecord.read(output).history)
        slurm.require_no_job(launch, output)
        local.run(launch, output)
    login = slurm.LoginNode(host)
    folder = login.locate(output)
    job = SlurmJob(
        folder=folder,
        working_folder=folder if host else login.locate(Path()),
        python=python or login.python(in_container=bool(container_image)),
        time=time or DEFAULT_TIME,
        save_seconds=save_seconds,
        requeue=not no_requeue,
        tag=tag,
        account=account,
        partition=partition,
        sbatch_options=sbatch_options or [],
        variables=variables or [],
        container_image=container_image,
        container_mounts=container_mounts or [],
        has_stages=not no_stages,
        stage_account=stage_account,
        stage_partition=stage_partition,
        stage_time=stage_time,
        stage_sbatch_options=stage_sbatch_options or [],
        prepare_tasks=prepare_tasks,
    )
    record = login.record_in(folder, may_connect=not dry_run)
    launch, stages = check_one_with_stages(file, overrides or [], record.history)
    record.ensure_continues(launch)
    slurm.submit(launch, job, stages, login, record.finished, is_dry_run=dry_run)


def _refuse_slurm_options(invocation: typer.Context) -> None:
    for option in invocation.command.params:
        if option.name not in FOR_ANY_RUN and invocation.params.get(option.name or ""):
            raise UsageError(f"{option.opts[0]} is for a Slurm job; add --slurm, or leave it out")
