"""The most memory that any rank has used, which the status shows beside the planner's figure."""

import resource
import sys

import torch

from kubetron_trainer.training.world import World

READ_EVERY_STEPS = 64
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Gauge:
    def __init__(self, world: World) -> None:
        self._world, self._steps = world, 0
        self.gpu = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else None
        self.peak_gib: float | None = None

    def after_step(self) -> None:
        """All ranks call it. A reading takes a collective, so they thin out as the peak settles."""
        self._steps += 1
        if self._steps.bit_count() == 1 or self._steps % READ_EVERY_STEPS == 0:
            self.peak_gib = float(self._world.gather([self._own_bytes()]).max()) / 2**30

    def _own_bytes(self) -> int:
        if self.gpu:
            return torch.cuda.max_memory_allocated(self._world.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
