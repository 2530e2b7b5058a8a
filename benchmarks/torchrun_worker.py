"""Kubetron's trainer as a plain torchrun script. recovery_time.py mounts it in the pods of its baseline."""

import os
import sys
from pathlib import Path

from kubetron.recipe.launch import Launch
from kubetron_trainer import worker
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.storage.run_dir import RunDir


class NoLauncher:
    stop_requested = False

    def send(self, event: object) -> None:
        pass

    def warn(self, message: str) -> None:
        print(message)


def main(launch_file: str, run_folder: str) -> None:
    launch, folder = Launch.parse(Path(launch_file).read_text()), Path(run_folder)
    recipe = launch.recipe
    Path("/proc/self/comm").write_text(f"rank-{os.environ['RANK']}")  # as the launcher names its workers
    generation = int(os.environ["RESTART_ATTEMPT"]) + 1
    RunDir(folder).fence.folder_of(generation).mkdir(parents=True, exist_ok=True)
    ranks = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    worker.warm_up(on_gpu=recipe.resources.on_gpu)  # the imports, as quick as under the launcher
    worker.train(WorkerContext(launch, recipe, RunDir(folder), generation, *ranks), NoLauncher())


if __name__ == "__main__":
    main(*sys.argv[1:])
