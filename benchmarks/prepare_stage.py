"""The prepare stage with one pod and with two, beside `kubetron data prepare`, in the same run.

A pod is a process with one worker. It also times how long rank 0 takes to open the data, with the stage and
without.
"""

import argparse
import filecmp
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from data_prepare import timed, write_corpus

from kubetron import stages
from kubetron.planning.prepare import prepare_launch
from kubetron.recipe.launch import Owner
from kubetron.recipe.resolve import find_basis

OPEN_AS_RANK_0 = """
import sys, time
from pathlib import Path
from kubetron.recipe.launch import Launch
from kubetron_trainer.contract import WorkerContext, alone
from kubetron_trainer.device import stay_on_cpu
from kubetron_trainer.storage.run_dir import RunDir

stay_on_cpu()
from kubetron_trainer.data_formats import open_splits

launch, started = Launch.parse(Path(sys.argv[1]).read_text()), time.perf_counter()
open_splits(WorkerContext(launch, launch.recipe, RunDir(Path(sys.argv[2])), 1, 0, 0, 1), alone)
print(time.perf_counter() - started)
"""


def write_launch(path: Path, source: Path, tokenizer: str) -> None:
    spec = {
        "resources": {"device": "cpu"},
        "model": {
            "layers": 1,
            "hiddenSize": 32,
            "ffnHiddenSize": 64,
            "attentionHeads": 4,
            "vocabSize": 200_000,
        },
        "training": {"steps": 1000, "globalBatchSize": 8, "sequenceLength": 1024},
        "data": {
            "format": "text",
            "sources": [{"path": str(source)}],
            "tokenizer": {"type": "huggingface", "path": tokenizer},
        },
    }
    owner = Owner(name="benchmark", namespace="default", uid="")
    path.write_text(prepare_launch(owner, spec, find_basis(spec, {})).serialize())


def timed_pods(launch: Path, folder: Path, pods: int) -> tuple[float, float]:
    """The seconds on the clock, and those of all cores."""
    _, *arguments = stages.stage_command(stages.StageName.PREPARE, str(launch), str(folder))
    before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    variables = [{stages.INDEX_VARIABLE: str(index), stages.WORKERS_VARIABLE: "1"} for index in range(pods)]
    processes = [
        subprocess.Popen([sys.executable, *arguments], env=os.environ | each, stdout=subprocess.DEVNULL)
        for each in variables
    ]
    if any(process.wait() for process in processes):
        sys.exit("a pod has failed")
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def seconds_to_open(launch: Path, folder: Path) -> float:
    command = [sys.executable, "-c", OPEN_AS_RANK_0, str(launch), str(folder)]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--copies", type=int, default=4, help="Of that text, all in one file.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub id.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, launch = folder / "text" / "text.jsonl", folder / "launch.json"
        size = write_corpus(source, arguments.megabytes, []) * arguments.copies
        source.write_bytes(source.read_bytes() * arguments.copies)
        write_launch(launch, source, arguments.tokenizer)
        command = [
            sys.executable,
            "-c",
            "from kubetron.cli.app import main; main()",
            "data",
            "prepare",
            source,
        ]
        command += [f"--tokenizer-path={arguments.tokenizer}", f"--output={folder}/command", "--workers=1"]
        times = {"data prepare --workers=1": timed(command)}
        times |= {f"{pods} pods": timed_pods(launch, folder / str(pods), pods) for pods in (1, 2)}
        unprepared, prepared = (seconds_to_open(launch, folder / each) for each in ("0", "2"))
        outputs = list(folder.glob("*/data/*/tokens.bin"))
        if not all(filecmp.cmp(folder / "command.bin", each, shallow=False) for each in outputs):
            sys.exit("the .bin files differ")
    print(f"{size:.0f} MB, start included; {1 + len(outputs)} equal .bin files")
    for side, (clock, cores) in times.items():
        print(f"{side}: {clock:.1f} s, {times['1 pods'][0] / clock:.2f}x; CPU {cores:.1f} s")
    print(f"rank 0 opens the data in {prepared:.2f} s after the stage, and in {unprepared:.1f} s without it")


if __name__ == "__main__":
    main()
