"""The GPU models that a recipe can name, and which of them a run may get.

Speed and layout are planned for the likeliest GPU. A recipe is refused only if it cannot fit the largest.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from kubetron.planning.gpu_labels import product_of
from kubetron.recipe.pod_template import map_at
from kubetron.recipe.schema.spec import Recipe

MEMORY_LABEL = "nvidia.com/gpu.memory"
COUNT_LABEL = "nvidia.com/gpu.count"
ASSUMED = "H100"
# The products whose memory is not their model's usual one, or that have no model.
OTHER_MIB = {
    "NVIDIA-A100-SXM4-40GB": 40_960,
    "NVIDIA-A100-PCIE-40GB": 40_960,
    "NVIDIA-H100-NVL": 95_830,
    "Tesla-T4": 15_360,
    "NVIDIA-A10G": 23_028,
    "NVIDIA-L4": 23_034,
    "NVIDIA-L40S": 46_068,
}


type NodeLabels = Iterable[Mapping[str, str]]


class _NodeKind(NamedTuple):
    """What a node's labels say of its GPUs; 0 and "" where they say nothing."""

    mib: int
    product: str
    gpus: int


type NodeKinds = Counter[_NodeKind]


class NodeCensus(tuple[Mapping[str, str], ...]):
    """The labels of a cluster's nodes, which are read once for each selector: a plan asks many times."""

    @classmethod
    def of(cls, node_labels: NodeLabels) -> Self:
        return node_labels if isinstance(node_labels, cls) else cls(node_labels)

    def kinds(self, selector: Mapping[str, str]) -> NodeKinds:
        """How many of the nodes that the selector matches are of each kind."""
        key = frozenset(selector.items())
        if key not in self._kinds:
            self._kinds[key] = kinds_of(labels for labels in self if selector.items() <= labels.items())
        return self._kinds[key]

    @cached_property
    def _kinds(self) -> dict[frozenset[tuple[str, str]], NodeKinds]:
        return {}


@dataclass(frozen=True)
class Rates:
    """A GPU's peak rates, from the data sheets of the SXM part and its reference system.

    Links count one direction.
    """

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
    """One GPU model."""

    products: tuple[str, ...]
    """Its names, as GPU Feature Discovery writes them."""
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
MODELS = {product: name for name, gpu in GPUS.items() for product in gpu.products}
_PRODUCT_MIB = {product: GPUS[name].mib for product, name in MODELS.items()} | OTHER_MIB


@dataclass(frozen=True)
class GpuMemory:
    """The memory that a recipe is judged by."""

    name: str
    bytes: int
    is_assumed: bool = False

    def __str__(self) -> str:
        name = f"assumed {self.name}" if self.is_assumed else self.name
        return f"the {name}'s {self.bytes / 2**30:.1f} GiB"


def capacity_of(device: str, gpu_mib: int | None = None) -> GpuMemory:
    """A GPU's memory. `gpu_mib` is what the cluster's nodes say, and overrides the model's usual memory."""
    if gpu_mib:
        return GpuMemory("cluster's GPU", gpu_mib * 2**20)
    name = device if device in GPUS else ASSUMED
    return GpuMemory(name, GPUS[name].mib * 2**20, is_assumed=name != device)


def mib_of(labels: Mapping[str, str]) -> int:
    """The memory of a node's GPUs, by its memory label or else by their product; 0 if neither tells."""
    size = labels.get(MEMORY_LABEL, "")
    return int(size) if size.isdecimal() else _PRODUCT_MIB.get(product_of(labels), 0)


def kinds_of(node_labels: NodeLabels) -> NodeKinds:
    return Counter(
        _NodeKind(mib_of(labels), product_of(labels), _gpu_count(labels)) for labels in node_labels
    )


def labelled_mib(device: str, nodes: NodeKinds) -> int | None:
    """The most memory that a GPU of that kind has on any of these nodes, so that a refusal holds for all."""
    return max((mib for mib, _ in _kinds(device, nodes)), default=None)


