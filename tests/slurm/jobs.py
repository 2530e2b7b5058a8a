"""Submits as a user does, and asks Slurm what became of it."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.metrics import read_log
from tests.support.recipes import resource
from tests.support.waiting import wait_for

KUBETRON = Path(sys.executable).with_name("kubetron")
PATIENCE_SECONDS = 240


def slurm(*words, **options):
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def queue():
    return slurm("squeue", "--noheader", "--format=%i").split()


def kubetron_run(spec, folder, *flags, name="first", **variables):
    command = [KUBETRON, "run", "-", "--output", folder, *flags]
    return subprocess.run(
        command,
        input=json.dumps(resource(spec, name)),
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def submit(spec, folder, *flags, **variables):
    answer = kubetron_run(spec, folder, "--slurm", *flags, **variables)
    assert answer.returncode == 0, answer.stderr
    return Job(re.search(r"as job (\d+)", answer.stdout)[1], folder)


def submit_stages(spec, folder, *flags, **variables):
    """The jobs that the command says to cancel, in their order."""
    answer = kubetron_run(spec, folder, "--slurm", *flags, **variables)
    assert answer.returncode == 0, answer.stderr
    return [Job(word, folder) for word in answer.stdout.rpartition("scancel")[2].split()]


@dataclass
class Job:
    id: str
    folder: Path

    def __getitem__(self, field):
        return slurm(
            "squeue", "--noheader", "--states=all", f"--jobs={self.id}", f"--Format={field}:"
        ).strip()

    @property
    def log(self):
        path = self.folder / "slurm" / f"{self.id}.log"
        return path.read_text() if path.exists() else ""

    @property
    def steps(self):
        return [line["step"] for line in read_log(self.folder)]

    def wait(self, look):
        def look_while_it_lives():
            has_ended = self.id not in queue()
            found = look()
            assert found or not has_ended, self.log
            return found

        return wait_for(look_while_it_lives, PATIENCE_SECONDS, describe=lambda: self.log)

    def outcome(self):
        """Its state and how often it was requeued, once it has left its nodes."""
        self.wait(lambda: self["State"] in ("COMPLETED", "FAILED", "CANCELLED") or self.is_requeued)
        return self["State"], int(self["RestartCnt"])

    @property
    def is_requeued(self):
        return self["State"] == "PENDING" and self["RestartCnt"] != "0"

    def update(self, setting):
        slurm("scontrol", "update", f"JobId={self.id}", setting)

    def warn_of_time_limit(self):
        """The signal that Slurm itself sends, which it would look for only twice a minute."""
        slurm("scancel", "--batch", "--signal=USR1", self.id)
