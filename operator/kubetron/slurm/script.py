"""The batch script: this run's options and variables, and then batch.sh, which is the same for every run."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files

from kubetron import __version__
from kubetron.manifests.pod import default_variables
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.spec import Recipe
from kubetron.slurm.job import SlurmJob, SlurmJobError, sbatch_options, seconds_to_save
from kubetron.slurm.quoting import for_bash, for_directive, words_for_bash

REQUEUE_SECONDS = 10  # of the time to save, kept back for the script itself
_MOUNT = re.compile(r"[^:,]+:/[^:,]*(:[^:,]+)?")

HUB_TOKEN = "HF_TOKEN"
_SECRET = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?)($|[^A-Z])", re.IGNORECASE)


@dataclass
class JobVariables:
    """The launchers' environment: what the script spells out, and what only sbatch's own carries."""

    written: dict[str, str] = field(default_factory=dict)
    unwritten: dict[str, str] = field(default_factory=dict, repr=False)


def batch_script(launch: Launch, job: SlurmJob, variables: JobVariables) -> str:
    frozen = json.dumps(_without_secrets(launch.to_json()), separators=(",", ":"))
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


def _command(job: SlurmJob, variables: JobVariables) -> list[str]:
    """`env` gives the variables to the launcher alone, and over those of an image."""
    if not job.python or job.python.startswith("-") or "=" in job.python:
        raise SlurmJobError("--python", f"env cannot start {job.python!r}", "give a path with no = in it")
    # Every node reads what rank 0 downloads, and a container's own files are its node's alone.
    needs_cache = job.container_image and "HF_HOME" not in variables.unwritten
    cache = {"HF_HOME": str(job.folder / "cache" / "huggingface")} if needs_cache else {}
    assignments = [f"{name}={value}" for name, value in (cache | variables.written).items()]
    return ["env", *assignments, job.python, "-P", "-m", "kubetron_trainer.launcher"]


def _container_options(job: SlurmJob) -> list[str]:
    """The options that pyxis adds to srun."""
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


def gather_variables(recipe: Recipe, job: SlurmJob, shell: Mapping[str, str]) -> JobVariables:
    """The variables of the recipe and of `--env`. A name with no value takes that of the user's `shell`."""
    wanted: dict[str, tuple[str, str | None]] = {}
    if recipe.huggingface.token_secret_ref and HUB_TOKEN in shell:
        wanted[HUB_TOKEN] = ("spec.huggingface", None)
    for variable in recipe.env:
        wanted[variable.name] = ("spec.env", (variable.value or "") if variable.value_from is None else None)
    for text in job.variables:
        name, has_value, given = text.partition("=")
        wanted[name] = ("--env", given if has_value else None)

    variables = JobVariables()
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


def _without_secrets(value: object) -> object:
    """Any part of a launch, less the secrets in its `env` lists: the recipe's, the profile's, a pod's."""
    if isinstance(value, list):
        return [_without_secrets(item) for item in value if not _holds_secret(item)]
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    return value


def _holds_secret(item: object) -> bool:
    return isinstance(item, dict) and "value" in item and is_secret(str(item.get("name")))
