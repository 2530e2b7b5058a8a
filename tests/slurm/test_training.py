"""The real trainer, with one rank on each of two nodes."""

import json
import shutil

from tests.slurm.jobs import kubetron_run, submit
from tests.support.endless_run import ENDLESS
from tests.support.metrics import read_curve
from tests.support.recipes import ROOT

ONLY_AT_A_STOP = {"checkpoint": {"everySteps": 0}}


def test_a_job_saves_at_its_time_limit_is_requeued_and_ends_with_the_losses_of_a_local_run(tmp_path):
    orders = shutil.copytree(ROOT / "tests" / "support" / "fault_injection", tmp_path / "orders")
    (orders / "step-delay").write_text("1")
    spec = ENDLESS | ONLY_AT_A_STOP | {"training": ENDLESS["training"] | {"steps": 60}}
    flags = ["--time=24:00:00", "--save-seconds=3600", f"--env=PYTHONPATH={orders}"]
    job = submit(spec, tmp_path / "run", *flags)

    job.wait(lambda: job.steps)
    job.update("TimeLimit=60")
    assert job.outcome() == ("PENDING", 1), job.log
    (saved,) = job.folder.glob("checkpoints/*")
    assert saved.name == f"step-{job.steps[-1]:08}-gen-1"
    assert job.steps[-1] < 60

    (orders / "step-delay").unlink()
    job.update("TimeLimit=24:00:00")
    job.update("StartTime=now+3")  # Slurm would wait two minutes; with no pause, its launch can fail
    job.wait(lambda: not job.is_requeued)
    assert job.outcome() == ("COMPLETED", 1), job.log
    assert job.steps == list(range(1, 61))
    assert "starting ranks 1 to 1" in job.log
    result = json.loads((job.folder / "result.json").read_text())
    assert (result["outcome"], result["restarts"]["count"]) == ("Succeeded", 0)

    assert kubetron_run(spec, tmp_path / "local").returncode == 0
    assert read_curve(job.folder) == read_curve(tmp_path / "local")
