"""A run as dependent jobs: prepare on CPUs, train, and export on CPUs.

A stage's job is one task, the contract's pod 0. Once it knows that the corpus is large, it submits the others
as a job array. They may start late or never, so the stage never waits for nodes, and the command need not see
the corpus.
"""

from dataclasses import dataclass
from math import ceil
from pathlib import PurePosixPath
from uuid import uuid4

from kubetron import stages
from kubetron.manifests.stages import pod_needs, size_of, stages_of
from kubetron.planning.host import MEMORY_HEADROOM, MIB
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import INTERRUPTED_EXIT_CODE
from kubetron.recipe.quantities import ONE
from kubetron.recipe.schema.stages import StageSettings
from kubetron.slurm.job import (
    EARLY_SECONDS,
    Options,
    SlurmJob,
    SlurmJobError,
    as_words,
    job_name,
    laid_over,
    log_pattern,
    parse_options,
    sbatch_options,
    seconds_in,
)
from kubetron.slurm.quoting import for_bash, words_for_bash
from kubetron.slurm.script import JobVariables, python_command, script_of, training_script
from kubetron.stages import StageName

TRAIN = "train"
WARNING_SECONDS = 30  # before a stage's time limit
LEAST_RETRIES = 2
LEAST_MEBIBYTES = 2048
MOST_TASKS = 1000  # Slurm's default limit on an array

# The options of --sbatch that a stage's job has too. Any other may describe GPUs or their nodes.
FOR_EVERY_JOB = {"chdir", "clusters", "comment", "error", "exclude", "job-name", "mail-type", "mail-user"}
FOR_EVERY_JOB |= {"mcs-label", "nice", "open-mode", "output", "test-only", "wckey"}
FOR_THE_SAME_PARTITION = {"qos", "reservation"}
FOR_THE_FIRST_JOB = {"begin", "dependency"}
NOT_FOR_HELPERS = {*FOR_THE_FIRST_JOB, "hold", "mail-type", "requeue", "signal", "wait"}


@dataclass(frozen=True)
class BatchJob:
    """One job of a run, ready for sbatch."""

    stage: str
    options: Options
    script: str
    path: PurePosixPath

    @property
    def name(self) -> str:
        return self.options["job-name"] or ""


def batch_jobs(
    launch: Launch, job: SlurmJob, settings: StageSettings, variables: JobVariables, *, only_exports: bool
) -> list[BatchJob]:
    """The run's jobs, in their order."""
    _check_flags(job)
    wanted = stages_of(launch.recipe, settings) if job.has_stages else []
    stem = job.own_folder / uuid4().hex[:8]
    options = sbatch_options(launch, job)
    if wanted:
        options.pop("wait", None)  # the later jobs would not be queued meanwhile, so the submission waits

    def stage_job(stage: StageName, inherited: set[str], added: Options) -> BatchJob:
        chosen = stage_options(stage, launch, job, settings, inherited) | added
        script = _stage_script(stage, launch, job, settings, variables, chosen, f"{stem}.{stage}.json")
        return BatchJob(stage, chosen, script, stem.with_suffix(f".{stage}.sbatch"))

    if only_exports:
        return [stage_job(StageName.EXPORT, {*FOR_THE_FIRST_JOB, "hold"}, {})]
    before, after = [], []
    follows: Options = {"kill-on-invalid-dep": "yes"}
    if StageName.PREPARE in wanted:
        before.append(stage_job(StageName.PREPARE, FOR_THE_FIRST_JOB, {}))
        options = {name: value for name, value in options.items() if name != "dependency"} | follows
    if StageName.EXPORT in wanted:
        after.append(stage_job(StageName.EXPORT, set(), follows))
    script = training_script(launch, job, variables, options, leaves_export=bool(after))
    return [*before, BatchJob(TRAIN, options, script, stem.with_suffix(".sbatch")), *after]


def can_only_export(launch: Launch, job: SlurmJob, settings: StageSettings) -> bool:
    """Whether a finished run needs no training job. One that waits for another job may find it unfinished."""
    has_stage = job.has_stages and StageName.EXPORT in stages_of(launch.recipe, settings)
    return has_stage and "dependency" not in parse_options(job.sbatch_options)


