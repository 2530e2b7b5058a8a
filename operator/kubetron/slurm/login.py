"""Programs for the login node's bash. They go to its standard input, so no secret is in a file or in `ps`."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import CHECKPOINT_MARKER, CHECKPOINTS_FOLDER, DIVERGED_NOTE, RECIPE_FILE
from kubetron.slurm.job import SlurmJob, job_name, sbatch_options
from kubetron.slurm.quoting import for_bash, words_for_bash
from kubetron.slurm.script import folder_functions

CHECKPOINT_MARKERS = f"{CHECKPOINTS_FOLDER}/step-*-gen-*/{CHECKPOINT_MARKER}"
NO_SBATCH = "there is no sbatch; name a login node of Slurm with --host"
FILE_FOLLOWS = "--- a file of the run's folder follows ---"  # a login shell may greet first


def submit_program(
    script: str, path: PurePosixPath, launch: Launch, job: SlurmJob, carriers: Mapping[str, str]
) -> str:
    """Submits the script and prints the job's id, unless the folder is another recipe's.

    It repeats the options, since variables like SBATCH_ACCOUNT beat a script's.
    """
    lines = [
        "command -v sbatch >/dev/null || source /etc/profile </dev/null >/dev/null",
        f"command -v sbatch >/dev/null || {{ echo {for_bash(NO_SBATCH)} >&2; exit 1; }}",
        require_folder_program(job.folder, launch.owner.name),
        "set -e",
        f"mkdir -p {for_bash(path.parent)}",
        f"printf %s {for_bash(script)} >{for_bash(path)}",
        *(f"export {name}={for_bash(value)}" for name, value in carriers.items()),
        f"answer=$(sbatch --parsable {words_for_bash([*sbatch_options(launch, job), path])} </dev/null)",
        'echo "$answer"',
        "id=$(grep -Eo '^(Submitted batch job )?[0-9]+' <<<\"$answer\" | tail -n 1)",
        f'[[ -z $id ]] || mark_folder "${{id##* }}" {for_bash(job_name(launch, job))} || true',
    ]
    return "\n".join(lines) + "\n"


def require_folder_program(folder: PurePosixPath, recipe_name: str) -> str:
    """Fails, and says why, if Slurm lists a job of another recipe that has the folder."""
    return f"{folder_functions(folder, recipe_name)}require_folder </dev/null || exit\n"


def read_record_program(folder: PurePosixPath) -> str:
    """Prints the marker of the folder's newest checkpoint, and then its recipe, each after FILE_FOLLOWS."""
    lines = [
        f"cd {for_bash(folder)} 2>/dev/null || exit 0",
        f"newest=$(for marker in {CHECKPOINT_MARKERS}; do",
        f'  [[ -e $marker && ! -e ${{marker%/*}}/{DIVERGED_NOTE} ]] && echo "$marker"',
        "done | sort -V | tail -n 1)",
        "[[ $newest ]] || exit 0",
        f'for file in "$newest" {RECIPE_FILE}; do',
        f'  echo {for_bash(FILE_FOLLOWS)} && cat "$file" 2>/dev/null || true',
        "done",
    ]
    return "\n".join(lines) + "\n"
