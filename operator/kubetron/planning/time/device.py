"""What single kernels cost on one GPU, and how their costs combine."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from math import ceil
from operator import add, attrgetter

from kubetron.parallelism.traffic import MessageSizes
from kubetron.planning.hardware import Rates
from kubetron.planning.memory.shapes import FP32, Shapes
from kubetron.planning.time.constants import Constants
from kubetron.planning.time.network import Network, NetworkPlacement
from kubetron.recipe.schema.spec import Recipe

PARTS = ("products", "attention", "memory", "recompute", "tensor", "context", "expert", "host")

_SECONDS: "attrgetter[tuple[float, ...]]" = attrgetter(*PARTS)

TILE_ROWS, TILE_COLUMNS = 128, 256
KERNEL_SECONDS = 3e-6  # to start and drain, however little it does
GRAPH_LAUNCHES = 4  # in each pass, the copy of its inputs and its replay
# Bytes that a cast to FP8 moves for each number: it writes the tensor and its transpose, and may first have
# to read it for its largest value.
CAST_BYTES = {"delayed": 4, "tensorwise": 6, "blockwise": 4, "mxfp8": 4}


@dataclass(slots=True)
class Work:
    """What consecutive modules cost one micro-batch on one device.

    The fields in PARTS are seconds, of both passes, and follow one another.
    """

    products: float = 0
    attention: float = 0
    memory: float = 0
    recompute: float = 0
    tensor: float = 0
    context: float = 0
    expert: float = 0
    host: float = 0
    forward: float = 0
    """The forward pass's share of those seconds."""
    launches: float = 0
    """Kernels that the host starts."""
    trained: float = 0
    """The trained parameters, apart from those of routed experts."""
    trained_routed: float = 0
    held: float = 0
    """The same, with the frozen ones."""
    held_routed: float = 0

    @property
    def seconds(self) -> float:
        return sum(_SECONDS(self))

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(add, _VALUES(self), _VALUES(other)))

    def __mul__(self, times: float) -> "Work":
        return Work(*[value * times for value in _VALUES(self)])

    def recomputed(self, is_on: bool = True) -> "Work":
        """With the forward pass run again: its time, its traffic and its third of the kernels."""
        return self + Work(recompute=self.forward, launches=self.launches / 3) if is_on else self


_VALUES: "attrgetter[tuple[float, ...]]" = attrgetter(*(field.name for field in fields(Work)))

type WorkCache = dict[Hashable, Work]
"""The costs of blocks. Recipes that differ only in their layout can share one."""


class DeviceCosts(Shapes):
    """The cost model of one rank's GPU and its links, at the sizes of that rank's tensors."""

    def __init__(
        self,
        recipe: Recipe,
        rates: Rates,
        constants: Constants,
        placement: NetworkPlacement | None,
        work_cache: WorkCache | None = None,
    ) -> None:
        super().__init__(recipe)
        sizes, modules = self.sizes, recipe.training.recompute.modules or ()
        self._work_cache = {} if work_cache is None else work_cache
        self._key = (self.tokens, sizes.tensor, sizes.sequence, sizes.context, *modules)
        self.rates, self.constants = rates, constants
        self.network, self.messages = Network(recipe, rates, constants, placement), MessageSizes.of(recipe)
        self.passthrough = recipe.megatron.transformer
        self.peak = 1e12 * (rates.fp32_tflops if self.width == FP32 else rates.tflops)
        self.bandwidth = rates.memory_gb_s * 1e9 * constants.memory_efficiency
        # No recipe may ask for CUDA graphs. They are priced because published runs have them.
        self.is_one_graph = self.passthrough.get("cuda_graph_impl") == "full_iteration"
        self.is_frozen = recipe.peft.is_on
        scaling = recipe.training.fp8.scaling
        self.cast_bytes = CAST_BYTES[scaling] * self.is_fp8
        by_blocks = constants.block_scaling_efficiency if scaling in ("blockwise", "mxfp8") else 1
        self._fp8_rate = 2 * self.peak * constants.fp8_efficiency * by_blocks

    def once(self, block: Callable[["DeviceCosts"], Work], *sizes: int) -> Work:
        """Costs a block that no pipeline changes, or takes it from the cache.

        `sizes` are those that it depends on, besides TP and CP.
        """
        if (key := (block, sizes, self._key)) not in self._work_cache:
            self._work_cache[key] = block(self)
        return self._work_cache[key]

    def launched(self, work: Work, module: str) -> Work:
        """A module's work. If a CUDA graph holds it, the host starts that once in each pass."""
        is_graph = module in self.passthrough.get("cuda_graph_modules", ())
        return replace(work, launches=GRAPH_LAUNCHES) if is_graph else work

    def moving(self, forward: float, backward: float, kernels: float = 1) -> Work:
        """Kernels that only read and write, so many bytes in each pass."""
        ahead = forward / self.bandwidth + kernels * KERNEL_SECONDS
        back = backward / self.bandwidth + kernels * KERNEL_SECONDS
        return Work(memory=ahead + back, forward=ahead, launches=2 * kernels)

    def pointwise(self, elements: float, forward: float, backward: float, kernels: float = 1) -> Work:
        """Such kernels, with `forward` and `backward` as reads and writes of a tensor of `elements`."""
        size = elements * self.width
        return self.moving(size * forward, size * backward, kernels)

    def product(
        self,
        rows: float,
        columns: float,
        depth: float,
        count: float = 1,
        *,
        fp8: bool = False,
        writes: float = 0,
    ) -> float:
        """Seconds for `count` products in one kernel. `writes` is the bytes moved for each result."""
        rate = self._fp8_rate if fp8 else self.peak * self.constants.product_efficiency
        # Tiles are whole, and on average the last wave of them leaves half of the multiprocessors idle.
        area = count * _padded(rows) * _padded(columns)
        area += self.rates.multiprocessors * TILE_ROWS * TILE_COLUMNS / 2 * min(1, area / 2**22) ** 0.5
        reading = count * (rows + columns) * depth * (1 if fp8 else self.width) / self.bandwidth
        writing = count * rows * columns * (writes or self.width) / self.bandwidth
        # While one tile is written, others are multiplied.
        return max(2 * area * depth / rate, reading + writing) + KERNEL_SECONDS

    def matrix(
        self, rows: float, inputs: float, outputs: float, count: float = 1, *, fp8: bool, is_trained: bool
    ) -> Work:
        """A linear layer: its product, that for its input's gradient, and that for its weight's."""
        forward = self.product(rows, outputs, inputs, count, fp8=fp8)
        backward = self.product(rows, inputs, outputs, count, fp8=fp8)
        weights = count * inputs * outputs
        work = Work(products=forward + backward, forward=forward, launches=2, held=weights)
        if is_trained:
            sums = 2 * self.messages.gradient_width
            writes = sums if self.fuses_weight_gradients else self.width
            work.products += self.product(inputs, outputs, rows, count, fp8=fp8, writes=writes)
            work.launches, work.trained = 3, weights
            if not self.fuses_weight_gradients:
                work += self.moving(0, weights * (self.width + sums), 0.5)
        return work

    def overlapped(self, traffic: float, beside: float, cost: float | None = None) -> float:
        """What traffic adds to the seconds of the kernels that it runs beside."""
        return max(traffic * (cost or self.constants.overlap_cost), traffic - beside)


def _padded(size: float) -> float:
    """Kernels come with tiles down to half the usual height."""
    return ceil(size / (TILE_ROWS / 2)) * TILE_ROWS / 2
