"""What grows with the number of ranks, at 16,384 of them."""

import resource
import socket
from itertools import count
from pathlib import Path

import pytest

from kubetron_trainer.open_files import allow_many_open_files
from tests.rehearsal.matching import Collective
from tests.rehearsal.results import check_checkpoint, check_communicators, summary
from tests.rehearsal.variants import for_torch_kernels
from tests.rehearsal.workers import under_torch
from tests.support.ports import reserved_port
from tests.support.recipes import recipe_of
from tests.training.harness import _gather, in_worker

pytestmark = pytest.mark.long

RANKS, KEY = 16_384, b"key"
USUAL_OPEN_FILES = 1024
KEPT_OPEN = []  # until the test ends the worker
PLAN_BYTES = 16_000  # of one rank, and more than the mean of any recipe here


@pytest.mark.parametrize(
    ("preset", "batch"), [("llama3_8b", 16_384), ("llama31_405b", 2048), ("deepseek_v3", 16_384)]
)
def test_a_preset_passes_the_rehearsal_on_2048_nodes(preset, batch):
    spec = {"preset": preset, "resources": {"nodes": RANKS // 8}, "training": {"globalBatchSize": batch}}
    recipe = for_torch_kernels(recipe_of(spec))
    rehearsal = in_worker(under_torch, recipe)
    print(f"{preset} on {RANKS} ranks: {summary(rehearsal)}")

    check_checkpoint(rehearsal.checkpoint)
    check_communicators(recipe, rehearsal.traces)
    assert rehearsal.checkpoint.files <= RANKS + 2
    assert rehearsal.checkpoint.gathered_bytes < RANKS * PLAN_BYTES
    calls = [call for call in rehearsal.traces[-1].calls if isinstance(call, Collective)]
    # A gather or a scatter would have NCCL connect its root to each rank.
    assert not {call.operation for call in calls} & {"gather", "scatter"}


def communicator(store, rank, barrier):
    """With a real store, and no process group."""
    from kubetron_trainer.distributed import Communicator

    comm = object.__new__(Communicator)
    vars(comm).update(rank=rank, size=RANKS, is_rank_0=rank == 0, barrier=barrier)
    vars(comm).update(_store=store, _key=KEY, _decisions=count(), _gathers=count())
    return comm


def as_a_worker():
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (USUAL_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    allow_many_open_files()


def serve(port):
    from torch.distributed import TCPStore

    as_a_worker()
    listener = socket.create_server(("127.0.0.1", port), backlog=RANKS).detach()
    store = TCPStore("127.0.0.1", port, RANKS, True, wait_for_workers=False, master_listen_fd=listener)
    KEPT_OPEN.append(store)
    comm = communicator(store, 0, lambda: store.wait(["all have sent"]))
    comm.decide_on_rank_0(lambda: "the decision")
    gathered = comm.gather_on_rank_0((0, b""))
    return [rank for rank, _ in gathered], store.num_keys(), len(list(Path("/proc/self/fd").iterdir()))


def join_as_all_others(port):
    """One client speaks for all, beside idle connections: torch's asks DNS for the name of each address."""
    from torch.distributed import TCPStore

    from kubetron_trainer.ports import wait_for_listener

    as_a_worker()
    wait_for_listener("127.0.0.1", port)
    # Linux gives even ports to `connect` and odd ones to `bind`, and is slow once either kind has run out.
    sources = (("127.0.0.1", 0) if rank % 2 else None for rank in range(2, RANKS))
    idle = [socket.create_connection(("127.0.0.1", port), source_address=each) for each in sources]
    store, heard = TCPStore("127.0.0.1", port), set()
    KEPT_OPEN.extend([store, *idle])
    for rank in range(1, RANKS):
        comm = communicator(store, rank, lambda: None)
        heard.add(comm.decide_on_rank_0(None))
        comm.gather_on_rank_0((rank, bytes(PLAN_BYTES)))
    store.set("all have sent", "")
    return heard


def test_rank_0s_store_serves_all_ranks_from_the_usual_limit_on_open_files():
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < RANKS + USUAL_OPEN_FILES:
        pytest.skip(f"this machine's hard limit on open files is too low for {RANKS} connections")
    with reserved_port() as port:
        calls = [(serve, (port,)), (join_as_all_others, (port,))]
        (ranks, keys_left, open_files), heard = _gather(calls, "forkserver")

    assert heard == {"the decision"}
    assert ranks == list(range(RANKS))
    assert keys_left == 2  # the decision, and the test's own
    assert RANKS <= open_files < RANKS + 100
