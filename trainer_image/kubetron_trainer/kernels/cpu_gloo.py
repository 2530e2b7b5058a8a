"""Gives each gloo group one worker thread.

torch starts two, and both write the name of the last collective with no lock (ProcessGroupGloo::runLoop in
2.13). The coalesced ones of FSDP and of overlapped traffic have names long enough to be freed twice.
"""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def adapt_torch() -> None:
    gloo: Any = dist.ProcessGroupGloo
    construct = gloo.__init__

    def with_one_thread(self: Any, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        """`new_group` passes no options on to gloo."""
        options, interfaces = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
        devices = [gloo.create_device(interface=name) for name in interfaces if name]
        options._devices = devices or [gloo.create_default_device()]
        options._threads, options._timeout = 1, timeout
        construct(self, store, rank, size, options)

    gloo.__init__ = with_one_thread
