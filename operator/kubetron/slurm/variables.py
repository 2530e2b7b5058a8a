"""The launchers' environment: what the script spells out, and what only sbatch's own environment carries."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kubetron.recipe.schema.spec import Recipe
from kubetron.slurm.job import Job, JobError

HUB_TOKEN = "HF_TOKEN"
_SECRET = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?)($|[^A-Z])", re.IGNORECASE)


@dataclass
class Variables:
    written: dict[str, str] = field(default_factory=dict)
    unwritten: dict[str, str] = field(default_factory=dict, repr=False)


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def gather(recipe: Recipe, job: Job, shell: Mapping[str, str]) -> Variables:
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
            raise JobError(subject, f"{name!r} is no name for a shell", "use letters, digits and _")
        if value is None and name not in shell:
            raise JobError(subject, f"{name} takes its value from this shell, which has none", "export it")
        if value and "\0" in value:
            raise JobError(subject, f"{name} holds a null character", "remove it")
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