def labelled_model(device: str, nodes: NodeKinds) -> str | None:
    """The model that the recipe names, or else the one that most of these nodes have."""
    if device in GPUS:
        return device
    found = Counter[str | None]()
    for kind, count in nodes.items():
        found[MODELS.get(kind.product)] += count
    return max(sorted(filter(None, found)), key=found.__getitem__, default=None)


class PlannedHardware(NamedTuple):
    """The GPU that a run's speed and layout are planned for, with its memory."""

    model: str
    bytes: int
    is_assumed: bool
    """Whether neither the recipe nor a label names the model."""


def likeliest_gpu(recipe: Recipe, node_labels: NodeLabels = ()) -> PlannedHardware:
    """The commonest GPU on the nodes that the run may get.

    It is not the largest, since a layout that only one odd node could hold would wait for ever.
    """
    device, selector = recipe.resources.device, node_selector(recipe)
    selected = _selected(recipe, node_labels)
    kinds = _kinds(device, selected)
    mib, product = max(sorted(kinds), key=kinds.__getitem__, default=(None, ""))
    model = MODELS.get(product) if product else labelled_model(device, selected + kinds_of([selector]))
    capacity = capacity_of(model or device, mib or OTHER_MIB.get(product_of(selector)))
    return PlannedHardware(model or ASSUMED, capacity.bytes, is_assumed=model is None)


def largest_gpu(recipe: Recipe, node_labels: NodeLabels = ()) -> GpuMemory:
    """The most memory that a GPU of the run may have."""
    device, selector = recipe.resources.device, node_selector(recipe)
    if mib := labelled_mib(device, _selected(recipe, node_labels)):
        return capacity_of(device, mib)
    if (product := product_of(selector)) in OTHER_MIB:
        return GpuMemory(product, OTHER_MIB[product] * 2**20)
    return capacity_of(labelled_model(device, kinds_of([selector])) or device)


def smallest_bytes(recipe: Recipe, node_labels: NodeLabels) -> int:
    """The least memory that a GPU of the run may have, or 0 if no label tells."""
    kinds = _kinds(recipe.resources.device, _selected(recipe, node_labels))
    return min((mib for mib, _ in kinds), default=0) * 2**20


def on_model(recipe: Recipe, model: str) -> Recipe:
    """The recipe as if it had named that GPU."""
    return recipe.model_copy(update={"resources": recipe.resources.model_copy(update={"device": model})})


def model_named(name: str) -> str | None:
    """The model with that driver's name, which its product label repeats with hyphens."""
    return MODELS.get(name.replace(" ", "-"))


def node_selector(recipe: Recipe) -> dict[str, str]:
    """The well-formed entries of the pod template's nodeSelector."""
    selector = map_at(recipe.pod_template, "spec", "nodeSelector")
    return {key: value for key, value in selector.items() if isinstance(value, str)}


def _kinds(device: str, nodes: NodeKinds) -> Counter[tuple[int, str]]:
    """The nodes with that device, by memory and product."""
    found = Counter[tuple[int, str]]()
    for (mib, product, _), count in nodes.items():
        if mib and (device not in GPUS or MODELS.get(product) == device):
            found[mib, product] += count
    return found


def _selected(recipe: Recipe, node_labels: NodeLabels) -> NodeKinds:
    """The nodes that the selector matches, less those with too few GPUs for one pod.

    If all have too few, as when GPUs are shared, none is left out.
    """
    selected, wanted = (
        NodeCensus.of(node_labels).kinds(node_selector(recipe)),
        recipe.resources.devices_per_node,
    )
    roomy = Counter({kind: count for kind, count in selected.items() if not 0 < kind.gpus < wanted})
    return roomy if any(kind.gpus for kind in roomy) else selected


def _gpu_count(labels: Mapping[str, str]) -> int:
    count = labels.get(COUNT_LABEL, "")
    return int(count) if count.isdecimal() else 0
