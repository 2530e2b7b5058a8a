"""Divides the shards that data-parallel ranks all hold, so that one of them writes each, and one reads it.

Each rank works the division out alone, and all come to the same.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from kubetron_trainer.checkpoints.state_dict import UnreplicatedShard


class Share(NamedTuple):
    """Shards that one rank writes and reads, for all of its `group`."""

    shards: list[ShardedTensor]
    group: dist.ProcessGroup | None = None
    """None if no other rank holds them."""
    owner: int = 0
    """A rank of the group."""

    @property
    def is_own(self) -> bool:
        return self.group is None or self.group.rank() == self.owner


def divide(shards: Iterable[ShardedTensor]) -> list[Share]:
    """The shares of all that this rank holds, its own and its replicas'."""
    own: list[ShardedTensor] = []
    dense: list[ShardedTensor] = []
    experts: list[ShardedTensor] = []
    for shard in shards:
        if isinstance(shard, UnreplicatedShard):
            own.append(shard)
        else:
            (experts if ".experts." in shard.key else dense).append(shard)
    data_group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    expert_group = parallel_state.get_expert_data_parallel_group()
    if dist.get_process_group_ranks(expert_group) == dist.get_process_group_ranks(data_group):
        expert_group = data_group  # or NCCL would set up a communicator for this alone
    return [Share(own), *_by_size(dense, data_group), *_by_size(experts, expert_group)]


def shards_to_write(shards: Iterable[ShardedTensor]) -> list[ShardedTensor]:
    """This rank's part of a save. What tensor ranks or pipeline stages all hold, the first of them writes."""
    own = (shard for share in divide(shards) if share.is_own for shard in share.shards)
    return [shard for shard in own if shard.replica_id[:2] == (0, 0) and shard.data.numel()]


def _by_size(shards: list[ShardedTensor], group: dist.ProcessGroup) -> Iterator[Share]:
    """Gives each rank a run of the shards, of about the same bytes."""
    if (ranks := group.size()) == 1:
        yield Share(shards)
        return
    runs: dict[int, list[ShardedTensor]] = {}
    before, total = 0, sum(shard.data.nbytes for shard in shards) + 1
    for shard in shards:
        runs.setdefault((before + shard.data.nbytes // 2) * ranks // total, []).append(shard)
        before += shard.data.nbytes
    yield from (Share(run, group, owner) for owner, run in runs.items())
