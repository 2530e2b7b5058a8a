"""torch's many-tensor kernels for the update, where the image has neither Transformer Engine nor Apex."""

import torch
from megatron.core.optimizer import MegatronOptimizer, clip_grads
from megatron.core.utils import local_multi_tensor_l2_norm
from torch import Tensor


def fuse_update(parts: list[MegatronOptimizer]) -> None:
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
