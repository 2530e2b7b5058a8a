"""That ranks can share the device at all. If this fails, so will every case of several ranks."""

import time

import pytest

from tests.gpu.runs import DEVICE
from tests.training.harness import run

REPEATS = 20


def exchange(ctx, channel):
    from kubetron_trainer.device import select_device

    device = select_device(ctx)
    import torch
    import torch.distributed as dist

    from kubetron_trainer.distributed import Communicator

    comm = Communicator(ctx, device)
    mine = torch.full((comm.size,), float(comm.rank), device=device)
    dealt, passed = torch.empty_like(mine), torch.empty_like(mine)
    dist.all_to_all_single(dealt, mine)
    send = dist.P2POp(dist.isend, mine, (comm.rank + 1) % comm.size)
    for request in dist.batch_isend_irecv(
        [send, dist.P2POp(dist.irecv, passed, (comm.rank - 1) % comm.size)]
    ):
        request.wait()
    dist.all_reduce(mine)
    values = mine[0].item(), dealt.tolist(), passed[0].item()
    began = time.monotonic()
    for _ in range(REPEATS):
        comm.barrier()
    seconds = (time.monotonic() - began) / REPEATS
    transport = f"{dist.get_backend()}, torch {torch.__version__}"
    if device.type == "cuda":
        transport += f", NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}, {torch.cuda.get_device_name()}"
    comm.close()
    return values, seconds, transport


@pytest.mark.usefixtures("shared_device")
@pytest.mark.parametrize("ranks", [2, 8])
def test_ranks_on_one_device_reduce_deal_and_pass_on(ranks, monkeypatch, tmp_path):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "nccl-%p.log"))
    try:
        results = run(tmp_path, {"training": {"globalBatchSize": 8}}, ranks=ranks, work=exchange).results
    finally:
        log = "".join(file.read_text() for file in tmp_path.glob("nccl-*.log"))
        print(log[-6000:])
    _, seconds, transport = results[0]
    print(f"\ncollective of {ranks} ranks: {seconds * 1000:.1f} ms ({transport})")
    everyone = list(range(ranks))
    assert [values for values, _, _ in results] == [
        (sum(everyone), everyone, everyone[rank - 1]) for rank in everyone
    ]
    assert ("via NET/Socket" in log) == (DEVICE == "gpu")
