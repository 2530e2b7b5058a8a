"""What Megatron FSDP needs on the CPU, beyond cpu.py."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh


class _Cpu(str):
    """The CPU as a device, and a number in f"cuda:{...}", which torch would otherwise refuse to parse."""

    def __format__(self, specification: str) -> str:
        return "0"


def adapt_torch() -> None:
    from_group = DeviceMesh.from_group

    def on_cpu(group: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
        return from_group(group, "cpu", *args, **kwargs)

    DeviceMesh.from_group = staticmethod(on_cpu)  # type: ignore[method-assign]
    torch.cuda.current_device = lambda: _Cpu("cpu")  # type: ignore[assignment,return-value]
