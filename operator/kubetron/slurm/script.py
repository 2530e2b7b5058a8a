"""The batch script, its environment, and its submission on the login node.

The batch script: this run's options and values, and then batch.sh, which is the same for every run.

The launchers' environment: what the script spells out, and what only sbatch's own environment carries.

Programs for the login node's bash. They go to its standard input, so no secret is in a file or in `ps`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import PurePosixPath

from kubetron import __version__
from kubetron.manifests.pod import default_variables
from kubetron.recipe.launch import RECIPE_FILE, Launch
from kubetron.recipe.schema.spec import Recipe
from kubetron.slurm.job import SlurmJob, SlurmJobError, sbatch_options, seconds_to_save
from kubetron.slurm.quoting import for_bash, for_directive, words_for_bash

REQUEUE_SECONDS = 10  # of the time to save, kept back for the script itself
_MOUNT = re.compile(r"[^:,]+:/[^:,]*(:[^:,]+)?")

HUB_TOKEN = "HF_TOKEN"
_SECRET = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?)($|[^A-Z])", re.IGNORECASE)

NO_SBATCH = "there is no sbatch; name a login node of Slurm with --host"
RECIPE_FOLLOWS = "Kubetron's recipe follows"  # a login shell may greet first


@dataclass
class Variables:
    written: dict[str, str] = field(default_factory=dict)
    unwritten: dict[str, str] = field(default_factory=dict, repr=False)


def batch_script(launch: Launch, job: SlurmJob, variables: Variables) -> str:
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


def _command(job: SlurmJob, variables: Variables) -> list[str]:
    """`env` gives the variables to the launcher alone, and over those of an image."""
    if not job.python or job.python.startswith("-") or "=" in job.python:
        raise SlurmJobError("--python", f"env cannot start {job.python!r}", "give a path with no = in it")
    # Every node reads what rank 0 downloads, and a container's own files are its node's alone.
    needs_cache = job.container_image and "HF_HOME" not in variables.unwritten
    cache = {"HF_HOME": str(job.folder / "cache" / "huggingface")} if needs_cache else {}
    assignments = [f"{name}={value}" for name, value in (cache | variables.written).items()]
    return ["env", *assignments, job.python, "-P", "-m", "kubetron_trainer.launcher"]


def _container_options(job: SlurmJob) -> list[str]:
    """Those that pyxis adds to srun."""
    if not job.container_image:
        if job.container_mounts:
            raise SlurmJobError("--container-mount", "there is no container", "add --container-image")
        return []
    if re.search("[:,]", str(job.folder)):
        raise SlurmJobError(
            "--output", "pyxis cannot mount a path with : or , in it", "choose another folder"
        )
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
        raise SlurmJobError("--container-mount", f"{text!r} is not one mount", fix)
    return mount


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def gather(recipe: Recipe, job: SlurmJob, shell: Mapping[str, str]) -> Variables:
    """A name with no value takes that of the user's `shell`."""
    wanted: dict[str, tuple[str, str | None]] = {}
    if recipe.huggingface.token_secret_ref and HUB_TOKEN in shell:
        wanted[HUB_TOKEN] = ("spec.huggingface", None)
    for variable in recipe.env:
        wanted[variable.name] = ("spec.env", (variable.value or "") if variable.value_from is None else None)
    for text in job.variables:
        name, has_value, given = text.partition("=")
        wanted[name] = ("--env", given if has_value else None)

    variables = Variables()
    for name, (subject, value) in wanted.items():
        if not (name.isascii() and name.isidentifier()):
            raise SlurmJobError(subject, f"{name!r} is no name for a shell", "use letters, digits and _")
        if value is None and name not in shell:
            raise SlurmJobError(
                subject, f"{name} takes its value from this shell, which has none", "export it"
            )
        if value and "\0" in value:
            raise SlurmJobError(subject, f"{name} holds a null character", "remove it")
        home = variables.unwritten if value is None or is_secret(name) else variables.written
        home[name] = shell[name] if value is None else value
    return variables


def without_secrets(value: object) -> object:
    """Any part of a launch, less the secrets in its `env` lists: the recipe's, the profile's, a pod's."""
    if isinstance(value, list):
        return [without_secrets(item) for item in value if not _holds_secret(item)]
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items()}
    return value


def _holds_secret(item: object) -> bool:
    return isinstance(item, dict) and "value" in item and is_secret(str(item.get("name")))


def submit(script: str, path: PurePosixPath, options: Sequence[str], unwritten: Mapping[str, str]) -> str:
    """Prints the job's id. It repeats the options, since variables like SBATCH_ACCOUNT beat a script's."""
    lines = [
        "command -v sbatch >/dev/null || source /etc/profile </dev/null >/dev/null",
        f"command -v sbatch >/dev/null || {{ echo {for_bash(NO_SBATCH)} >&2; exit 1; }}",
        "set -e",
        f"mkdir -p {for_bash(path.parent)}",
        f"printf %s {for_bash(script)} >{for_bash(path)}",
        *(f"export {name}={for_bash(value)}" for name, value in unwritten.items()),
        f"exec sbatch --parsable {words_for_bash([*options, path])} </dev/null",
    ]
    return "\n".join(lines) + "\n"


def print_recipe_if_trained(folder: PurePosixPath) -> str:
    lines = [
        f"cd {for_bash(folder)} 2>/dev/null || exit 0",
        f"[[ -f {RECIPE_FILE} ]] && compgen -G 'checkpoints/*' >/dev/null || exit 0",
        f"echo {for_bash(RECIPE_FOLLOWS)}",
        f"cat {RECIPE_FILE}",
    ]
    return "\n".join(lines) + "\n"
