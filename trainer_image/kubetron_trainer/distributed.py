"""The ranks of one generation: their process groups, and how they come to agree.

The ranks of one generation, and how they come to agree.

Keeps a worker on the cores nearest to its GPU.

torch's record of a rank's latest collectives, kept in the form that `torchfrtrace` reads.
"""

import math
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import timedelta
from itertools import count
from typing import cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.distributed.rendezvous import rendezvous

from kubetron.parallelism.grid import Grid
from kubetron.recipe.schema.runtime import Recovery
from kubetron_trainer.compat import pytorch
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.ports import wait_for_listener

SPARE_MINUTES = 5
RANK_0_PATIENCE = timedelta(days=14)  # tokenizing takes as long as the corpus is large

MIN_CORES_A_WORKER = 2  # a container may have been given most of its cores on another socket


@dataclass(frozen=True)
class StepFlags:
    """What a rank brings to the end of a step. Summed over all ranks, it is what they act on."""

    stop_requests: float = 0
    overdue_clocks: float = 0
    busy_writers: float = 0


class Communicator:
    def __init__(self, ctx: WorkerContext, device: torch.device) -> None:
        self.device = device
        self.rank, self.size = ctx.rank, ctx.world_size
        self.is_rank_0 = ctx.rank == 0
        self._decisions = count()
        minutes = collective_minutes(ctx.recipe.recovery)
        timeout = timedelta(minutes=minutes)
        if not self.is_rank_0:  # torch would sleep for half a second or more after a first refusal
            wait_for_listener(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self._store, rank, size = next(rendezvous("env://", timeout=timeout))
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=self._store, rank=rank, world_size=size, timeout=timeout)
        initialize_model_parallel(Grid.of(ctx.recipe), minutes)

    def decide_on_rank_0[T](self, decide: Callable[[], T]) -> T:
        """The others wait on the store, where no collective's watchdog is counting."""
        key = f"kubetron/decision/{next(self._decisions)}"
        if self.is_rank_0:
            decision = decide()
            self._store.set(key, pickle.dumps(decision))
            return decision
        self._store.wait([key], RANK_0_PATIENCE)
        return cast(T, pickle.loads(self._store.get(key)))

    def sum(self, mine: StepFlags) -> StepFlags:
        return self.sum_with(mine)[0]

    def sum_with(self, mine: StepFlags, *riders: torch.Tensor) -> tuple[StepFlags, list[float]]:
        """Also sums values that are still on the device, in the same collective and the same wait."""
        # Filled there: a copy from the host would first wait for the device.
        flags = [torch.full((), flag, dtype=torch.float64, device=self.device) for flag in astuple(mine)]
        values = torch.cat([value.double().reshape(-1) for value in (*flags, *riders)])
        dist.all_reduce(values)
        sums = values.tolist()
        return StepFlags(*sums[: len(flags)]), sums[len(flags) :]

    def gather(self, mine: list[float]) -> torch.Tensor:
        """A row for each rank, on the host."""
        rows = torch.zeros(self.size, len(mine), dtype=torch.float64, device=self.device)
        rows[self.rank] = torch.tensor(mine, dtype=torch.float64)
        dist.all_reduce(rows)
        return rows.cpu()

    def leave(self) -> None:
        self.sum(StepFlags())  # no rank says that it is done before rank 0 has committed
        dist.destroy_process_group()


def collective_minutes(recovery: Recovery) -> int:
    """Longer than any deadline that ranks spend in a collective: the launcher must find a stall first."""
    limits = recovery.deadlines
    longest = max(recovery.stall_seconds, *limits.model_dump(exclude={"data", "download"}).values())
    return min(math.ceil(longest / 60) + SPARE_MINUTES, RANK_0_PATIENCE // timedelta(minutes=1))


def initialize_model_parallel(grid: Grid, timeout_minutes: int = 60) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=grid.tensor,
        pipeline_model_parallel_size=grid.pipeline,
        virtual_pipeline_model_parallel_size=grid.virtual_pipeline if grid.virtual_pipeline > 1 else None,
        context_parallel_size=grid.context,
        expert_model_parallel_size=grid.expert,
        expert_tensor_parallel_size=grid.expert_tensor,
        distributed_timeout_minutes=timeout_minutes,
        create_gloo_process_groups=False,  # they serve only Megatron's gathering of the optimizer's state
    )


def bind_near(device: torch.device) -> None:
    """torch's own entry point asks for numactl, which it does not use here and which images lack."""
    if device.type != "cuda":
        return
    # It is only a speed-up, and virtual machines often hide their topology.
    with suppress(OSError, RuntimeError, ValueError, AttributeError):
        cores = pytorch.numa_cores(device.index)
        if len(cores) >= MIN_CORES_A_WORKER * int(os.environ["LOCAL_WORLD_SIZE"]):
            pytorch.bind_all_threads(cores)


def keep(ctx: WorkerContext) -> int:
    """Returns how many of the collectives have not finished."""
    if not dist.is_initialized():
        return 0
    trace = pytorch.flight_recorder_trace()
    folder = ctx.run_dir.flight_recorder(ctx.generation)
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        (folder / f"rank_{ctx.rank}").write_bytes(trace)
    entries = pickle.loads(trace).get("entries", [])
    return sum(not entry["retired"] and entry["state"] != "completed" for entry in entries)
