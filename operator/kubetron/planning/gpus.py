"""The GPU models that a recipe can name."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

PRODUCT_LABEL = "nvidia.com/gpu.product"
MEMORY_LABEL = "nvidia.com/gpu.memory"
COUNT_LABEL = "nvidia.com/gpu.count"
ASSUMED = "H100"


@dataclass(frozen=True)
class Rates:
    """From the data sheets of the SXM part and its reference system. Links count one direction."""

    tflops: float
    """Dense, in bf16 or fp16. FP8 has twice as many."""
    fp32_tflops: float
    multiprocessors: int
    memory_gb_s: float
    nvlink_gb_s: float
    network_gb_s: float
    """Of each GPU's own network card."""
    rack_gpus: int = 0
    """The GPUs that NVLink joins across nodes; 0 where it ends with the node."""


@dataclass(frozen=True)
class Gpu:
    products: tuple[str, ...]
    """Its values of PRODUCT_LABEL."""
    mib: int
    """The memory of the first of them, as nvidia-smi and MEMORY_LABEL give it."""
    rates: Rates
    is_blackwell: bool = False


GPUS = {
    "A100": Gpu(
        ("NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-80GB-PCIe", "NVIDIA-A100-PCIE-40GB"),
        81_920,
        Rates(312, 19.5, 108, 2039, 300, 25),
    ),
    "H100": Gpu(
        ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"),
        81_559,
        Rates(989, 67, 132, 3350, 450, 50),
    ),
    "H200": Gpu(("NVIDIA-H200", "NVIDIA-H200-NVL"), 143_771, Rates(989, 67, 132, 4800, 450, 50)),
    "B200": Gpu(("NVIDIA-B200",), 183_359, Rates(2250, 75, 148, 7700, 900, 50), is_blackwell=True),
    "GB200": Gpu(("NVIDIA-GB200",), 189_471, Rates(2500, 80, 152, 8000, 900, 50, 72), is_blackwell=True),
    "GB300": Gpu(("NVIDIA-GB300",), 284_208, Rates(2500, 80, 152, 8000, 900, 100, 72), is_blackwell=True),
}
# The products whose memory is not their model's usual one.
OTHER_MIB = {"NVIDIA-A100-SXM4-40GB": 40_960, "NVIDIA-A100-PCIE-40GB": 40_960, "NVIDIA-H100-NVL": 95_830}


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


def labelled_model(device: str, labels_of_nodes: Iterable[Mapping[str, str]]) -> str | None:
    """The model that the recipe names, or else the one that most of these nodes have."""
    if device in GPUS:
        return device
    names = {product: name for name, gpu in GPUS.items() for product in gpu.products}
    found = Counter(names.get(labels.get(PRODUCT_LABEL, "")) for labels in labels_of_nodes)
    return max(sorted(filter(None, found)), key=found.__getitem__, default=None)
