"""The GPU models that a recipe can name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

PRODUCT_LABEL = "nvidia.com/gpu.product"
MEMORY_LABEL = "nvidia.com/gpu.memory"
ASSUMED = "H100"


@dataclass(frozen=True)
class Gpu:
    products: tuple[str, ...]
    """Its values of PRODUCT_LABEL."""
    mib: int
    """The memory of the first of them, as nvidia-smi and MEMORY_LABEL give it."""
    is_blackwell: bool = False


GPUS = {
    "A100": Gpu(
        ("NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-80GB-PCIe", "NVIDIA-A100-PCIE-40GB"),
        81_920,
    ),
    "H100": Gpu(("NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"), 81_559),
    "H200": Gpu(("NVIDIA-H200", "NVIDIA-H200-NVL"), 143_771),
    "B200": Gpu(("NVIDIA-B200",), 183_359, is_blackwell=True),
    "GB200": Gpu(("NVIDIA-GB200",), 189_471, is_blackwell=True),
    "GB300": Gpu(("NVIDIA-GB300",), 284_208, is_blackwell=True),
}


@dataclass(frozen=True)
class Capacity:
    """The memory that a recipe is judged by."""

    name: str
    bytes: int
    is_assumed: bool = False

    def __str__(self) -> str:
        return f"the {'assumed ' * self.is_assumed}{self.name}'s {self.bytes / 2**30:.1f} GiB"


def capacity_of(device: str, gpu_mib: int | None = None) -> Capacity:
    """`gpu_mib` is what the cluster's nodes say, which counts before a model's usual memory."""
    if gpu_mib:
        return Capacity("cluster's GPU", gpu_mib * 2**20)
    name = device if device in GPUS else ASSUMED
    return Capacity(name, GPUS[name].mib * 2**20, is_assumed=name != device)


def labelled_mib(device: str, labels_of_nodes: Iterable[Mapping[str, str]]) -> int | None:
    """The most memory that a GPU of that kind has on any of these nodes, so that a refusal holds for all."""
    gpu = GPUS.get(device)
    sizes = [
        labels.get(MEMORY_LABEL, "")
        for labels in labels_of_nodes
        if gpu is None or labels.get(PRODUCT_LABEL) in gpu.products
    ]
    return max((int(size) for size in sizes if size.isdecimal()), default=None)
