"""The batch script: this run's options and values, and then batch.sh, which is the same for every run."""

import json
import re
from importlib.resources import files

from kubetron import __version__
from kubetron.manifests.pod import default_variables
from kubetron.recipe.launch import Launch
from kubetron.slurm.allocation import sbatch_options
from kubetron.slurm.job import Job, JobError
from kubetron.slurm.quoting import for_bash, for_directive, words_for_bash
from kubetron.slurm.time_limit import seconds_to_save
from kubetron.slurm.variables import Variables, without_secrets

REQUEUE_SECONDS = 10  # of the time to save, kept back for the script itself
_MOUNT = re.compile(r"[^:,]+:/[^:,]*(:[^:,]+)?")


def batch_script(launch: Launch, job: Job, variables: Variables) -> str:
    frozen = json.dumps(without_secrets(launch.to_json()), separators=(",", ":"))
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {for_directive(option)}" for option in sbatch_options(launch, job)),
        f"# Written by Kubetron {__version__}.",
        "",
        *(f'export {name}="${{{name}-{value}}}"' for name, value in default_variables(launch.recipe).items()),
        f"folder={for_bash(job.folder)}",
        f"may_requeue={str(job.requeue).lower()}",
        f"save_seconds={seconds_to_save(job) - REQUEUE_SECONDS}",
        f"launcher=({words_for_bash([*_container_options(job), *_command(job, variables)])})",
        f"launch={for_bash(frozen)}",
        "",
        files(__package__).joinpath("batch.sh").read_text().partition("\n")[2],
    ]
    return "\n".join(lines)


def _command(job: Job, variables: Variables) -> list[str]:
    """`env` gives the variables to the launcher alone, and over those of an image."""
    if not job.python or job.python.startswith("-") or "=" in job.python:
        raise JobError("--python", f"env cannot start {job.python!r}", "give a path with no = in it")
    # Every node reads what rank 0 downloads, and a container's own files are its node's alone.
    needs_cache = job.container_image and "HF_HOME" not in variables.unwritten
    cache = {"HF_HOME": str(job.folder / "cache" / "huggingface")} if needs_cache else {}
    assignments = [f"{name}={value}" for name, value in (cache | variables.written).items()]
    return ["env", *assignments, job.python, "-P", "-m", "kubetron_trainer.launcher"]


def _container_options(job: Job) -> list[str]:
    """Those that pyxis adds to srun."""
    if not job.container_image:
        if job.container_mounts:
            raise JobError("--container-mount", "there is no container", "add --container-image")
        return []
    if re.search("[:,]", str(job.folder)):
        raise JobError("--output", "pyxis cannot mount a path with : or , in it", "choose another folder")
    mounts = [f"{job.folder}:{job.folder}", *map(_mount, job.container_mounts)]
    return [
        f"--container-image={job.container_image}",
        f"--container-mounts={','.join(dict.fromkeys(mounts))}",
        "--no-container-entrypoint",
    ]


def _mount(text: str) -> str:
    mount = text if ":" in text else f"{text}:{text}"
    if not _MOUNT.fullmatch(mount):
        fix = "write /PATH, SOURCE:/TARGET or SOURCE:/TARGET:ro, and repeat the flag for each"
        raise JobError("--container-mount", f"{text!r} is not one mount", fix)
    return mount
