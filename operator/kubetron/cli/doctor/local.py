"""`kubetron doctor --local`: what a pod would run, as a process of this machine."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from kubetron.cli.doctor.visit import ENDING_SECONDS, FILES_LEFT, PLACEHOLDER, StageWatch, Visit, ended_by
from kubetron.cli.options import UsageError
from kubetron.cli.runners.local import require_trainer, variables_of
from kubetron.cli.runners.tools import inherited_file, module_command
from kubetron.measurements import MARK, Measurements, from_lines
from kubetron.planning.prepare import prepare_launch
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Launch, Owner
from kubetron.recipe.merge import merge
from kubetron.recipe.problems import RecipeError
from kubetron.recipe.resolve import find_basis

POLL_SECONDS = 0.2


def examine_machine(visit: Visit, name: str, parent: Path, overrides: Json) -> None:
    """Works in a new folder of that name, which the trainer removes."""
    if not parent.is_dir():
        raise UsageError(f"--folder {parent}: it is not a folder; give one where runs will be kept")
    launch = _launch(name, overrides)
    require_trainer()
    visit.subject["folder"] = str(parent.absolute())
    options = [f"--output={parent / name}"]
    if "devicesPerNode" not in overrides.get("resources", {}):
        options.append("--every-gpu")
    with inherited_file(launch.serialize()) as frozen, tempfile.TemporaryFile() as log:

        def lines() -> list[str]:
            written = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)
            return written.decode(errors="replace").splitlines()

        with subprocess.Popen(
            module_command("kubetron_trainer.doctor", f"/dev/fd/{frozen}", *options),
            env=variables_of(launch.recipe),
            stdout=log,
            stderr=log,
            pass_fds=[frozen],
            start_new_session=True,
        ) as doctor:
            try:
                watch = StageWatch()
                while not visit.measurements.is_over:
                    time.sleep(POLL_SECONDS)
                    has_exited = doctor.poll() is not None
                    visit.measurements = watch.judge(_measurements(lines(), has_exited=has_exited))
            finally:
                doctor.terminate()
                visit.leftovers = FILES_LEFT
                with suppress(subprocess.TimeoutExpired):
                    doctor.wait(ENDING_SECONDS)
                    visit.leftovers = from_lines(lines()).files_left
                doctor.kill()


def _measurements(lines: list[str], *, has_exited: bool) -> Measurements:
    measurements = from_lines(lines)
    if measurements.is_over or not has_exited:
        return measurements
    last = next((line for line in reversed(lines) if MARK not in line), "it printed nothing")
    return ended_by(measurements, f"the trainer has exited: {last}")


def _launch(name: str, overrides: Json) -> Launch:
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    spec = merge(PLACEHOLDER | {"resources": {"device": "cpu" if hides_gpus else "gpu"}}, overrides)
    try:
        return prepare_launch(
            Owner(name=name, namespace="default", uid=str(uuid4())), spec, find_basis(spec, {})
        )
    except RecipeError as error:
        raise UsageError(f"--set is not valid:\n{error}") from None
