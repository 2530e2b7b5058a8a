"""The variables that workers get by default, in a pod and under `kubetron run` alike."""

from kubetron.planning.hardware import GPUS
from kubetron.recipe.schema.spec import Recipe


def default_variables(recipe: Recipe) -> dict[str, str]:
    # Each worker would otherwise start a thread for every core of the node.
    variables = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    if not recipe.resources.on_gpu:
        return variables
    variables |= {
        "NCCL_DEBUG": "WARN",
        "NCCL_NVLS_ENABLE": "0",  # its buffers cost memory that the presets need
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",  # a failed collective ends the worker and does not hang it
    }
    gpu = GPUS.get(recipe.resources.device)
    sizes = recipe.parallelism
    wants_many_queues = sizes.fsdp or (gpu is not None and gpu.is_blackwell)
    if max(sizes.tensor, sizes.context) > 1 and not wants_many_queues:
        # Before Blackwell, Megatron overlaps communication with computation by the order of one queue.
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    return variables
