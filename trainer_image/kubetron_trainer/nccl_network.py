"""The network over which NCCL reaches other nodes. Where it finds no RDMA it takes TCP, with no error.

Only NCCL's log names its choice, and a log in a file takes the warnings with it. So a short process of its
own makes a communicator of one rank, which chooses as the workers' do, and theirs are left as they are.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from kubetron_trainer.contract import WorkerContext

TCP = "Socket"
TIMEOUT_SECONDS = 60
PROBE = """
import sys, torch, torch.distributed as dist
device = torch.device("cuda", int(sys.argv[1]))
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
dist.destroy_process_group()
"""
TCP_WARNING = (
    "NCCL has found no RDMA network (NET/Socket), so nodes that NVLink does not join talk over TCP, which is "
    "many times slower; give the pods their RDMA devices, check NCCL_IB_HCA, and for EFA use an image with "
    "its plugin (docs/install.md)"
)


def network_in(log: str) -> str | None:
    """The network that a log of `NCCL_DEBUG=INFO` names, such as `IB`, `Libfabric` or `Socket`."""
    found = re.search(r"NCCL INFO Using network (.*\S)", log)
    return found[1] if found else None


def find_network(gpu_index: int) -> str | None:
    """The network that NCCL takes on this node, or None if it cannot start. It takes some seconds."""
    variables = os.environ | {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
    variables["NCCL_DEBUG_FILE"] = "/dev/stdout"
    command = [sys.executable, "-c", PROBE, str(gpu_index)]
    try:
        probe = subprocess.run(command, env=variables, capture_output=True, timeout=TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return network_in(probe.stdout.decode(errors="replace"))


@contextmanager
def checking_network(ctx: WorkerContext, warn: Callable[[str], None]) -> Iterator[None]:
    """Warns of TCP in a run of several nodes. Rank 0 asks beside the block, and has its memory back after."""
    resources = ctx.recipe.resources
    if not (ctx.rank == 0 and resources.on_gpu and resources.nodes > 1):
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        network = pool.submit(find_network, ctx.local_rank)
        yield
    if network.result() == TCP:
        warn(TCP_WARNING)
