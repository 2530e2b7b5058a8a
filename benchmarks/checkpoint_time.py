"""The time of saves and loads: beside Megatron's own, with many experts, and with many ranks.

`checksums` saves and loads the same tensors both ways, in turns. A save ends once it is committed. A load
reads from the page cache, where a checksum weighs most. `experts` has two models of one size, one with 128
experts a layer. `ranks` does rank 0's part of a save of 16,384. `--folder` chooses the volume.
"""

import argparse
import os
import pickle
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from tests.training.harness import in_worker, run

MIB = 2**20
SIZES = {"small tensors": (256, 64 * 1024), "large tensors": (8, 32 * MIB)}  # how many, and the bytes of each
WIDTHS = {"hiddenSize": 768, "ffnHiddenSize": 2048, "attentionHeads": 12, "kvHeads": 4, "vocabSize": 2048}
DENSE = {"model": {"layers": 12, **WIDTHS}, "training": {"precision": "bf16"}}
EXPERTS = {"model": {"moe": {"experts": 128, "ffnHiddenSize": 16, "routerInFp32": True}}}
RANKS, CHUNKS_OF_A_RANK = 16_384, 64


@contextmanager
def timed(seconds: dict, name: object, clock=time.perf_counter):
    began = clock()
    yield
    seconds[name].append(clock() - began)


def read_files(folder: Path) -> None:
    for file in folder.glob("*"):
        with file.open("rb", buffering=0) as stream:
            while stream.read(MIB):
                pass


