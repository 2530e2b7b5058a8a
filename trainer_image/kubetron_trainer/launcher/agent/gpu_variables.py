"""The variables with which NVIDIA's tuned recipes run CUDA, NCCL and Transformer Engine.

The launcher sets them, and not the pod's manifest, since only the node knows which GPU `device: gpu` got.
"""

import os
import subprocess
from functools import cache

from kubetron.recipe.schema.spec import Recipe

QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
TF32 = "NVIDIA_TF32_OVERRIDE"
BLACKWELL = 10  # the major version of its compute capability


def gpu_variables(recipe: Recipe) -> dict[str, str]:
    """What a worker gets besides the launcher's own environment, whose values stand."""
    if not recipe.resources.on_gpu:
        return {}
    variables = _for_the_allocator(recipe) | (_for_traffic(recipe) if recipe.resources.devices > 1 else {})
    if recipe.training.precision == "fp32":  # NVIDIA's image and Transformer Engine would multiply in TF32
        variables[TF32] = os.environ.get(TF32, "0")
    return variables


def _for_the_allocator(recipe: Recipe) -> dict[str, str]:
    """Segments that grow leave few gaps. NCCL cannot register them, so `nccl_ub` does without."""
    is_chosen = ALLOCATOR in os.environ or "PYTORCH_ALLOC_CONF" in os.environ
    return {} if is_chosen or recipe.megatron.ddp.get("nccl_ub") else {ALLOCATOR: "expandable_segments:True"}


def _for_traffic(recipe: Recipe) -> dict[str, str]:
    variables = {
        "TORCH_NCCL_HIGH_PRIORITY": "1",
        # A norm would otherwise wait for the multiprocessors that an overlapped collective holds.
        "NVTE_FWD_LAYERNORM_SM_MARGIN": "20",
        "NVTE_BWD_LAYERNORM_SM_MARGIN": "20",
    }
    if recipe.parallelism.pipeline > 1 and recipe.parallelism.expert == 1:  # all-to-alls keep NCCL's size
        variables["NCCL_P2P_NET_CHUNKSIZE"] = str(2 * 2**20)
    variables = {name: value for name, value in variables.items() if name not in os.environ}
    if not _has_chosen_queues(recipe) and (recipe.communication.expert_overlap or _is_blackwell()):
        variables[QUEUES] = "32"
    return variables


def _has_chosen_queues(recipe: Recipe) -> bool:
    """Whether the number of queues is the user's. A 1 that the recipe does not name is the manifest's."""
    is_named = QUEUES in repr(recipe.pod_template) or any(variable.name == QUEUES for variable in recipe.env)
    return is_named or os.environ.get(QUEUES, "1") != "1"


@cache
def _is_blackwell() -> bool:
    """Asks nvidia-smi, because CUDA reads the number of queues as it starts."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader", "--id=0"]
    try:
        return float(subprocess.run(command, capture_output=True, check=True, timeout=10).stdout) >= BLACKWELL
    except (OSError, subprocess.SubprocessError, ValueError):
        return False  # if there is no GPU, the worker says so
