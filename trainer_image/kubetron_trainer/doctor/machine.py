"""What a pod finds on its node: versions, the driver and GPUs, RDMA devices and limits on memory."""

import json
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from kubetron import __version__
from kubetron.measurements import STAGE_SECONDS, MachineFacts
from kubetron_trainer.device import MIN_DRIVER

PACKAGES = ("torch", "megatron-core", "transformer-engine")
TOOL_SECONDS = STAGE_SECONDS // 3
LIST_GPUS = ["nvidia-smi", "--query-gpu=driver_version,name,memory.total", "--format=csv,noheader"]
ASK_TORCH = """
import json, torch
torch.cuda.init()
nccl = ".".join(map(str, torch.cuda.nccl.version()))
print(json.dumps([torch.cuda.device_count(), {"cuda": torch.version.cuda, "nccl": nccl}]))
"""


def inspect_machine(node: str, *, wants_gpus: bool) -> MachineFacts:
    versions = {"trainer": __version__, "python": platform.python_version(), "system": platform.platform()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    lockable, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    facts = MachineFacts(
        node=node,
        versions=versions,
        least_driver=MIN_DRIVER,
        rdma_devices=sorted(path.name for path in Path("/dev/infiniband").glob("uverbs*")),
        lockable_bytes=None if lockable == resource.RLIM_INFINITY else lockable,
        shared_memory_bytes=shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0,
    )
    return _with_gpus(facts) if wants_gpus else facts


def _with_gpus(facts: MachineFacts) -> MachineFacts:
    """torch is asked in another process, since this one starts the workers and must hold no GPU."""
    listed, error = _output_of(LIST_GPUS) if shutil.which(LIST_GPUS[0]) else ("", None)
    rows = [line.partition(", ") for line in listed.splitlines()]
    driver, usable = rows[0][0] if rows else _loaded_driver(), 0
    versions: dict[str, str] = {}
    if driver:
        answer, refusal = _output_of([sys.executable, "-P", "-c", ASK_TORCH])
        usable, versions = (0, {}) if refusal else json.loads(answer.splitlines()[-1])
        error = refusal or error
    found = {"driver": driver, "gpus": [gpu for *_, gpu in rows], "usable_gpus": usable, "gpu_error": error}
    return facts.model_copy(update=found | {"versions": facts.versions | versions})


def _loaded_driver() -> str | None:
    """The kernel's module, which shows even in a container that was given no GPU."""
    with suppress(OSError):
        if found := re.search(r"\s(\d+\.[\d.]+)\s", Path("/proc/driver/nvidia/version").read_text()):
            return found[1]
    return None


def _output_of(command: list[str]) -> tuple[str, str | None]:
    """What a command prints, or else why it failed."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TOOL_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return "", f"{Path(command[0]).name} has not answered in {TOOL_SECONDS} s"
    if done.returncode == 0:
        return done.stdout, None
    words = (done.stderr or done.stdout).strip() or f"{command[0]} exited with code {done.returncode}"
    return "", words.splitlines()[-1]
