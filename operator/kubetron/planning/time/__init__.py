"""How long a step takes. docs/step-time.md has the method."""

from kubetron.planning.time.device import WorkCache
from kubetron.planning.time.estimate import StepTime, estimate_step, pass_seconds
from kubetron.planning.time.flops import measured_mfu, mfu, model_flops
from kubetron.planning.time.network import NetworkPlacement

__all__ = [
    "NetworkPlacement",
    "StepTime",
    "WorkCache",
    "estimate_step",
    "measured_mfu",
    "mfu",
    "model_flops",
    "pass_seconds",
]
