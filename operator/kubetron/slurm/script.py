"""A batch script: this run's options and variables, and then the .sh files, the same for every run."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import PurePosixPath

from kubetron import __version__
from kubetron.manifests.pod import default_variables
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import HF_HOME_FOLDER
from kubetron.recipe.schema.spec import Recipe
from kubetron.slurm.job import Options, SlurmJob, SlurmJobError, as_words, seconds_to_save
from kubetron.slurm.quoting import for_bash, for_directive, words_for_bash
from kubetron.stages import EXPORT_VARIABLE

REQUEUE_SECONDS = 10  # of the time to save, kept back for the script itself
_MOUNT = re.compile(r"[^:,]+:/[^:,]*(:[^:,]+)?")

HUB_TOKEN = "HF_TOKEN"
STORE_KEYS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    *("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY"),
)
CARRIER_PREFIX = "KUBETRON_ENV_"


@dataclass
class JobVariables:
    """The launchers' variables. The script names them, and only sbatch's environment has their values.

    There each has a carrier, a name with a prefix, so that PATH, BASH_ENV, LD_PRELOAD or SBATCH_ACCOUNT acts
    on the launcher alone. Slurm keeps that environment with the job, through a requeue.
    """

    values: dict[str, str] = field(default_factory=dict, repr=False)
    from_shell: set[str] = field(default_factory=set)
    """The names whose values are the user's shell's."""

    @property
    def carriers(self) -> dict[str, str]:
        return {CARRIER_PREFIX + name: value for name, value in self.values.items()}

    def exported_as(self, name: str) -> str:
        """What someone who gives the script to sbatch by hand has to export."""
        return name if name in self.from_shell else CARRIER_PREFIX + name


def training_script(
    launch: Launch, job: SlurmJob, variables: JobVariables, options: Options, *, leaves_export: bool
) -> str:
    command = [*python_command(job, variables), "-P", "-m", "kubetron_trainer.launcher"]
    lines = [
        *([f"export {EXPORT_VARIABLE}=1"] if leaves_export else []),
        f"save_seconds={seconds_to_save(job) - REQUEUE_SECONDS}",
        f"launcher=({words_for_bash(command)})",
    ]
    return script_of(launch, job, variables, options, lines, "batch.sh")


def script_of(
    launch: Launch, job: SlurmJob, variables: JobVariables, options: Options, settings: list[str], body: str
) -> str:
    """A job's script. `settings` are the lines that set what the file `body` reads."""
    frozen = json.dumps(launch.to_public_json(), separators=(",", ":"))
    lines = [
        header_of(options),
        *(_require_carrier(name, variables) for name in variables.values),
        *(f'export {name}="${{{name}-{value}}}"' for name, value in default_variables(launch.recipe).items()),
        f"may_requeue={str(job.requeue).lower()}",
        *settings,
        f"launch={for_bash(frozen)}",
        "",
        folder_functions(job.folder, launch.owner.name),
        source_of(body),
    ]
    return "\n".join(lines)


def header_of(options: Options) -> str:
    directives = (f"#SBATCH {for_directive(option)}" for option in as_words(options))
    return "\n".join(["#!/bin/bash", *directives, f"# Written by Kubetron {__version__}.", ""])


def folder_functions(folder: PurePosixPath, recipe_name: str) -> str:
    """The bash that keeps a folder to one recipe's jobs, for the batch script and the login node alike."""
    return f"folder={for_bash(folder)}\nrecipe={for_bash(recipe_name)}\n{source_of('folder.sh')}"


def source_of(name: str) -> str:
    return files(__package__).joinpath(name).read_text().partition("\n")[2]


def _require_carrier(name: str, variables: JobVariables) -> str:
    """A line that ends the job if the value has not come with it. `env` would take it to be empty."""
    carrier, by_hand = CARRIER_PREFIX + name, variables.exported_as(name)
    return f'export {carrier}="${{{carrier}-${{{by_hand}?export it for sbatch}}}}"'


def python_command(job: SlurmJob, variables: JobVariables) -> list[str]:
    """What srun is given to start the nodes' Python.

    `env` gives the variables to that alone, and over those of an image. With -S it reads the carriers itself,
    so no value is in a command line.
    """
    if not job.python or job.python.startswith("-") or "=" in job.python:
        raise SlurmJobError("--python", f"env cannot start {job.python!r}", "give a path with no = in it")
    # Every node reads what rank 0 downloads, and a container's own files are its node's alone.
    needs_cache = job.container_image and "HF_HOME" not in variables.values
    cache = [f"HF_HOME={job.folder / HF_HOME_FOLDER}"] if needs_cache else []
    drops = [f"-u {carrier}" for carrier in variables.carriers]
    assignments = [f"{name}=${{{CARRIER_PREFIX}{name}}}" for name in variables.values]
    carried = ["-S", " ".join(drops + assignments)] if assignments else []
    return [*_container_options(job), "env", *carried, *cache, job.python]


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


def gather_variables(recipe: Recipe, job: SlurmJob, shell: Mapping[str, str]) -> JobVariables:
    """The variables of the recipe and of `--env`. A name with no value takes that of the user's `shell`."""
    wanted: dict[str, tuple[str, str | None]] = {}
    if recipe.huggingface.token_secret_ref and HUB_TOKEN in shell:
        wanted[HUB_TOKEN] = ("spec.huggingface", None)
    if recipe.object_store and recipe.object_store.secret_name:
        wanted |= {name: ("spec.objectStore", None) for name in STORE_KEYS if name in shell}
    for variable in recipe.env:
        wanted[variable.name] = ("spec.env", (variable.value or "") if variable.value_from is None else None)
    for text in job.variables:
        name, has_value, given = text.partition("=")
        wanted[name] = ("--env", given if has_value else None)

    variables = JobVariables()
    for name, (subject, value) in wanted.items():
        if not (name.isascii() and name.isidentifier()):
            shown = re.sub(r"(?s)(?<=[:\s]).+", "...", name)  # `NAME: value` would be a name too
            raise SlurmJobError(subject, f"{shown!r} is no name for a shell", "use letters, digits and _")
        if value is None and name not in shell:
            raise SlurmJobError(
                subject, f"{name} takes its value from this shell, which has none", "export it"
            )
        if value is None:
            variables.from_shell.add(name)
        variables.values[name] = shell[name] if value is None else value
    return variables
