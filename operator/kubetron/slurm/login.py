"""Programs for the login node's bash. They go to its standard input, so no secret is in a file or in `ps`."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from kubetron.recipe.pod_contract import CHECKPOINTS_FOLDER, RECIPE_FILE
from kubetron.slurm.quoting import for_bash, words_for_bash

NO_SBATCH = "there is no sbatch; name a login node of Slurm with --host"
RECIPE_FOLLOWS = "Kubetron's recipe follows"  # a login shell may greet first


def submit_program(
    script: str, path: PurePosixPath, options: Sequence[str], carriers: Mapping[str, str]
) -> str:
    """Submits the script and prints the job's id.

    It repeats the options, since variables like SBATCH_ACCOUNT beat a script's.
    """
    lines = [
        "command -v sbatch >/dev/null || source /etc/profile </dev/null >/dev/null",
        f"command -v sbatch >/dev/null || {{ echo {for_bash(NO_SBATCH)} >&2; exit 1; }}",
        "set -e",
        f"mkdir -p {for_bash(path.parent)}",
        f"printf %s {for_bash(script)} >{for_bash(path)}",
        *(f"export {name}={for_bash(value)}" for name, value in carriers.items()),
        f"exec sbatch --parsable {words_for_bash([*options, path])} </dev/null",
    ]
    return "\n".join(lines) + "\n"


def read_recipe_program(folder: PurePosixPath) -> str:
    """Prints the folder's recipe, if the folder has checkpoints."""
    lines = [
        f"cd {for_bash(folder)} 2>/dev/null || exit 0",
        f"[[ -f {RECIPE_FILE} ]] && compgen -G '{CHECKPOINTS_FOLDER}/*' >/dev/null || exit 0",
        f"echo {for_bash(RECIPE_FOLLOWS)}",
        f"cat {RECIPE_FILE}",
    ]
    return "\n".join(lines) + "\n"
