"""Where the examples of a packed row begin and end, as Megatron's layers and both attentions take it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

POSITION_STEP = 128  # rotary angles and cuDNN's plans are cached for each longest length


@dataclass
class Packed(PackedSeqParams):  # type: ignore[misc]
    lengths: tuple[int, ...] = ()
    """On the host, so that no layer waits for the device to learn them."""

    @classmethod
    def of(cls, on_host: Tensor, on_device: Tensor, *, restarts_positions: bool) -> Self:
        """Both tensors hold 0 and then each example's end, before context ranks split them.

        Rotary attention sees only the distance between two positions, so they need not restart at each
        example. Where they run on through the row, they can be applied to all of it at once.
        """
        lengths = tuple(end - start for start, end in pairwise(on_host.tolist()))
        step = POSITION_STEP * parallel_state.get_context_parallel_world_size()
        positions = -(-max(lengths) // step) * step if restarts_positions else sum(lengths)
        packed = cls(lengths=lengths)
        packed.qkv_format = "thd"
        packed.cu_seqlens_q = packed.cu_seqlens_kv = on_device
        packed.max_seqlen_q = packed.max_seqlen_kv = positions
        return packed
