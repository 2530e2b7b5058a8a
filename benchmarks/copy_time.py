"""The speed of `checkpoint.copyTo` beside obstore's own, and its cost to a step, on an S3 server on loopback.

Run it from the repository's root, as `python -m benchmarks.copy_time`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from uuid import uuid4

from obstore.store import S3Store

from kubetron.recipe.continuation import recorded_spec
from kubetron.recipe.merge import merge
from kubetron_trainer.copies.copier import Copier
from kubetron_trainer.copies.restore import open_copy
from kubetron_trainer.storage import ownership
from kubetron_trainer.storage.run_dir import RunDir
from kubetron_trainer.storage.train_state import TrainState
from tests.support.object_store import BUCKET, KEYS, NO_METADATA_SERVER, seaweedfs
from tests.support.recipes import launch_of, resource, tiny

ROUNDS = 3
STEPPED = {
    "resources": {"nodes": 1, "devicesPerNode": 1},
    "model": {"layers": 2, "hiddenSize": 256, "ffnHiddenSize": 768},
    "training": {"steps": 60, "sequenceLength": 128},
    "checkpoint": {"everySteps": 10},
    "logging": {"everySteps": 1, "tensorboard": False},
}


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def one_round(root: Path, files: int, size: int) -> dict[str, float]:
    """The seconds of a copy and a rebuild, and of plain puts and gets of the same files in turn."""
    name, content = uuid4().hex, os.urandom(size)
    launch = launch_of(tiny(checkpoint={"copyTo": f"s3://{BUCKET}/{name}"}))
    run_dir, rebuilt = RunDir(root / name), RunDir(root / f"{name}-rebuilt")
    run_dir.path.mkdir()
    ownership.take_run_dir(run_dir, launch)
    generation, names = run_dir.fence.claim_first(), [f"__{rank}_0.distcp" for rank in range(files)]
    path = run_dir.checkpoints.path_for(1, generation)
    path.mkdir(parents=True)
    for file in names:
        (path / file).write_bytes(content)
    state = TrainState(step=1, recipe=recorded_spec(launch.recipe))
    sums = dict.fromkeys(names, zlib.crc32(content))
    run_dir.checkpoints.commit(generation, state, dict.fromkeys(names, size), sums)
    plain, copier = (
        S3Store(BUCKET, prefix=f"{name}-plain", client_options={"allow_http": True}),
        Copier(launch, run_dir),
    )
    seconds = {
        "put": timed(lambda: [plain.put(file, path / file) for file in names]),
        "copy": timed(copier.catch_up),
        "get": timed(lambda: [(root / file).write_bytes(plain.get(file).bytes()) for file in names]),
        "rebuild": timed(lambda: open_copy(rebuilt, launch, print)),
    }
    assert copier.status.step == 1
    assert rebuilt.checkpoints.newest()
    return seconds


def step_seconds(root: Path, copy_to: str | None) -> list[float]:
    folder = root / uuid4().hex
    (root / "recipe.yaml").write_text(
        json.dumps(resource(merge(tiny(), merge(STEPPED, {"checkpoint": {"copyTo": copy_to}}))))
    )
    command = [Path(sys.executable).with_name("kubetron"), "run", root / "recipe.yaml", "--output", folder]
    subprocess.run(command, check=True, capture_output=True)
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["stepSeconds"] for line in lines[10:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "step"])
    part = parser.parse_args().part
    with TemporaryDirectory() as server, TemporaryDirectory() as folder, seaweedfs(Path(server)) as port:
        os.environ |= KEYS | NO_METADATA_SERVER | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        if part == "step":
            without, beside = (step_seconds(Path(folder), url) for url in (None, f"s3://{BUCKET}/steps"))
            # Each run's median is a step with no save or copy beside it, which cancels the machine's drift.
            plain, copying = (mean(steps) / median(steps) for steps in (without, beside))
            print(f"a step of {median(without):.3f} s takes {copying / plain:.3f} times as long with a copy")
            return
        for files, size in ((4, 64 << 20), (200, 16 << 10)):
            rounds = [one_round(Path(folder), files, size) for _ in range(ROUNDS)]
            for ours, theirs in (("copy", "put"), ("rebuild", "get")):
                seconds = median(each[ours] for each in rounds)
                ratio = median(each[ours] / each[theirs] for each in rounds)
                print(f"{files} x {size >> 10} KiB: {ours} {seconds:.2f} s, {ratio:.2f} of plain {theirs}s")


if __name__ == "__main__":
    main()
