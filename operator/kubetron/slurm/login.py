"""Programs for the login node's bash. They go to its standard input, so no secret is in a file or in `ps`."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import CHECKPOINT_MARKER, CHECKPOINTS_FOLDER, DIVERGED_NOTE, RECIPE_FILE
from kubetron.slurm.job import SlurmJob, as_words, job_name, log_pattern
from kubetron.slurm.quoting import for_bash, words_for_bash
from kubetron.slurm.script import folder_functions, header_of, source_of
from kubetron.slurm.stages import NOT_FOR_HELPERS, TRAIN, BatchJob

CHECKPOINT_MARKERS = f"{CHECKPOINTS_FOLDER}/step-*-gen-*/{CHECKPOINT_MARKER}"
RESULT_FILE = "result.json"
NOT_FOR_SUBMITTING = {*NOT_FOR_HELPERS, "kill-on-invalid-dep"}
NO_SBATCH = "there is no sbatch; name a login node of Slurm with --host"
FILE_FOLLOWS = "--- a file of the run's folder follows ---"  # a login shell may greet first


def submit_program(
    jobs: Sequence[BatchJob], launch: Launch, job: SlurmJob, carriers: Mapping[str, str]
) -> str:
    """Submits the jobs and prints their ids, unless the folder is another recipe's.

    It repeats the options, since variables like SBATCH_ACCOUNT beat a script's.
    """
    lines = [
        "command -v sbatch >/dev/null || source /etc/profile </dev/null >/dev/null",
        f"command -v sbatch >/dev/null || {{ echo {for_bash(NO_SBATCH)} >&2; exit 1; }}",
        *(f"export {name}={for_bash(value)}" for name, value in carriers.items()),
        _submission(jobs, launch, job, repeats_options=True),
    ]
    return "\n".join(lines)


def printed_script(jobs: Sequence[BatchJob], launch: Launch, job: SlurmJob) -> str:
    """What `--dry-run` prints: the run's one script, or one for bash or sbatch that submits its several."""
    if len(jobs) == 1:
        return jobs[0].script
    small = next(each for each in jobs if each.stage != TRAIN).options
    options = {name: value for name, value in small.items() if name not in NOT_FOR_SUBMITTING}
    lines = [
        header_of(options | {"job-name": f"{job_name(launch, job)}-submit"}),
        f"# This script only submits the run's jobs: {', '.join(each.stage for each in jobs)}.",
        "# They must not inherit the shape of its own job, if it is one.",
        'for name in "${!SLURM_@}"; do [[ $name == SLURM_CONF* ]] || unset "$name"; done',
        _submission(jobs, launch, job, repeats_options=False),
    ]
    return "\n".join(lines)


def _submission(jobs: Sequence[BatchJob], launch: Launch, job: SlurmJob, *, repeats_options: bool) -> str:
    shares_log = all(each.options["output"] == log_pattern(job, "%j") for each in jobs)
    lines = [
        f"dependency={for_bash(jobs[0].options.get('dependency') or '')}",
        f"shares_log={str(shares_log).lower()}",
        folder_functions(job.folder, launch.owner.name),
        source_of("submit.sh"),
    ]
    for each in jobs:  # no text of a user's is a line of its own, so none can end the document
        options = as_words(each.options) if repeats_options else []
        lines += [
            f"cat >{for_bash(each.path)} <<'END_OF_SCRIPT'\n{each.script}END_OF_SCRIPT",
            f"submit {words_for_bash([each.stage, each.name, *options, each.path])}\n",
        ]
    if job.waits and not any("wait" in each.options for each in jobs):
        lines.append("await_jobs </dev/null\n")
    return "\n".join(lines)


def require_folder_program(folder: PurePosixPath, recipe_name: str) -> str:
    """Fails, and says why, if Slurm lists a job of another recipe that has the folder."""
    return f"{folder_functions(folder, recipe_name)}require_folder </dev/null || exit\n"


def read_record_program(folder: PurePosixPath) -> str:
    """Prints the newest checkpoint's marker, the folder's recipe and its result, each after FILE_FOLLOWS."""
    lines = [
        f"cd {for_bash(folder)} 2>/dev/null || exit 0",
        f"newest=$(for marker in {CHECKPOINT_MARKERS}; do",
        f'  [[ -e $marker && ! -e ${{marker%/*}}/{DIVERGED_NOTE} ]] && echo "$marker"',
        "done | sort -V | tail -n 1)",
        "[[ $newest ]] || exit 0",
        f'for file in "$newest" {RECIPE_FILE} {RESULT_FILE}; do',
        f'  echo {for_bash(FILE_FOLLOWS)} && cat "$file" 2>/dev/null || true',
        "done",
    ]
    return "\n".join(lines) + "\n"
