"""The time of a save and of a load with checksums, beside Megatron's own, which checks nothing.

One rank saves and loads the same tensors both ways, in turns. A save ends once it is committed. A load reads
from the page cache, where a checksum weighs most. `--folder` chooses the volume.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from tests.training.harness import in_worker

MIB = 2**20
SIZES = {"small tensors": (256, 64 * 1024), "large tensors": (8, 32 * MIB)}  # how many, and the bytes of each


def read_files(folder: Path) -> None:
    for file in folder.glob("*"):
        with file.open("rb", buffering=0) as stream:
            while stream.read(MIB):
                pass


def measure(folder: Path, count: int, size: int, rounds: int) -> dict[str, list[float]]:
    import torch
    import torch.distributed as dist
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedTensor
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    from kubetron_trainer.checkpoints import load, save, verify
    from kubetron_trainer.compat.checkpointing import use_local_results_queue
    from kubetron_trainer.storage import atomic
    from kubetron_trainer.storage.run_dir import RunDir
    from kubetron_trainer.storage.train_state import TrainState

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tensors = [torch.rand(size // 4096, 1024) for _ in range(count)]
    store, seconds = RunDir(folder).checkpoints, defaultdict(list)
    ours, theirs = store.path_for(1, 1), store.path_for(0, 1)

    def shards() -> list:
        return [ShardedTensor.from_rank_offsets(f"t{key}", tensor) for key, tensor in enumerate(tensors)]

    def save_checked() -> None:
        files = save.ShardWriter(shards(), ours, TorchDistSaveShardedStrategy()).finish()
        store.commit(1, TrainState(step=1), *files)

    def save_unchecked() -> None:
        use_local_results_queue()
        theirs.mkdir(parents=True)
        request = dist_checkpointing.save(
            {"shards": shards()},
            str(theirs),
            validate_access_integrity=False,
            async_sharded_save=True,
            async_strategy="mcore",
        )
        rank, _, results = request.async_fn_args
        request.async_fn(rank, save._copy_to_host(request), results)
        for finalize in request.finalize_fns:
            finalize()
        atomic.sync(theirs / "metadata.json")
        store.commit(1, TrainState(), {file.name: file.stat().st_size for file in theirs.iterdir()})

    pairs = {
        "save": (save_checked, save_unchecked),
        "load": (
            lambda: load.load_shards(shards(), load.open_checkpoint(store.newest())),
            lambda: dist_checkpointing.load({"shards": shards()}, str(ours), validate_access_integrity=False),
        ),
        "verify": (lambda: verify.verify(ours), lambda: read_files(ours)),
    }
    for turn in range(rounds + 1):
        for name, pair in pairs.items():
            read_files(ours)
            for side in (turn % 2, 1 - turn % 2):
                began = time.perf_counter()
                pair[side]()
                if turn:  # the first warms up
                    seconds[name, side].append(time.perf_counter() - began)
        shutil.rmtree(ours)
        shutil.rmtree(theirs)
        os.sync()
    return dict(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    for kind, (count, size) in SIZES.items():
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            seconds = in_worker(measure, Path(folder), count, size, arguments.rounds)
        print(f"{count} {kind}, {count * size // MIB} MiB in all")
        for name, baseline in {"save": "Megatron's", "load": "Megatron's", "verify": "a plain read"}.items():
            checked, unchecked = seconds[name, 0], seconds[name, 1]
            ratio = median(ours / theirs for ours, theirs in zip(checked, unchecked, strict=True))
            print(f"  {name}: {median(checked):.3f} s, {ratio:.2f} of {baseline} {median(unchecked):.3f} s")


if __name__ == "__main__":
    main()
