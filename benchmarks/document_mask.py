"""Times attention within documents beside plain causal attention, in both passes, on torch's kernels.

python benchmarks/document_mask.py [--device cuda] [--length 4096]
"""

import argparse
import time
from statistics import median
from types import SimpleNamespace

import kubetron_trainer.preload  # noqa: F401  # first, since it adapts torch

# isort: split
import torch
from torch import Tensor, nn

from kubetron_trainer.kernels.attention import CausalAttention
from kubetron_trainer.kernels.documents import DocumentAttention

WIDTH, TURNS = 128, 5


def seconds(attention: nn.Module, inputs: list[Tensor], bounds: Tensor | None) -> float:
    start = time.perf_counter()
    torch.autograd.grad(attention(*inputs, bounds).sum(), inputs)[0].sum().item()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--length", type=int, default=4096)
    arguments = parser.parse_args()
    length, on_gpu = arguments.length, arguments.device == "cuda"
    torch.manual_seed(0)
    torch.set_num_threads(1)
    dtype, heads = (torch.bfloat16, (32, 8, 8)) if on_gpu else (torch.float32, (4, 1, 1))
    inputs = [
        torch.randn(length, 1, count, WIDTH, dtype=dtype, device=arguments.device, requires_grad=True)
        for count in heads
    ]
    config = SimpleNamespace(attention_dropout=0, sequence_parallel=False)
    groups = SimpleNamespace(cp=SimpleNamespace(rank=lambda: 0, size=lambda: 1))
    plain, masked = CausalAttention(config, groups), DocumentAttention(config, groups)
    for documents in (1, 4, 32, 256):
        ratios = []
        for _ in range(1 + TURNS):  # the first warms up
            starts = (torch.randperm(length - 1)[: documents - 1] + 1).sort().values
            bounds = torch.tensor([0, *starts.tolist(), length])
            ratios.append(seconds(masked, inputs, bounds) / seconds(plain, inputs, None))
        print(f"{documents} documents in {length} tokens: {median(ratios[1:]):.2f}x the time with no mask")


if __name__ == "__main__":
    main()
