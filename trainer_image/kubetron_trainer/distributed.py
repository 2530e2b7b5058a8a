"""The ranks of one generation: their process groups, and the collectives by which they agree."""

import math
import os
import socket
from collections.abc import Callable
from dataclasses import astuple, dataclass
from datetime import timedelta
from itertools import batched, count
from typing import cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from kubetron.parallelism.grid import Grid
from kubetron.recipe.schema.runtime import Recovery
from kubetron_trainer.compat import object_collectives
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.ports import wait_for_listener
from kubetron_trainer.signing import dump_signed, load_signed, sign

SPARE_MINUTES = 5
STORE_BYTES = 1 << 22  # of one value: torch's store takes 8 MB at most
STORE_KEYS = 128  # in one request: the time that torch's store takes grows with their square
RANK_0_TIMEOUT = timedelta(days=14)  # tokenizing takes as long as the corpus is large


@dataclass(frozen=True)
class StepFlags:
    """A rank's flags at the end of a step. Summed over the ranks, they are what all ranks act on."""

    stop_requests: float = 0
    saves_overdue: float = 0
    """By `checkpoint.everyMinutes`, on each rank's own clock."""
    saves_writing: float = 0


class Communicator:
    """This rank's part in the world group. Making one joins the rendezvous and builds Megatron's groups."""

    def __init__(self, ctx: WorkerContext, device: torch.device) -> None:
        self.device = device
        self.rank, self.size = ctx.rank, ctx.world_size
        self.is_rank_0 = ctx.rank == 0
        self._key, self._decisions, self._gathers = ctx.key, count(), count()
        object_collectives.sign_with(ctx.key)
        minutes = collective_timeout_minutes(ctx.recipe.recovery)
        timeout = timedelta(minutes=minutes)
        self._store = _open_store(ctx, timeout)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=self._store, rank=self.rank, world_size=self.size, timeout=timeout
        )
        initialize_model_parallel(Grid.of(ctx.recipe), minutes)

    def decide_on_rank_0[T](self, decide: Callable[[], T]) -> T:
        """Runs `decide` on rank 0 alone, and returns its answer on every rank.

        The others wait on the store, where no collective's watchdog is counting. Anyone who reaches the
        store can write to it, so the answer is signed, and its name cannot be known before it is there.
        """
        subject = f"decision {next(self._decisions)} of rank 0"
        name = "kubetron/decision/" + sign(self._key, "name", subject.encode()).hex()
        if self.is_rank_0:
            decision = decide()
            signed = dump_signed(self._key, subject, decision)
            for start in reversed(range(0, len(signed) + 1, STORE_BYTES)):  # the last is not full
                part = signed[start : start + STORE_BYTES]
                self._store.set(_part_name(name, start), part)  # type: ignore[arg-type]  # torch's stub allows only text
            return decision
        self._store.wait([name], RANK_0_TIMEOUT)
        parts = [self._store.get(name)]
        while len(parts[-1]) == STORE_BYTES:
            parts.append(self._store.get(_part_name(name, len(parts) * STORE_BYTES)))
        return cast(T, load_signed(self._key, subject, b"".join(parts)))

    def gather_on_rank_0[T](self, mine: T) -> list[T]:
        """Returns every rank's value on rank 0, and nothing on the others. All ranks call it.

        The values go through the store. For a gather, NCCL would connect rank 0 to each rank, with buffers
        on its GPU for each.
        """
        subject = f"gather {next(self._gathers)} from rank"
        names = [f"{subject} {rank}" for rank in (range(self.size) if self.is_rank_0 else [self.rank])]
        keys = ["kubetron/gather/" + sign(self._key, "name", name.encode()).hex() for name in names]
        signed = dump_signed(self._key, names[0], mine)
        for start in range(0, len(signed), STORE_BYTES):
            self._store.append(keys[0], signed[start : start + STORE_BYTES])  # type: ignore[attr-defined]
        self._store.wait(keys[:1])  # its answer shows that the store has taken all the parts
        self.barrier()
        if not self.is_rank_0:
            return []
        values = [value for some in batched(keys, STORE_KEYS) for value in self._store.multi_get(list(some))]
        for key in keys:
            self._store.delete_key(key)
        return [load_signed(self._key, name, value) for name, value in zip(names, values, strict=True)]

    def sum(self, mine: StepFlags) -> StepFlags:
        return self.sum_with(mine)[0]

    def sum_with(self, mine: StepFlags, *tensors: torch.Tensor) -> tuple[StepFlags, list[float]]:
        """Sums the flags, and tensors that are still on the device, in one all-reduce and one wait."""
        # Filled there: a copy from the host would first wait for the device.
        flags = [torch.full((), flag, dtype=torch.float64, device=self.device) for flag in astuple(mine)]
        values = torch.cat([value.double().reshape(-1) for value in (*flags, *tensors)])
        dist.all_reduce(values)
        sums = values.tolist()
        return StepFlags(*sums[: len(flags)]), sums[len(flags) :]

    def barrier(self) -> None:
        self.sum(StepFlags())

    def gather(self, mine: list[float]) -> torch.Tensor:
        """Returns every rank's values, a row for each, on the host."""
        rows = torch.zeros(self.size, len(mine), dtype=torch.float64, device=self.device)
        rows[self.rank] = torch.tensor(mine, dtype=torch.float64)
        dist.all_reduce(rows)
        return rows.cpu()

    def close(self) -> None:
        self.barrier()  # no rank says that it is done before rank 0 has committed
        dist.destroy_process_group()


def _open_store(ctx: WorkerContext, timeout: timedelta) -> Store:
    """The generation's store, which rank 0 serves: on loopback alone, if all ranks are on its node."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if ctx.rank != 0:
        wait_for_listener(host, port)  # torch would sleep for half a second or more after a first refusal
    elif host == "127.0.0.1" and os.environ.get("LOCAL_WORLD_SIZE") == str(ctx.world_size):
        listener = socket.create_server((host, port)).detach()  # torch's own would be on every address
        return TCPStore(host, port, ctx.world_size, True, timeout, master_listen_fd=listener)
    store: Store = next(rendezvous("env://", timeout=timeout))[0]
    return store


def initialize_model_parallel(grid: Grid, timeout_minutes: int = 60) -> None:
    """Builds Megatron's process groups for a layout."""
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


def collective_timeout_minutes(recovery: Recovery) -> int:
    """The process groups' timeout. It exceeds every deadline, so that the launcher finds a stall first."""
    limits = recovery.deadlines
    longest = max(recovery.stall_seconds, *limits.model_dump(exclude={"data", "download"}).values())
    return min(math.ceil(longest / 60) + SPARE_MINUTES, RANK_0_TIMEOUT // timedelta(minutes=1))


def _part_name(name: str, start: int) -> str:
    return f"{name}/{start}" if start else name
