"""A digest of the frozen weights beneath an adapter, which is the same at every layout.

Each value's bits, in bf16, are multiplied by odd numbers that depend on where it lies in the whole model.
The products add up, modulo 2^64, in any order and over any cut into boxes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kubetron_trainer import seeds

VALUES_AT_ONCE = 1 << 22
MIXERS = (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)


def as_text(total: int) -> str:
    return f"{total % 2**64:016x}"


@torch.no_grad()
def part_of(key: str, box: Tensor, offset: Sequence[int]) -> int:
    """What the box at `offset` in one layer's vector or matrix adds."""
    top, left = (0, *offset)[-2:]
    box = torch.atleast_2d(box)
    columns = _factors(key, "columns", left, box.size(1), box.device)
    sums = [(_bits(rows) * columns).sum(1) for rows in box.split(max(1, VALUES_AT_ONCE // box.size(1)))]
    return int((torch.cat(sums) * _factors(key, "rows", top, len(box), box.device)).sum())


def _bits(values: Tensor) -> Tensor:
    return values.bfloat16().view(torch.int16).long()


def _factors(key: str, axis: str, start: int, count: int, device: torch.device) -> Tensor:
    mixed = torch.arange(start, start + count, device=device) + seeds.derive(0, key, axis)
    for mixer in MIXERS:
        mixed = mixed * mixer
        mixed = mixed ^ (mixed >> 31)
    return mixed | 1
