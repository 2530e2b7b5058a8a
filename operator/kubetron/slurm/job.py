"""What a user asks of Slurm, and the options of sbatch that it comes to: Kubetron's, and theirs over them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from kubetron.recipe.launch import Launch
from kubetron.recipe.problems import one_line

SAVE_SHARE = 5  # by default, a fifth of the limit
DEFAULT_SAVE_SECONDS = (30, 600)  # the least and the most
SAVE_SECONDS = range(20, 2**16)  # Slurm keeps it in 16 bits
EARLY_SECONDS = 60  # Slurm may send the signal that much too soon

_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")

_ONE_TASK = "remove it, since each node runs one launcher, which starts the workers"
_GPU_GRES = re.compile(r"(^|,)(gres[:/])?(gpu|mps|shard)(:|,|$)")
RESERVED = {
    "account": "use --account",
    "array": "submit each run with an --output of its own",
    "export": "use --env",
    "export-file": "use --env",
    "no-requeue": "use --no-requeue",
    "nodes": "set resources.nodes",
    "ntasks": _ONE_TASK,
    "ntasks-per-node": _ONE_TASK,
    "partition": "use --partition",
    "requeue": "remove it, since it is the default",
    "signal": "use --save-seconds",
    "time": "use --time",
    "wrap": "remove it",
}
_ONE_NODE = "use --prepare-tasks"
RESERVED_FOR_STAGES = RESERVED | {
    "account": "use --stage-account",
    "array": _ONE_NODE,
    "dependency": "give it to --sbatch, and the run's first job waits",
    "nodes": _ONE_NODE,
    "ntasks": _ONE_NODE,
    "ntasks-per-node": _ONE_NODE,
    "partition": "use --stage-partition",
    "signal": "remove it",
    "time": "use --stage-time",
}
# A default gives way to the options that say the same thing in other terms.
ALTERNATIVES = {
    "exclusive": {"oversubscribe", "cpus-per-task", "cpus-per-gpu"},
    "gpus-per-node": {"gres", "gpus", "gpus-per-task"},
    "cpus-per-task": {"cpus-per-gpu"},
    "mem": {"mem-per-cpu", "mem-per-gpu"},
    "mem-per-cpu": {"mem", "mem-per-gpu"},
}

type Options = dict[str, str | None]


class SlurmJobError(Exception):
    """An option or variable that a job cannot be submitted with."""

    def __init__(self, subject: str, message: str, fix: str) -> None:
        super().__init__(one_line(f"{subject}: {message}; {fix}"))


@dataclass(frozen=True)
class SlurmJob:
    """What `kubetron run --slurm` was asked for, beside the recipe."""

    folder: PurePosixPath
    """The run's, at the same path on every node."""
    working_folder: PurePosixPath
    python: str
    time: str
    save_seconds: int | None = None
    requeue: bool = True
    tag: str | None = None
    account: str | None = None
    partition: str | None = None
    sbatch_options: Sequence[str] = ()
    variables: Sequence[str] = ()
    container_image: str | None = None
    container_mounts: Sequence[str] = ()
    has_stages: bool = True
    stage_account: str | None = None
    stage_partition: str | None = None
    stage_time: str | None = None
    stage_sbatch_options: Sequence[str] = ()
    prepare_tasks: int | None = None

    @property
    def own_folder(self) -> PurePosixPath:
        """For scripts, frozen recipes and logs."""
        return self.folder / "slurm"

    @property
    def waits(self) -> bool:
        """Whether the command returns only once the run has ended."""
        return "wait" in parse_options(self.sbatch_options)


def seconds_in(time: str, flag: str = "--time") -> int:
    """A time limit in seconds, as sbatch reads it. 0 is no limit."""
    if time.lower() in ("unlimited", "infinite"):
        return 0
    if not (match := _CLOCK.fullmatch(time)):
        raise SlurmJobError(flag, f"{time!r} is not a time", "write minutes, HH:MM:SS or DAYS-HH:MM:SS")
    days, parts = match[1], match[2].split(":")
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))


