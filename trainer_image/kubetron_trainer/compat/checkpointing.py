"""The private parts of torch that checkpoints need."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import filesystem

StorageInfo = filesystem._StorageInfo
"""The class of an archive's entry in `.metadata`."""

_BUCKET_BYTES = 2**26


def broadcast_all(tensors: list[Tensor], source: int, group: dist.ProcessGroup) -> None:
    """Broadcasts in place from the group's rank `source`, with small tensors joined as torch's DDP does."""
    dist._broadcast_coalesced(group, tensors, _BUCKET_BYTES, source)  # type: ignore[attr-defined]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source to its target, in one call that does not wait for a device."""
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking=True)
