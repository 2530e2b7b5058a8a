"""`kubetron run --slurm`: hands a run's batch scripts to sbatch, on this machine or over SSH."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kubetron.cli.options import UsageError
from kubetron.cli.runners import local
from kubetron.cli.runners.folder_record import FinishedRun, FolderRecord
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.stages import StageSettings
from kubetron.slurm.job import SlurmJob, SlurmJobError, log_file
from kubetron.slurm.login import (
    FILE_FOLLOWS,
    printed_script,
    read_record_program,
    require_folder_program,
    submit_program,
)
from kubetron.slurm.script import gather_variables
from kubetron.slurm.stages import TRAIN, BatchJob, batch_jobs, can_only_export
from kubetron.stages import StageName

SSH_FAILURE = 255


@dataclass(frozen=True)
class LoginNode:
    """The machine on which sbatch runs: another one over SSH, or with no host this one."""

    host: str | None

    def __post_init__(self) -> None:
        if self.host is not None and not re.fullmatch(r"\w[\w.@:/%\[\]-]*", self.host):
            raise UsageError(f"--host: {self.host!r} is not a host; write HOST, USER@HOST or an SSH alias")

    def locate(self, folder: Path) -> PurePosixPath:
        if self.host and not folder.is_absolute():
            raise UsageError(f"--output: {folder} is a folder on {self.host}; give its whole path, from /")
        return PurePosixPath(folder.absolute())

    def python(self, *, in_container: bool) -> str:
        if self.host or in_container:
            return "python3"
        local.require_trainer()
        return sys.executable

    def record_in(self, folder: PurePosixPath, *, may_connect: bool) -> FolderRecord:
        if not self.host:
            return FolderRecord.read(Path(folder))
        if not may_connect:
            return FolderRecord()
        _, *texts = self.execute(read_record_program(folder), f"{folder} cannot be read").split(
            FILE_FOLLOWS, 3
        )
        return FolderRecord.parse(*texts) if texts else FolderRecord()

    def execute(self, program: str, failure: str) -> str:
        """Only `bash -s` meets the user's login shell, whatever that is. Errors go to standard error."""
        command = ["ssh", "-T", "--", self.host, "bash -s"] if self.host else ["bash", "-s"]
        try:
            answer = subprocess.run(command, input=program.encode(), stdout=subprocess.PIPE, check=False)
        except OSError as error:
            raise UsageError(f"{command[0]} does not start: {error.strerror}; install it") from None
        if self.host and answer.returncode == SSH_FAILURE:
            raise UsageError(f"--host: the connection failed; check that `ssh {self.host}` works")
        if answer.returncode:
            raise UsageError(f"{failure}; mend the error above")
        return answer.stdout.decode(errors="replace")


def require_no_job(launch: Launch, folder: Path) -> None:
    """Keeps a local run out of the folder of another recipe's job, where Slurm can be asked."""
    if shutil.which("squeue"):
        program = require_folder_program(PurePosixPath(folder.absolute()), launch.owner.name)
        LoginNode(None).execute(program, "the run was not started")


def submit(
    launch: Launch,
    job: SlurmJob,
    settings: StageSettings,
    login: LoginNode,
    finished: FinishedRun | None,
    *,
    is_dry_run: bool,
) -> None:
    """`finished` is the run in the folder. If the launch adds only an export to it, that is the only job."""
    try:
        if finished and not (
            finished.differs_only_in_export(launch) and can_only_export(launch, job, settings)
        ):
            finished = None
        launch = local.as_run(launch, finished.uid) if finished else local.as_new_run(launch)
        variables = gather_variables(launch.recipe, job, os.environ)
        jobs = batch_jobs(launch, job, settings, variables, only_exports=bool(finished))
    except SlurmJobError as error:
        raise UsageError(str(error)) from None
    if launch.recipe.volumes:
        _note("warning: spec.volumes: Slurm has no claims; use the nodes' own paths, or --container-mount")
    if finished:
        _note(f"{launch.owner.name} has made all its steps, so it needs only the export's job")
    if is_dry_run:
        print(printed_script(jobs, launch, job), end="")
        if names := ", ".join(map(variables.exported_as, variables.values)):
            _note(f"Left out of the script, and to be exported for sbatch: {names}")
        return
    failure = "the run has not succeeded" if job.waits else "the job was not submitted"
    answer = login.execute(submit_program(jobs, launch, job, variables.carriers), failure)
    ids = re.findall(r"^(?:Submitted batch job )?([0-9]+)\b", answer, re.MULTILINE)[-len(jobs) :]
    if len(ids) < len(jobs):
        path = jobs[len(ids)].path
        raise UsageError(f"sbatch gave no job id for {path}; see whether squeue lists it\n{answer}".strip())
    _print_jobs(dict(zip(ids, jobs, strict=True)), job, login)


def _print_jobs(jobs: dict[str, BatchJob], job: SlurmJob, login: LoginNode) -> None:
    main_id = next((job_id for job_id, each in jobs.items() if each.stage == TRAIN), next(iter(jobs)))
    print(f"Submitted {jobs[main_id].name} as job {main_id}")
    for job_id, each in jobs.items():
        if job_id != main_id:
            when = "before it" if each.stage == StageName.PREPARE else "once it has succeeded"
            print(f"  {each.stage:<7} job {job_id}, {when}")
    there = f"ssh {login.host} " if login.host else ""
    print(f"  script  {jobs[main_id].path}")
    print(f"  log     {log_file(job, main_id)}")
    print(f"  stop    {there}scancel {' '.join(jobs)}")


def _note(text: str) -> None:
    print(text, file=sys.stderr)
