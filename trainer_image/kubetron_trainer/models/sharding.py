"""Where a rank's weights lie in the whole model, by checkpoint keys that no layout or set of kernels changes.

Under LoRA, beside the weight `X.weight`, of [out, in], lie `X.lora.a`, of [rank, in], and `X.lora.b`, of
[out, rank]. They have its leading axis of layers, and its order of rows and of columns.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.module import MegatronModule
from torch import Tensor, nn

LORA_A, LORA_B = ".lora.a", ".lora.b"


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer of this rank, with its place in the whole model."""

    tensor: Tensor
    shards: list[ShardedTensor]
    """Views that cover `tensor` in order. A gated layer has two, which lie apart in the whole model."""

    @property
    def is_adapter(self) -> bool:
        return is_adapter(self.shards[0].key)


def weights(chunks: Iterable[MegatronModule]) -> Iterator[Weight]:
    """Yields all that the chunks hold.

    It leaves out `_extra_state`, which holds nothing without FP8 and differs between the kernels.
    """
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    for chunk in chunks:
        found = {}
        for name, entry in chunk.sharded_state_dict(metadata=metadata).items():
            if isinstance(entry, ShardedTensorFactory):
                found[name] = Weight(entry.data, entry.build())
            elif isinstance(entry, ShardedTensor):
                found[name] = Weight(entry.data, [entry])
        for name, weight in found.items():
            is_split = weight.is_adapter and vars(weight.tensor)["tensor_model_parallel"]
            yield _split_like(found[adapted_weight(name)], weight) if is_split else weight


def without_views(weight: Weight) -> Weight:
    """For keeping. The shards' views would hold on to memory that a data-parallel wrapper replaces."""
    if not isinstance(weight.tensor, nn.Parameter):
        return weight
    return replace(weight, shards=[shard.without_data() for shard in weight.shards])


def is_adapter(key: str) -> bool:
    return key.endswith((LORA_A, LORA_B))


def adapted_weight(key: str) -> str:
    """Returns the key of the frozen weight beside which an adapter's matrix lies."""
    return key.removesuffix(LORA_A).removesuffix(LORA_B) + ".weight"


def _split_like(frozen: Weight, matrix: Weight) -> Weight:
    """Shards an adapter's matrix as its frozen weight is sharded.

    Megatron takes all that a linear layer holds beside its weight and bias to be whole on each rank.
    """
    split_axis = vars(matrix.tensor)["partition_dim"]
    thin_axis, rank = frozen.shards[0].prepend_axis_num + 1 - split_axis, matrix.tensor.size(1 - split_axis)

    def thinned(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return (*sizes[:thin_axis], rank, *sizes[thin_axis + 1 :])

    views = matrix.tensor.detach().chunk(len(frozen.shards))
    shards = [
        replace(
            shard,
            key=matrix.shards[0].key,
            data=view,
            dtype=view.dtype,
            local_shape=tuple(view.shape),
            global_shape=thinned(shard.global_shape),
        )
        for shard, view in zip(frozen.shards, views, strict=True)
    ]
    return Weight(matrix.tensor, shards)
