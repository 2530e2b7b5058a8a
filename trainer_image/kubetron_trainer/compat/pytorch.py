"""The private functions and attributes of torch that a worker needs on any device."""

from inspect import signature

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.numa import binding


def local_tensor(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a `DTensor`, outside autograd, or any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def numa_cores(gpu_index: int) -> set[int]:
    """Returns the cores that this process may use on a GPU's NUMA node.

    torch's public entry point asks for numactl, which it does not use here and which images lack.
    """
    options = binding.NumaOptions(affinity_mode=binding.AffinityMode.NODE)
    find = binding._get_logical_cpus_to_bind_to
    index = "gpu_index" if "gpu_index" in signature(find).parameters else "device_index"  # after torch 2.13
    return find(**{index: gpu_index}, numa_options=options)


def bind_all_threads(cores: set[int]) -> None:
    binding._bind_all_threads_in_current_process_to_logical_cpus(logical_cpu_indices=cores)


def flight_recorder_trace() -> bytes:
    """Returns torch's record of this rank's latest collectives, pickled as `torchfrtrace` reads it."""
    dump = getattr(c10d, "_dump_nccl_trace" if dist.get_backend() == "nccl" else "_dump_fr_trace")
    trace: bytes = dump(includeStackTraces=False)
    return trace