def stage_options(
    stage: StageName, launch: Launch, job: SlurmJob, settings: StageSettings, inherited: set[str]
) -> Options:
    theirs = parse_options(job.sbatch_options)
    shared = FOR_EVERY_JOB | inherited | (set() if job.stage_partition else FOR_THE_SAME_PARTITION)
    needs = pod_needs(stage, launch.recipe, settings)
    cores, mebibytes = ceil(needs.millicores / ONE), needs.bytes / MIB
    if not size_of(stage, settings).memory:  # here a request is also the limit
        mebibytes = max(LEAST_MEBIBYTES, mebibytes * MEMORY_HEADROOM)
    # Each core of a preparing task has a process, so its memory follows a change of --cpus-per-task.
    memory, parts = ("mem-per-cpu", cores) if stage is StageName.PREPARE else ("mem", 1)
    wanted = {
        "account": job.stage_account or job.account,
        "partition": job.stage_partition or job.partition,
        # Another partition's limit may be below --time, and the job would then wait for ever.
        "time": job.stage_time or (None if job.stage_partition else job.time),
    }
    # A singleton waits for the jobs of its own name.
    suffix = "" if "singleton" in (theirs.get("dependency") or "") else f"-{stage}"
    ours: Options = {
        "job-name": job_name(launch, job) + suffix,
        "nodes": "1",
        "ntasks": "1",
        **{name: value for name, value in wanted.items() if value},
        "cpus-per-task": str(cores),
        memory: f"{ceil(mebibytes / parts)}M",
        "signal": f"B:USR1@{WARNING_SECONDS}",
        "requeue" if job.requeue else "no-requeue": None,
        "export": "ALL",
        "chdir": str(job.working_folder),
        "output": log_pattern(job, "%j"),
        "open-mode": "append",
    }
    ours |= {name: value for name, value in theirs.items() if name in shared}
    return laid_over(ours, parse_options(job.stage_sbatch_options, for_stages=True))


def _stage_script(
    stage: StageName,
    launch: Launch,
    job: SlurmJob,
    settings: StageSettings,
    variables: JobVariables,
    options: Options,
    frozen: str,
) -> str:
    recipe, deadlines = launch.recipe, launch.recipe.recovery.deadlines
    is_shared = stage is StageName.PREPARE and stages.has_corpus(recipe)
    helpers = {name: value for name, value in options.items() if name not in NOT_FOR_HELPERS}
    helpers["output"] = log_pattern(job, "%A_%a")
    _, *arguments = stages.stage_command(stage, frozen, str(job.folder))
    lines = [
        "export PYTHONSAFEPATH=1",
        "export NVIDIA_VISIBLE_DEVICES=void",  # or a container would look for GPUs
        f"stage={stage}",
        f"frozen={for_bash(frozen)}",
        f"tasks={(job.prepare_tasks or '') if is_shared else 1}",  # with none, the first task may ask
        f"most_tasks={settings.prepare.max_pods}",
        f"retries={max(LEAST_RETRIES, recipe.recovery.max_restarts)}",
        f"deadline_seconds={deadlines.data + deadlines.download}",
        f"failed_code={stages.FAILED_EXIT_CODE} interrupted_code={INTERRUPTED_EXIT_CODE}",
        f"needs_pods_code={stages.NEEDS_PODS_EXIT_CODE} most_pods={stages.MAX_PODS}",
        f"helper_options=({words_for_bash(as_words(helpers) if is_shared else [])})",
        f"task=({words_for_bash([*python_command(job, variables), *arguments])})",
    ]
    return script_of(launch, job, variables, options, lines, "stage.sh")


def _check_flags(job: SlurmJob) -> None:
    given = {
        "--stage-account": job.stage_account,
        "--stage-partition": job.stage_partition,
        "--stage-time": job.stage_time,
        "--stage-sbatch": job.stage_sbatch_options,
        "--prepare-tasks": job.prepare_tasks,
    }
    for flag, value in given.items():
        if value and not job.has_stages:
            raise SlurmJobError(flag, "with --no-stages there is no job for it", "leave out one of the two")
    parse_options(job.stage_sbatch_options, for_stages=True)
    if job.prepare_tasks is not None and not 1 <= job.prepare_tasks <= MOST_TASKS:
        raise SlurmJobError(
            "--prepare-tasks", f"{job.prepare_tasks} is out of range", f"use 1 to {MOST_TASKS}"
        )
    least = WARNING_SECONDS + EARLY_SECONDS
    if job.stage_time and 0 < (limit := seconds_in(job.stage_time, "--stage-time")) <= least:
        message = f"{limit} s leave none to work, as a stage may be stopped {least} s sooner"
        raise SlurmJobError("--stage-time", message, "raise it")
