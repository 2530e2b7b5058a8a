"""Keeps a worker on the cores nearest to its GPU."""

import os
from contextlib import suppress

import torch
from torch.numa import binding

MIN_CORES_A_WORKER = 2  # a container may have been given most of its cores on another socket


def bind_near(device: torch.device) -> None:
    """torch's own entry point asks for numactl, which it does not use here and which images lack."""
    if device.type != "cuda":
        return
    options = binding.NumaOptions(affinity_mode=binding.AffinityMode.NODE)
    # It is only a speed-up, and virtual machines often hide their topology.
    with suppress(OSError, RuntimeError, ValueError, AttributeError):
        cores = binding._get_logical_cpus_to_bind_to(gpu_index=device.index, numa_options=options)
        if len(cores) >= MIN_CORES_A_WORKER * int(os.environ["LOCAL_WORLD_SIZE"]):
            binding._bind_all_threads_in_current_process_to_logical_cpus(logical_cpu_indices=cores)
