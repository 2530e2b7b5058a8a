"""torch's record of a rank's latest collectives, kept in the form that `torchfrtrace` reads.

A stalled worker calls this from a thread of its own, at any point of its start, so it imports no Megatron.
"""

import pickle
from contextlib import suppress

import torch.distributed as dist

from kubetron_trainer.compat import pytorch
from kubetron_trainer.contract import WorkerContext


def dump(ctx: WorkerContext) -> int:
    """Writes this rank's trace to its generation's folder, and counts its unfinished collectives."""
    if not dist.is_initialized():
        return 0
    trace = pytorch.flight_recorder_trace()
    folder = ctx.run_dir.flight_recorder(ctx.generation)
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        (folder / f"rank_{ctx.rank}").write_bytes(trace)
    entries = pickle.loads(trace).get("entries", [])
    return sum(not entry["retired"] and entry["state"] != "completed" for entry in entries)
