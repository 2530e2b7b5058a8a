"""The efficiencies and overheads that data sheets do not give.

benchmarks/fit_time.py fits them to published runs, and writes fitted.json.
"""

import json
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

SHARED = "all"
SAME_CHIP = {"H200": "H100"}


@dataclass(frozen=True)
class Constants:
    """The fitted constants of one GPU model.

    Efficiencies are shares of the data sheet's rate. The defaults are where the fit starts from.
    """

    product_efficiency: float = 0.72
    """Of a large matrix product in 16 bits, at the clock that the GPU sustains."""
    fp8_efficiency: float = 0.66
    """The same in FP8."""
    attention_efficiency: float = 0.55
    """Of fused attention over a long sequence."""
    memory_efficiency: float = 0.75
    nvlink_efficiency: float = 0.75
    network_efficiency: float = 0.8
    block_scaling_efficiency: float = 0.93
    """Of an FP8 product with a scale for each block, against one with a scale for each tensor."""
    overlap_cost: float = 0.3
    """The share of its own time by which a collective slows the kernels that it runs beside."""
    tensor_overlap_cost: float = 0.3
    """The same for tensor-parallel traffic, whose overlap also cuts the products into pieces."""
    collective_seconds: float = 25e-6
    """What a collective takes to start and to reach its rate."""
    launch_seconds: float = 40e-6
    """What the host spends on a kernel, Python included."""
    speed_spread: float = 0.01
    """The relative standard deviation of GPUs' speeds. A step waits for the slowest."""
    expert_seconds: float = 10e-6
    """What the host spends on each expert's kernel in a grouped layer, which starts them from C++."""
    dispatch_efficiency: float = 0.7
    """Of the network under DeepEP, whose kernels drive the cards themselves."""
    routing_seconds: float = 500e-6
    """How long the GPU idles in a layer while the host waits for its experts' token counts."""


def constants_from(fitted: dict[str, dict[str, float]], gpu: str) -> Constants:
    """A fit's constants for that GPU: its own, over those that all share."""
    return Constants(**fitted[SHARED] | fitted.get(SAME_CHIP.get(gpu, gpu), {}))


@cache
def constants_of(gpu: str) -> Constants:
    """The constants in fitted.json for that GPU."""
    return constants_from(json.loads(files(__package__).joinpath("fitted.json").read_bytes()), gpu)