def measure_checksums(folder: Path, count: int, size: int, rounds: int) -> dict:
    import torch
    import torch.distributed as dist
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    from kubetron_trainer.checkpoints import load, save, save_plan, verify
    from kubetron_trainer.storage.run_dir import RunDir
    from kubetron_trainer.storage.train_state import TrainState

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensors = [torch.rand(size // 4096, 1024) for _ in range(count)]
    store, seconds = RunDir(folder).checkpoints, defaultdict(list)
    ours, theirs = store.path_for(1, 1), store.path_for(0, 1)
    comm = SimpleNamespace(rank=0, is_rank_0=True, gather_on_rank_0=lambda mine: [mine])

    def shards() -> list:
        return [ShardedTensor.from_rank_offsets(f"t{key}", tensor) for key, tensor in enumerate(tensors)]

    copy, plan = save.HostCopy(shards()), save_plan.merge_plans([save_plan.plan_rank(shards())])

    def save_checked() -> None:
        copy.refresh()
        store.commit(1, TrainState(step=1), *save.ShardWriter(copy.chunks, ours, comm).finish(plan))

    def save_unchecked() -> None:
        theirs.mkdir(parents=True)
        dist_checkpointing.save({"shards": shards()}, str(theirs), validate_access_integrity=False)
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
                with timed(seconds, (name, side)):
                    pair[side]()
        shutil.rmtree(ours)
        shutil.rmtree(theirs)
        os.sync()
    return {name: times[1:] for name, times in seconds.items()}  # the first warms up


def checksums(folder: Path, rounds: int) -> None:
    for kind, (count, size) in SIZES.items():
        seconds = in_worker(measure_checksums, folder, count, size, rounds)
        print(f"{count} {kind}, {count * size // MIB} MiB in all")
        for name, baseline in {"save": "Megatron's", "load": "Megatron's", "verify": "a plain read"}.items():
            checked, unchecked = seconds[name, 0], seconds[name, 1]
            ratio = median(ours / theirs for ours, theirs in zip(checked, unchecked, strict=True))
            print(f"  {name}: {median(checked):.3f} s, {ratio:.2f} of {baseline} {median(unchecked):.3f} s")


def measure_model(rounds: int, ctx, channel) -> dict[str, float]:
    """In CPU seconds of the thread that trains, the only one that torch is given, but for the disk's time."""
    import torch

    from kubetron_trainer.checkpoints import load, save, state_dict
    from kubetron_trainer.distributed import Communicator
    from kubetron_trainer.kernels.local import TorchKernels
    from kubetron_trainer.storage.train_state import TrainState
    from kubetron_trainer.training.engine import Engine

    torch.set_num_threads(1)
    comm, seconds = Communicator(ctx, torch.device("cpu")), defaultdict(list)
    engine, store = Engine(ctx.recipe, TorchKernels(), comm.device), ctx.run_dir.checkpoints
    timing = partial(timed, seconds, clock=time.thread_time)
    with timing("plan"):
        saver = save.CheckpointSaver(ctx, channel, comm, engine.chunks, engine.optimizer)
    state = [shard.data for shard in state_dict.checkpointed_shards(engine.chunks, engine.optimizer)]
    source = torch.ones(sum(tensor.nbytes for tensor in state), dtype=torch.uint8)
    target = source.clone()
    for step in range(1, rounds + 1):
        with timing("stall"), redirect_stdout(None):
            saver.begin(TrainState(step=step))
            saver.wait_and_commit()
        with timing("one copy"):
            target.copy_(source)
        with timing("resume"):
            load.load_checkpoint(store.newest(), engine.chunks, engine.optimizer)
        for file in store.newest().path.iterdir():
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with timed(seconds, "resume from the disk"):
            load.load_checkpoint(store.newest(), engine.chunks, engine.optimizer)
        shutil.rmtree(store.path)
    return {name: median(times) for name, times in seconds.items()}


def experts(folder: Path, rounds: int) -> None:
    work = partial(measure_model, rounds)
    (dense,), (moe,) = (run(folder, DENSE, changes, work=work).results for changes in ({}, EXPERTS))
    print("77 M parameters, dense and with 12 x 128 experts")
    for name in ("plan", "stall", "resume", "resume from the disk"):
        print(
            f"  {name}: {dense[name]:.3f} s and {moe[name]:.3f} s, {moe[name] / dense[name]:.2f} times that"
        )
    print(f"  dense stall: {dense['stall'] / dense['one copy']:.2f} of one copy's {dense['one copy']:.3f} s")


def measure_ranks(folder: Path) -> dict[str, list[float]]:
    import numpy as np
    import torch

    from kubetron_trainer.checkpoints import index, save_plan, torch_dist
    from kubetron_trainer.storage.run_dir import RunDir
    from kubetron_trainer.storage.train_state import TrainState

    store, seconds = RunDir(folder).checkpoints, defaultdict(list)
    timing = partial(timed, seconds, clock=time.process_time)
    (path := store.path_for(1, 1)).mkdir(parents=True)
    keys = [save_plan.WholeTensor(f"t{key}", torch.float32, (RANKS, 8)) for key in range(CHUNKS_OF_A_RANK)]
    rows = np.array([(key, 0, 0, 0, 0, 0, 1, 8, 1, 1, 1) for key in range(CHUNKS_OF_A_RANK)])
    sent, files = [], []
    for rank in range(RANKS):
        rows[:, 1] = rank
        sent.append(pickle.dumps(save_plan.RankPlan(keys, rows)))
        archives = np.array([(at, 1, 0) for at in range(CHUNKS_OF_A_RANK + (rank == 0))])
        files.append(torch_dist.WrittenFile(f"__{rank}_0.distcp", len(archives), 0, archives))
        (path / files[-1].name).write_bytes(bytes(len(archives)))
    with timing("merging and checking the plans"), index.no_gc():
        tensors = save_plan.merge_plans(list(map(pickle.loads, sent)))
    with timing("writing the index and the marker"):
        written = {file.name: (file.size, file.checksum) for file in files}
        written |= torch_dist.write_index(path, tensors, files)
        sizes, sums = ({name: each[part] for name, each in written.items()} for part in (0, 1))
        checkpoint = store.commit(1, TrainState(step=1), sizes, sums)
    with timing(f"reading that index, of {sizes[index.INDEX_FILE] // MIB} MiB"):
        index.CheckpointIndex(checkpoint)
    return dict(seconds)


def ranks(folder: Path, rounds: int) -> None:
    print(f"{RANKS} ranks with {CHUNKS_OF_A_RANK} chunks each")
    for name, (seconds,) in in_worker(measure_ranks, folder).items():
        print(f"  {name}: {seconds:.1f} s")


def main() -> None:
    parts = {part.__name__: part for part in (checksums, experts, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            parts[name](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
