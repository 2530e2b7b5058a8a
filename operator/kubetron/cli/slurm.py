"""The options of `kubetron run --slurm`."""

from typing import Annotated, Any

import typer

DEFAULT_TIME = "01:00:00"


def _option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


Chosen = Annotated[bool, _option("--slurm", None, "Submit a Slurm job. The options below need this one.")]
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
    _option("--env", "NAME[=VALUE]", "Set a variable, or pass on this shell's without writing it down."),
]
SbatchOptions = Annotated[
    list[str] | None, _option("--sbatch", "OPTION[=VALUE]", "Any other option of sbatch, such as qos=high.")
]
Host = Annotated[str | None, _option("--host", "[USER@]HOST", "Submit on this login node, over SSH.")]
Python = Annotated[
    str | None, _option("--python", "PATH", "The nodes' Python, which has Kubetron and its trainer extra.")
]
Tag = Annotated[str | None, _option("--tag", "TEXT", "Add this to the job's name.")]
DryRun = Annotated[bool, _option("--dry-run", None, "Print the batch script, and submit nothing.")]
