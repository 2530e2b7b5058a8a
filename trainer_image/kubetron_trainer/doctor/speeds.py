"""Times a matrix product, and all-reduces within each node and between neighboring nodes."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from kubetron.recipe.schema.runtime import Resources
from kubetron_trainer.distributed import Communicator

REPEATS = 10
MATRIX_WIDTH = {"cuda": 8192, "cpu": 256}
MESSAGE_BYTES = {"cuda": 2**28, "cpu": 2**20}  # on a GPU, past the size at which NCCL has its full speed


def matrix_flops(device: torch.device) -> float:
    width, dtype = MATRIX_WIDTH[device.type], torch.bfloat16 if device.type == "cuda" else torch.float32
    matrix = torch.randn(width, width, dtype=dtype, device=device)
    return 2 * width**3 / _best_seconds(lambda: matrix @ matrix, device)


def rate_within_node(resources: Resources, comm: Communicator) -> float | None:
    size = resources.devices_per_node
    nodes = [list(range(first, first + size)) for first in range(0, resources.devices, size)]
    return _rate_in_own_group(nodes, comm) if size > 1 else None


def rates_between_nodes(resources: Resources, comm: Communicator) -> list[float]:
    """Each rank with its like on the node before and after, all of a node's at once, as in training."""
    size = resources.devices_per_node
    rates = [
        _rate_in_own_group([[a * size + at, b * size + at] for a, b in pairs for at in range(size)], comm)
        for pairs in rounds_of_neighbors(resources.nodes)
    ]
    return [rate for rate in rates if rate is not None]


def rounds_of_neighbors(nodes: int) -> list[list[tuple[int, int]]]:
    """The neighbors in a ring, in rounds that have no node twice.

    Of three nodes or more each has two, so a sound node beside a slow one still shows its speed.
    """
    pairs = [(node, node + 1) for node in range(nodes - 1)]
    closing = [(0, nodes - 1)] if nodes > 2 else []
    return [each for each in (pairs[::2], pairs[1::2], closing) if each]


def _rate_in_own_group(groups: list[list[int]], comm: Communicator) -> float | None:
    """The bus bandwidth of an all-reduce, as nccl-tests has it, or None for a rank in none of the groups."""
    comm.barrier()  # the launcher knows a late rank by the others' waiting in a collective
    group, _ = dist.new_subgroups_by_enumeration(groups)
    comm.barrier()
    if group is None:
        return None
    message = torch.ones(MESSAGE_BYTES[comm.device.type] // 4, device=comm.device)
    seconds = _best_seconds(lambda: dist.all_reduce(message, group=group), comm.device)
    size: int = group.size()
    expected = torch.full_like(message, float(size) ** REPEATS)
    if not torch.allclose(message, expected):
        raise RuntimeError(f"an all-reduce of ranks {dist.get_process_group_ranks(group)} gave a wrong sum")
    return message.nbytes * 2 * (size - 1) / size / seconds


def _best_seconds(call: Callable[[], object], device: torch.device) -> float:
    """The least of several times, which leaves out the first call's set-up and other processes' work."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)
