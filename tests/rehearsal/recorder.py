"""Records the calls that a rank makes on its process groups."""

from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import cycle, islice
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.rehearsal.matching import Collective, Exchange, Group, Trace, Transfer, Wait

# All that torch.distributed's functions call on a group, whatever name they were imported by.
COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "gather", "scatter"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("alltoall", "all_to_all_single"),
)


class Recorder:
    """Stands in for NCCL on one rank."""

    def __init__(self, grid, rank, heard):
        """`heard` has the objects that the ranks played so far have gathered to all, and gains this one's."""
        self._heard, self._gathers = heard, 0
        self._stage_size = grid.world // grid.pipeline
        self.trace = Trace(rank, rank // self._stage_size, [])
        self._groups = {}
        self._exchanges = 0

    @contextmanager
    def recording(self):
        methods = {name: self._collective(name) for name in COLLECTIVES}
        methods["send"] = lambda group, tensors, peer, _: self._exchange(group, [(True, *tensors, peer)])
        methods["recv"] = lambda group, tensors, peer, _: self._exchange(group, [(False, *tensors, peer)])
        functions = {
            "batch_isend_irecv": self._batch,
            "all_gather_object": self._all_gather_object,
            "_broadcast_coalesced": self._broadcast_coalesced,
        }
        with ExitStack() as stack:
            for name, method in methods.items():
                stack.enter_context(patch.object(dist.ProcessGroup, name, method))
            for name, function in functions.items():
                stack.enter_context(patch.object(dist, name, function))
            yield

    def _note(self, group, operation, *arguments):
        self.trace.calls.append(Collective(self._group(group), operation, arguments))

    def _collective(self, name):
        def record(group, *args, opts=None):
            *values, options = (*args, opts) if opts else args
            if name in ("gather", "scatter"):  # only the root has the list
                del values[name == "scatter"]
            reduction = [str(options.reduceOp.op)] if hasattr(options, "reduceOp") else []
            root = [options.rootRank] if hasattr(options, "rootRank") else []
            self._note(group, name, *map(_size, values), *reduction, *root)
            return _Work(lambda: None)

        return record

    def _all_gather_object(self, gathered, mine, group=None):
        self._note(group or dist.group.WORLD, "all_gather_object")
        self._gathers += 1
        known = self._heard.setdefault(self._gathers, [])
        known.append(deepcopy(mine))
        gathered[:] = islice(cycle(known), len(gathered))

    def _broadcast_coalesced(self, group, tensors, bucket_bytes, source):
        self._note(group, "broadcast_coalesced", _size(tensors), source)

    def _batch(self, operations):
        parts = [(each.op is dist.isend, each.tensor, each.group_peer) for each in operations]
        return [self._exchange(operations[0].group, parts, is_batch=True)]

    def _exchange(self, group, parts, is_batch=False):
        transfers = []
        for is_send, tensor, peer in parts:
            stage, place = divmod(dist.get_global_rank(group, peer), self._stage_size)
            assert place == self.trace.rank % self._stage_size, "only sends along a pipeline are matched"
            ends = (self.trace.stage, stage) if is_send else (stage, self.trace.stage)
            transfers.append(Transfer(*ends, tuple(tensor.shape), str(tensor.dtype)))
        self.trace.calls.append(Exchange(self._group(group), tuple(transfers), is_batch))
        wait = Wait(self._exchanges)
        self._exchanges += 1
        return _Work(lambda: self.trace.calls.append(wait))

    def _group(self, group):
        if group not in self._groups:
            stages = {rank // self._stage_size for rank in dist.get_process_group_ranks(group)}
            self._groups[group] = Group(group.group_desc, group.size(), tuple(sorted(stages)))
        return self._groups[group]


class _Work:
    def __init__(self, wait):
        self.wait = wait


def _size(value):
    if isinstance(value, torch.Tensor):
        return value.numel(), str(value.dtype)
    return tuple(map(_size, value)) if isinstance(value, list) else value
