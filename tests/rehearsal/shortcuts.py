"""What makes a step at full size cheap: work that only repeats earlier work is left out.

Megatron's schedule still runs over every micro-batch, and every layer still runs once in each direction.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from unittest.mock import patch

import torch
from megatron.core.pipeline_parallel import combined_1f1b, schedules
from megatron.core.pipeline_parallel.combined_1f1b import combined_forward_backward_step
from megatron.core.pipeline_parallel.schedules import backward_step, forward_step
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.utils import unwrap_model

PIPELINE_HOOKS = ("pre_forward", "pre_backward", "post_forward", "post_backward")


@contextmanager
def one_pass_a_chunk(trace):
    """Runs a chunk's first forward pass of a step, and its last backward pass. Others give only a shape.

    Those two gather the weights and reduce the gradients, and make every other call that the rest would.
    """
    passes = _Passes(trace)
    with (
        patch.multiple(schedules, forward_step=passes.forward_step, backward_step=passes.backward_step),
        patch.object(combined_1f1b, "combined_forward_backward_step", passes.combined_step),
    ):
        yield


@dataclass
class _Pass:
    """A chunk's forward pass, which waits for its backward pass."""

    input: object
    output: torch.Tensor
    tokens: torch.Tensor
    micro_batches_left: int


class _Passes:
    """Stands in for the functions through which Megatron's schedules run a micro-batch."""

    def __init__(self, trace):
        self._trace, self._waiting = trace, {}

    def forward_step(self, step, data, chunk, micro_batches, given, *args, **kwargs):
        run = partial(forward_step, step, data, chunk, micro_batches, given, *args, **kwargs)
        return self._forward(chunk, micro_batches, given, run)

    def backward_step(self, given, output, gradient, config):
        def run(real):
            schedules.deallocate_output_tensor(real.output, config.deallocate_pipeline_outputs)
            return backward_step(real.input, real.output, gradient, config)

        return self._backward(given, output, run)

    def combined_step(self, step, data, f_chunk, micro_batches, f_input, losses, b_chunk, *args, **options):
        """One micro-batch's forward pass beside another's backward pass, where experts' traffic overlaps."""
        b_input, b_output, b_gradient, config = args
        hooks = {name: options.pop(name, None) or (lambda *_: None) for name in PIPELINE_HOOKS}
        f_stage, b_stage = (chunk and unwrap_model(chunk).vp_stage for chunk in (f_chunk, b_chunk))
        output = tokens = gradient = None

        def run(chunk, *backward):
            forward = step, data, chunk, micro_batches, f_input, losses
            return combined_forward_backward_step(*forward, *backward, config, **options)

        if f_chunk:
            hooks["pre_forward"](f_stage)
        if b_chunk:
            hooks["pre_backward"](b_stage)
        if f_chunk:
            output, tokens = self._forward(
                f_chunk, micro_batches, f_input, lambda: run(f_chunk, *[None] * 4)[:2]
            )
            hooks["post_forward"](output, f_stage)
        if b_chunk:
            gradient = self._backward(
                b_input, b_output, lambda real: run(None, b_chunk, real.input, real.output, b_gradient)[2]
            )
            hooks["post_backward"](gradient, b_stage)
        return output, tokens, gradient

    def _forward(self, chunk, micro_batches, given, run):
        key = chunk, chunk.training
        if key not in self._waiting:
            output, tokens = self._within_the_stage(run)
            self._waiting[key] = _Pass(given, _only(output), tokens, micro_batches)
        output = torch.empty_like(self._waiting[key].output)
        output.key = key
        return _like(given, output), self._waiting[key].tokens

    def _backward(self, given, output, run):
        key = _only(output).key
        self._waiting[key].micro_batches_left -= 1
        if self._waiting[key].micro_batches_left:
            return _like(given, None if _only(given) is None else torch.empty_like(_only(given)))
        return self._within_the_stage(partial(run, self._waiting.pop(key)))

    def _within_the_stage(self, run):
        first, result = len(self._trace.calls), run()
        for call in self._trace.calls[first:]:
            assert call.group.stages == (self._trace.stage,), f"no pass can be left out that makes {call}"
        return result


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
        patch.object(
            token_dispatcher, "sort_chunks_by_idxs", lambda rows, *_, probs=None, fused: (rows, probs)
        ),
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
