"""Where a rank's weights lie in the whole model, by names that no layout or set of kernels changes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.module import MegatronModule
from torch import Tensor


@dataclass(frozen=True)
class Weight:
    tensor: Tensor
    shards: list[ShardedTensor]
    """Views that cover `tensor` in order. A gated layer has two, which lie apart in the whole model."""


def weights(chunks: Iterable[MegatronModule]) -> Iterator[Weight]:
    """Leaves out `_extra_state`, which holds nothing without FP8 and differs between the kernels."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    for chunk in chunks:
        for entry in chunk.sharded_state_dict(metadata=metadata).values():
            if isinstance(entry, ShardedTensorFactory):
                yield Weight(entry.data, entry.build())
            elif isinstance(entry, ShardedTensor):
                yield Weight(entry.data, [entry])
