"""What makes a step at full size cheap: work that only repeats earlier work is left out.

Megatron's schedule still runs over every micro-batch, and every layer still runs once in each direction.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.experts import SequentialMLP


@dataclass
class _Pass:
    """A chunk's forward pass, which waits for its backward pass."""

    input: object
    output: torch.Tensor
    tokens: torch.Tensor
    micro_batches_left: int


@contextmanager
def one_pass_a_chunk(trace):
    """Runs a chunk's first forward pass of a step, and its last backward pass. Others give only a shape.

    Those two gather the weights and reduce the gradients, and make every other call that the rest would.
    """
    forward_step, backward_step, passes = schedules.forward_step, schedules.backward_step, {}

    @contextmanager
    def within_the_stage():
        first = len(trace.calls)
        yield
        crossing = [call for call in trace.calls[first:] if call.group.stages != (trace.stage,)]
        assert not crossing, f"a pass that calls other stages cannot be left out: {crossing[0]}"

    def forward(step, data, chunk, micro_batches, given, *args, **kwargs):
        key = chunk, chunk.training
        if key not in passes:
            with within_the_stage():
                output, tokens = forward_step(step, data, chunk, micro_batches, given, *args, **kwargs)
            passes[key] = _Pass(given, _only(output), tokens, micro_batches)
        output = torch.empty_like(passes[key].output)
        output.key = key
        return _like(given, output), passes[key].tokens

    def backward(given, output, gradient, config):
        key = _only(output).key
        real = passes[key]
        real.micro_batches_left -= 1
        if real.micro_batches_left:
            return _like(given, None if _only(given) is None else torch.empty_like(_only(given)))
        del passes[key]
        schedules.deallocate_output_tensor(real.output, config.deallocate_pipeline_outputs)
        with within_the_stage():
            return backward_step(real.input, real.output, gradient, config)

    with patch.object(schedules, "forward_step", forward), patch.object(schedules, "backward_step", backward):
        yield


def _only(tensors):
    """One of Megatron's schedules passes lists of one tensor."""
    return tensors[0] if isinstance(tensors, list) else tensors


def _like(tensors, tensor):
    return [tensor] if isinstance(tensors, list) else tensor


@contextmanager
def even_routing():
    """Gives every expert as many tokens. A rank's first expert computes for all of its experts."""
    dispatcher = token_dispatcher.MoEAlltoAllTokenDispatcher
    count, gather = dispatcher.preprocess, token_dispatcher.gather_from_sequence_parallel_region

    def preprocess(self, routing_map):
        return count(self, _even_map(*routing_map.shape, self.config.moe_router_topk))

    def gather_counts(mine, group, **options):
        gathered = gather(mine.to("meta"), group=group, **options)
        return gathered if mine.is_meta else mine.repeat(group.size())

    with (
        patch.object(dispatcher, "preprocess", preprocess),
        patch.object(token_dispatcher, "gather_from_sequence_parallel_region", gather_counts),
        patch.object(token_dispatcher, "sort_chunks_by_idxs", lambda rows, *_, probs=None, fused: (rows, probs)),
        patch.object(SequentialMLP, "forward", _first_expert),
    ):
        yield


@cache
def _even_map(tokens, experts, top_k):
    assert tokens * top_k % experts == 0, f"{tokens} tokens cannot be routed evenly"
    chosen = torch.arange(tokens * top_k).view(tokens, top_k) % experts
    return torch.zeros(tokens, experts, dtype=torch.bool).scatter_(1, chosen, True)


def _first_expert(self, states, tokens_per_expert, probs):
    """The others' hooks still gather their weights, and their gradients still count as ready."""
    first, *others = self.local_experts
    assert tokens_per_expert.sum() == len(states)
    output, _ = first(states, probs)
    modules = [module for expert in others for module in expert.modules()]
    for module in modules:
        for hook in module._forward_pre_hooks.values():
            hook(module, ())
    weights = [weight for module in modules for weight in module.parameters(recurse=False)]
    return _WithGradients.apply(output, *weights), None


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, *weights):
        ctx.weights = weights
        return output.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, *(torch.empty_like(each) if each.requires_grad else None for each in ctx.weights)
