"""Lets unmodified megatron-core, which assumes CUDA, run on CPU tensors over gloo.

Only torch is patched, and before Megatron is imported, so this module never imports Megatron.
`torch.cuda.is_available()` stays false, so torch never looks for a driver.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device
from torch.distributed.device_mesh import DeviceMesh

CPU = torch.device("cpu")
FACTORIES = ("tensor", "empty", "zeros", "ones", "full", "arange", "rand", "empty_like", "zeros_like")


def adapt_torch() -> None:
    """Patches torch for the rest of this process, so that what asks for CUDA gets the CPU."""
    _make_the_cpu_current()
    _redirect_cuda_literals()
    _share_the_generator()
    _ignore_streams()
    _use_cuda_type_names()
    _accept_tensors_as_split_sizes()
    _put_device_meshes_on_the_cpu()
    _give_gloo_one_thread()
    # Megatron fuses small functions with torch.compile, which here would run a C++ compiler for each.
    _patch(torch, compile=lambda function=None, **_: function or (lambda decorated: decorated))


def _patch(owner: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


class _Cpu(str):
    """The CPU as a device, and a number in FSDP's f"cuda:{...}", which torch would otherwise not parse."""

    def __format__(self, specification: str) -> str:
        return "0"


def _make_the_cpu_current() -> None:
    # A function each: dynamo refuses one object that is listed under two of its rules.
    _patch(
        torch.cuda,
        current_device=lambda: _Cpu("cpu"),
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
    )
    _patch(torch.Tensor, cuda=lambda self, *_, **__: self)


def _redirect_cuda_literals() -> None:
    # Caches the real factories, or `with torch.device("meta")` would no longer know them.
    torch.utils._device._device_constructors()
    _patch(torch, **{name: _on_cpu(getattr(torch, name)) for name in FACTORIES})
    _patch(torch.Tensor, to=_on_cpu(torch.Tensor.to))


def _on_cpu(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> torch.Tensor:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)
        return function(*(CPU if _is_cuda(arg) else arg for arg in args), **kwargs)

    return redirected


def _is_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _share_the_generator() -> None:
    """The CUDA generator is the CPU's, so that Megatron's RNG tracker really forks it."""
    for module in (torch.cuda, torch.cuda.random):
        _patch(
            module,
            get_rng_state=lambda device=None: torch.get_rng_state(),
            set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        )
    once_cuda_starts: Callable[..., None] = torch.cuda._lazy_call

    def call(function: Callable[[], None], **kwargs: Any) -> None:
        """Megatron restores RNG states through this, and CUDA never starts."""
        if function.__module__.startswith("megatron."):
            function()
        else:
            once_cuda_starts(function, **kwargs)

    _patch(
        torch.cuda,
        manual_seed=torch.default_generator.manual_seed,
        default_generators=defaultdict(lambda: torch.default_generator),
        _lazy_call=call,
    )


def _do_nothing(*_: object, **__: object) -> None:
    pass


class _Event:
    __init__ = record = wait = synchronize = _do_nothing

    def query(self) -> bool:
        return True


class _Stream:
    __init__ = wait_stream = wait_event = synchronize = __enter__ = __exit__ = _do_nothing

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


def _ignore_streams() -> None:
    """Work on the CPU is done by the time that a call returns."""
    stream = _Stream()
    _patch(
        torch.cuda,
        Event=_Event,
        Stream=_Stream,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        is_current_stream_capturing=lambda: False,
        stream=lambda stream: nullcontext(),
    )
    _patch(torch.Tensor, record_stream=_do_nothing)


def _use_cuda_type_names() -> None:
    """Megatron's optimizers compare `Tensor.type()` with names such as `torch.cuda.FloatTensor`."""
    real_type = torch.Tensor.type

    def cuda_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.", 1) if isinstance(result, str) else result

    _patch(torch.Tensor, type=cuda_type)


def _accept_tensors_as_split_sizes() -> None:
    """The experts' dispatcher turns its sizes into arrays only while it copies them from a GPU."""
    exchange = dist.all_to_all_single

    def all_to_all_single(*args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if torch.is_tensor(kwargs.get(name)):
                kwargs[name] = kwargs[name].tolist()
        return exchange(*args, **kwargs)

    _patch(dist, all_to_all_single=all_to_all_single)


def _put_device_meshes_on_the_cpu() -> None:
    """Megatron FSDP asks for a mesh of CUDA devices."""
    from_group = DeviceMesh.from_group

    def on_cpu(group: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
        return from_group(group, "cpu", *args, **kwargs)

    _patch(DeviceMesh, from_group=staticmethod(on_cpu))


def _give_gloo_one_thread() -> None:
    """Gives each gloo group one worker thread.

    torch starts two, and both write the name of the last collective with no lock (ProcessGroupGloo::runLoop
    in 2.13). The coalesced ones of FSDP and of overlapped traffic have names long enough to be freed twice.
    """
    gloo: Any = dist.ProcessGroupGloo
    construct = gloo.__init__

    def with_one_thread(self: Any, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        """`new_group` passes no options on to gloo."""
        options, interfaces = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
        devices = [gloo.create_device(interface=name) for name in interfaces if name]
        options._devices = devices or [gloo.create_default_device()]
        options._threads, options._timeout = 1, timeout
        construct(self, store, rank, size, options)

    _patch(gloo, __init__=with_one_thread)
