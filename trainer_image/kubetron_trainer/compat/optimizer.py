"""The internals of Megatron's optimizers: the kernels of an update, and the range that a rank updates."""

import torch
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer, clip_grads
from megatron.core.utils import local_multi_tensor_l2_norm
from torch import Tensor


def range_start(optimizer: DistributedOptimizer, parameter: Tensor) -> int:
    """Returns where, in the flattened parameter, the range that this rank updates begins."""
    start: int = optimizer._get_model_param_range_map(parameter)["param"].start
    return start


def fuse_update(parts: list[MegatronOptimizer]) -> None:
    """Takes torch's many-tensor kernels, where the image has neither Transformer Engine nor Apex."""
    # Megatron's stand-ins wait for the device once a tensor, and copy each gradient to scale it.
    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _norm, _scale
    for adam in (part.optimizer for part in parts if isinstance(part.optimizer, torch.optim.Adam)):
        for group in adam.param_groups:
            group["fused"] = True  # unfused, it needs room for a third moment


def _norm(_chunk: int, _flag: Tensor, lists: list[list[Tensor]], _per_tensor: bool) -> tuple[Tensor, None]:
    norms = torch._foreach_norm(lists[0], dtype=torch.float32)
    return torch.stack(norms).norm().reshape(1), None


def _scale(_chunk: int, _flag: Tensor, lists: list[list[Tensor]], factor: float) -> None:
    """Megatron passes the same list as the source and as the destination."""
    if lists[0]:
        torch._foreach_mul_(lists[0], factor)
