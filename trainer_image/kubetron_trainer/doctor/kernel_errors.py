"""Compares each of the torch kernels, as a real model has it, with its formula in float64 on the host.

Comparing runs with each other cannot show a kernel that is wrong in all of them, nor say which it is.
"""

import math
from collections.abc import Callable

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.kernels.cross_entropy import UnpaddedLoss
from kubetron_trainer.kernels.select import choose_kernels
from kubetron_trainer.training.engine import Engine

type Formula = Callable[..., Tensor]

BATCH = 2
NOT_FINITE = 1e9  # JSON has no NaN


def measure(recipe: Recipe, device: torch.device) -> dict[str, float]:
    """The error of each kernel. The recipe is in fp32, with only data parallelism."""
    kernels, recipe = choose_kernels(recipe, print)
    (chunk,) = Engine(recipe, kernels, device).chunks
    model, layer = _first(chunk, UnpaddedLoss), _first(chunk, TransformerLayer)
    config, attention, mlp = layer.config, layer.self_attention, layer.mlp
    length, width, vocabulary = recipe.training.sequence_length, config.kv_channels, model.unpadded_vocab_size
    hidden = (length, BATCH, config.hidden_size)
    queries = (length, BATCH, config.num_attention_heads, width)
    keys = (length, BATCH, config.num_query_groups, width)
    angles = torch.linspace(0, 9, length * width // 2).view(length, 1, 1, -1).repeat(1, 1, 1, 2)
    labels = torch.arange(BATCH * length).view(BATCH, length) % vocabulary
    cases: dict[str, tuple[Formula, Formula, list[tuple[int, ...]]]] = {
        "matrix product": (
            lambda x: attention.linear_proj(x)[0],
            lambda x: _linear(attention.linear_proj, x),
            [hidden],
        ),
        "norm": (
            layer.input_layernorm,
            lambda x: x / (x.square().mean(-1, keepdim=True) + config.layernorm_epsilon).sqrt(),
            [hidden],
        ),
        "rotary positions": (
            lambda *both: torch.cat(attention.rotate(*both, angles.to(device)), dim=2),
            lambda *both: _rotated(torch.cat(both, dim=2), angles.double()),
            [queries, keys],
        ),
        "attention": (
            lambda *heads: attention.core_attention(*heads, None),
            _attended,
            [queries, keys, keys],
        ),
        "SwiGLU": (
            lambda x: mlp(x)[0],
            lambda x: _linear(mlp.linear_fc2, _gated(_linear(mlp.linear_fc1, x))),
            [hidden],
        ),
        "cross entropy": (
            lambda x: model.compute_language_model_loss(labels.to(device), x.clone()),
            lambda x: x.exp().sum(-1).log().T - x.gather(2, labels.T[..., None])[..., 0].T,
            [(length, BATCH, vocabulary)],
        ),
    }
    return {name: _error(*case, device) for name, case in cases.items()}


def _first[T](model: nn.Module, kind: type[T]) -> T:
    return next(module for module in model.modules() if isinstance(module, kind))


def _error(kernel: Formula, formula: Formula, shapes: list[tuple[int, ...]], device: torch.device) -> float:
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    found = _with_gradients(kernel, [each.to(device) for each in inputs])
    right = _with_gradients(formula, [each.double() for each in inputs])
    errors = [(a.cpu() - b).abs().max() / b.abs().max() for a, b in zip(found, right, strict=True)]
    return torch.stack(errors).max().nan_to_num(NOT_FINITE, NOT_FINITE).item()


def _with_gradients(function: Formula, inputs: list[Tensor]) -> list[Tensor]:
    inputs = [each.clone().requires_grad_() for each in inputs]
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output.detach().clone(), *torch.autograd.grad(output, inputs, weights)]


def _linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    return inputs @ module.weight.detach().cpu().double().T


def _gated(both: Tensor) -> Tensor:
    gate, value = both.chunk(2, dim=-1)
    return gate / (1 + (-gate).exp()) * value


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return heads * angles.cos() + torch.cat([-second, first], dim=-1) * angles.sin()


def _attended(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = (each.repeat_interleave(query.size(2) // each.size(2), dim=2) for each in (key, value))
    weights = (torch.einsum("qbhd,kbhd->bhqk", query, key) / math.sqrt(query.size(3))).exp().tril()
    return torch.einsum("bhqk,kbhd->qbhd", weights / weights.sum(-1, keepdim=True), value).flatten(2)
