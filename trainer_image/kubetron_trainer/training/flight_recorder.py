"""torch's record of a rank's latest collectives, kept in the form that `torchfrtrace` reads."""

import pickle
from contextlib import suppress

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from kubetron_trainer.contract import Assignment
from kubetron_trainer.storage import fence

FOLDER = "flight-recorder"


def keep(assignment: Assignment) -> int:
    """Returns how many of the collectives have not finished."""
    if not dist.is_initialized():
        return 0
    dump = getattr(c10d, "_dump_nccl_trace" if dist.get_backend() == "nccl" else "_dump_fr_trace")
    trace: bytes = dump(includeStackTraces=False)
    folder = fence.path(assignment.folder, assignment.generation) / FOLDER
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        (folder / f"rank_{assignment.rank}").write_bytes(trace)
    entries = pickle.loads(trace).get("entries", [])
    return sum(not entry["retired"] and entry["state"] != "completed" for entry in entries)
