"""`kubetron doctor --local`, on a sound machine and on broken ones."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import doctor_faults
from tests.support.waiting import wait_for

KUBETRON = Path(sys.executable).with_name("kubetron")
PATIENCE_SECONDS = 600


@pytest.fixture
def folder(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    yield runs
    assert list(runs.iterdir()) == []


def start(folder, *words, faults="", **variables):
    (folder.parent / "sitecustomize.py").write_text(Path(doctor_faults.__file__).read_text())
    variables = os.environ | {"PYTHONPATH": str(folder.parent), "DOCTOR_FAULTS": faults} | variables
    command = [KUBETRON, "doctor", "--local", "--folder", folder, "-o", "json", *words]
    return psutil.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)


def examine(*given, **named):
    doctor = start(*given, **named)
    output = doctor.communicate(timeout=PATIENCE_SECONDS)[0]
    checks = json.loads(output)["checks"]
    failed = {check["name"]: check["measured"] for check in checks if check["status"] == "failed"}
    assert doctor.returncode == bool(failed)
    return output, failed


def test_a_machine_with_no_gpu_passes_and_the_report_has_no_secret(folder):
    output, failed = examine(folder, "--set", "env=[{name: A, value: hunter2}]", CUDA_VISIBLE_DEVICES="")
    report = json.loads(output)
    assert failed == {}
    skipped = [check["name"] for check in report["checks"] if check["status"] == "skipped"]
    assert skipped == ["driver and GPUs", "between nodes", "NCCL transport", "Transformer Engine"]
    assert {"kubetron", "torch", "megatron-core"} <= report["versions"].keys()
    assert "hunter2" not in output


def test_a_bucket_and_a_driver_that_torch_cannot_use_are_named(folder):
    tool = folder.parent / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '535.104.05, NVIDIA H100 80GB HBM3, 81559 MiB'\n")
    tool.chmod(0o755)
    path = f"{folder.parent}{os.pathsep}{os.environ['PATH']}"
    _, failed = examine(folder, faults="mkdir rename flock", PATH=path, CUDA_VISIBLE_DEVICES="99")
    assert list(failed) == ["driver and GPUs", "volume mkdir", "volume rename", "volume flock"]
    assert "torch can use 0 of 1 GPU(s) (driver 535.104.05; " in failed["driver and GPUs"]


@pytest.mark.long
def test_a_kernel_that_is_wrong_in_every_run_is_named(folder):
    _, failed = examine(folder, faults="attention", CUDA_VISIBLE_DEVICES="")
    assert list(failed) == ["kernels"]
    assert failed["kernels"].endswith(": attention is off by 1.0e-01")


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_file_and_no_process(folder, number):
    doctor = start(folder)
    wait_for(lambda: list(folder.glob("*/trial-1")), PATIENCE_SECONDS)
    started = doctor.children(recursive=True)
    doctor.send_signal(number)
    assert doctor.wait(PATIENCE_SECONDS) == (-number if number == signal.SIGKILL else 130)
    assert psutil.wait_procs(started, PATIENCE_SECONDS if number == signal.SIGKILL else 10)[1] == []
