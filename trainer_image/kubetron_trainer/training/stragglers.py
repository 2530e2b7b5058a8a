"""Names a rank that is steadily slower than the rest.

All ranks end a step together, so step times tell nothing. Two spans are timed that hold little waiting for
others: forward passes, which compare within a pipeline stage, and one attention, which is the same work in
every stage and holds no tensor-parallel collective.
"""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from kubetron.recipe.pod_contract import NODE_NAME_VARIABLE
from kubetron_trainer.distributed import Communicator

WINDOW_STEPS, WINDOW_SECONDS = 10, 5  # at least both
STEADY_WINDOWS = 3
SLOWDOWN_LIMITS = {"cuda": 1.25, "cpu": 2.0}  # times the median; processors are shared, and so noisier


class ForwardTimer:
    """Times the modules' forward passes in training, on the device's own clock. It waits only when read."""

    def __init__(self, modules: list[nn.Module], device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []  # CUDA events, or the host's clock
        for module in modules:
            module.register_forward_pre_hook(self._mark)
            module.register_forward_hook(self._mark)

    def mean_seconds(self) -> float:
        """Returns the mean time of a pass since the last call."""
        marks, self._marks = self._marks, []
        if marks and self._on_gpu:
            marks[-1].synchronize()
        spans = [
            start.elapsed_time(end) / 1000 if self._on_gpu else end - start
            for start, end in zip(marks[::2], marks[1::2], strict=False)
        ]
        return float(sum(spans)) / max(len(spans), 1)

    def _mark(self, module: nn.Module, *_: object) -> None:
        if module.training and self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append(event)
        elif module.training:
            self._marks.append(time.perf_counter())


class StragglerDetector:
    """Compares the ranks' times over windows of steps, and warns once of a rank that stays slow."""

    def __init__(self, comm: Communicator, chunks: list[nn.Module], warn: Callable[[str], None]) -> None:
        self._comm, self._warn = comm, warn
        timed = chunks if comm.size > 1 else []
        attentions = [m for c in timed for name, m in c.named_modules() if name.endswith("core_attention")]
        # The last, before which the device's queue has had time to fill.
        self._timers = ForwardTimer(timed, comm.device), ForwardTimer(attentions[-1:], comm.device)
        self._window = torch.zeros(len(self._timers), dtype=torch.float64)
        self._began = time.monotonic()
        self._streaks = torch.zeros(comm.size, dtype=torch.long)
        self._has_warned = False

    def after_step(self, step: int) -> None:
        """Ends a window if one is due. All ranks find the same rank; it alone warns, as it knows its node."""
        if self._comm.size == 1 or step % WINDOW_STEPS:
            return
        self._window += torch.tensor([timer.mean_seconds() for timer in self._timers])
        stage, age = parallel_state.get_pipeline_model_parallel_rank(), time.monotonic() - self._began
        forward, attention, stages, ages = self._comm.gather([*self._window.tolist(), stage, age]).T
        if ages.max() < WINDOW_SECONDS:
            return
        self._window.zero_()
        self._began = time.monotonic()
        ratios = _slowdowns(forward, attention, stages)
        self._streaks = (self._streaks + 1) * (ratios.amax(1) >= SLOWDOWN_LIMITS[self._comm.device.type])
        # A slow rank holds up the forward passes of its whole tensor group, but only its own attention.
        scores = ratios.prod(1) * (self._streaks >= STEADY_WINDOWS)
        rank = self._comm.rank
        if scores[rank] > 0 and scores.argmax() == rank and not self._has_warned:
            self._has_warned = True
            node = os.environ.get(NODE_NAME_VARIABLE)
            self._warn(
                f"rank {rank}{f' on {node}' if node else ''} steadily takes {ratios[rank].max():.1f} times "
                "as long as its peers, and all wait for it; check that device's clocks, heat and other users"
            )


def _slowdowns(forward: Tensor, attention: Tensor, stages: Tensor) -> Tensor:
    """Each rank's two times, as multiples of its peers' median."""
    times = torch.stack([forward, attention], 1).clamp(min=1e-9)
    ratios = torch.ones_like(times)
    for stage in stages.unique():
        peers = stages == stage
        ratios[peers] = times[peers] / times[peers].median(0).values
    if len(stages.unique()) == len(stages) and attention.all():  # each stage is one rank
        ratios[:, 1] = attention / attention.median()
    return ratios