def seconds_to_save(job: SlurmJob) -> int:
    """How long before the job's time limit the run is told to save."""
    limit, (least, most) = seconds_in(job.time), DEFAULT_SAVE_SECONDS
    seconds = job.save_seconds
    if seconds is None:
        seconds = min(max(least, limit // SAVE_SHARE), most) if limit else most
    if seconds not in SAVE_SECONDS:
        fix = f"use {SAVE_SECONDS[0]} to {SAVE_SECONDS[-1]}"
        raise SlurmJobError("--save-seconds", f"{seconds} is out of range", fix)
    if 0 < limit <= seconds + EARLY_SECONDS:
        message = f"{limit} s leave none to train, as the save may begin {seconds} + {EARLY_SECONDS} s sooner"
        raise SlurmJobError("--time", message, "raise it, or lower --save-seconds")
    return seconds


def job_name(launch: Launch, job: SlurmJob) -> str:
    if name := parse_options(job.sbatch_options).get("job-name"):
        return name
    return f"{launch.owner.name}-{job.tag.removeprefix('-')}" if job.tag else launch.owner.name


def log_file(job: SlurmJob, job_id: str) -> str:
    """The path of the job's log. A user's own is given as written, since only Slurm can fill in a pattern."""
    return parse_options(job.sbatch_options).get("output") or str(job.own_folder / f"{job_id}.log")


def log_pattern(job: SlurmJob, stem: str) -> str:
    return f"{str(job.own_folder).replace('%', '%%')}/{stem}.log"


def sbatch_options(launch: Launch, job: SlurmJob) -> Options:
    """The options of the training job."""
    _check_text(job)
    options = laid_over(_defaults(launch, job), theirs := parse_options(job.sbatch_options))
    if "exclusive" not in options and "mem" not in theirs:  # a share of a node cannot have all its memory
        options.pop("mem", None)
    return options


def laid_over(ours: Options, theirs: Options) -> Options:
    stated = {name for name, value in theirs.items() if name != "gres" or _GPU_GRES.search(value or "")}
    kept = {name: value for name, value in ours.items() if ALTERNATIVES.get(name, set()).isdisjoint(stated)}
    return kept | theirs


def as_words(options: Options) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]


def _defaults(launch: Launch, job: SlurmJob) -> Options:
    resources = launch.recipe.resources
    wanted = {
        "account": job.account,
        "partition": job.partition,
        "gpus-per-node": str(resources.devices_per_node) if resources.on_gpu else None,
    }
    return {
        "job-name": job_name(launch, job),
        "nodes": str(resources.nodes),
        "ntasks-per-node": "1",
        **{name: value for name, value in wanted.items() if value},
        "exclusive": None,
        "mem": "0",  # all of it
        "time": job.time,
        "signal": f"B:USR1@{seconds_to_save(job)}",
        "requeue" if job.requeue else "no-requeue": None,
        "export": "ALL",
        "chdir": str(job.working_folder),
        "output": log_pattern(job, "%j"),
        "open-mode": "append",  # a requeued job keeps its id
    }


def parse_options(texts: Sequence[str], *, for_stages: bool = False) -> Options:
    """The values of `--sbatch`, or of `--stage-sbatch`."""
    flag, reserved = ("--stage-sbatch", RESERVED_FOR_STAGES) if for_stages else ("--sbatch", RESERVED)
    options = {}
    for text in texts:
        if not (match := re.fullmatch(r"(?s)(?:--)?([a-z][a-z0-9-]+)(?:=(.+))?", text)):
            raise SlurmJobError(
                flag, f"{text!r} is not one long option", "write it as qos=high or contiguous"
            )
        if match[1] in reserved:
            raise SlurmJobError(flag, f"{match[1]} is not free to set", reserved[match[1]])
        options[match[1]] = match[2]
    return options


def _check_text(job: SlurmJob) -> None:
    texts = [
        ("--output", str(job.folder)),
        ("the current folder", str(job.working_folder)),
        ("--tag", job.tag),
        ("--account", job.account),
        ("--partition", job.partition),
        *(("--sbatch", option) for option in job.sbatch_options),
        ("--stage-account", job.stage_account),
        ("--stage-partition", job.stage_partition),
        *(("--stage-sbatch", option) for option in job.stage_sbatch_options),
    ]
    for subject, text in texts:
        if text and not text.isprintable():
            raise SlurmJobError(
                subject, f"{text!r} does not fit a line of a batch script", "use printable text"
            )
    if "\\" in str(job.folder):
        raise SlurmJobError(
            "--output", "Slurm drops backslashes from the path of a log", "choose another folder"
        )
