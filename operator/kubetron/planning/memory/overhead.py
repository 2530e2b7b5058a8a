"""The memory that a GPU needs beyond the tensors: CUDA's, NCCL's, and what the allocator cannot reuse.

NCCL's sizes are others' measurements on NVSwitch nodes, in NVIDIA/nccl's issues 964 and 1685.
"""

from kubetron.parallelism.communicators import communicators
from kubetron.planning.storage import GIB
from kubetron.recipe.schema.spec import Recipe

FRAGMENTATION = 1.03
CUDA_BYTES = 1.25 * GIB  # the driver's own, and the context with its kernels
COMMUNICATOR_BYTES = 0.6 * GIB
# An all-to-all connects each pair of a node's ranks on every channel. Other nodes' ranks share buffers.
ALL_TO_ALL_PEER_BYTES = 0.44 * GIB
NVSWITCH_PEERS = 7


def most_communicators(recipe: Recipe) -> dict[str, int]:
    """Those of the pipeline rank that has the most. The ranks between the two ends are alike."""
    last = recipe.parallelism.pipeline - 1
    return max((communicators(recipe, rank) for rank in sorted({0, last // 2, last})), key=len)


def nccl_bytes(recipe: Recipe) -> float:
    """The buffers of one rank's communicators."""
    sizes = most_communicators(recipe)
    peers = min(sizes.get("expert", 1) - 1, NVSWITCH_PEERS)
    return len(sizes) * COMMUNICATOR_BYTES + max(0, peers * ALL_TO_ALL_PEER_BYTES - COMMUNICATOR_BYTES)


def with_nccl(recipe: Recipe, peak: float) -> float:
    """A peak with NCCL's buffers, to compare with `room_in`."""
    return peak + nccl_bytes(recipe) / FRAGMENTATION


def room_in(capacity: float) -> float:
    """The most that a peak `with_nccl` may be, and draw no warning."""
    return (capacity - CUDA_BYTES) / FRAGMENTATION


def is_close(recipe: Recipe, peak: float, capacity: float) -> bool:
    """Whether that peak leaves too little for CUDA, NCCL and fragmentation."""
    return with_nccl(recipe, peak) > room_in(capacity)
