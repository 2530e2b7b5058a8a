"""What a step's time means for a run: its throughput, its length and its cost."""

from kubetron.planning.hardware import PlannedHardware
from kubetron.planning.time import NetworkPlacement, estimate_step
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Record


def five_digits(value: float) -> float:
    """Rounds to five significant digits."""
    return float(f"{value:.5g}")


class Speed(Record):
    """A run's predicted speed and cost. A run on the CPU has none of these."""

    step_seconds: float | None = None
    step_parts: dict[str, float] | None = None
    """The seconds that make up a step."""
    tokens_per_second: float | None = None
    tokens_per_second_per_device: float | None = None
    mfu: float | None = None
    run_seconds: float | None = None
    """Of all steps, with no evaluation, save or restart. With `epochs`, only the data tells."""
    gpu_hours: float | None = None


def speed_of(recipe: Recipe, gpu: PlannedHardware, placement: NetworkPlacement | None = None) -> Speed:
    """Predicts the speed on that GPU, and with `placement` on the nodes that the pods would get."""
    if not recipe.resources.on_gpu:
        return Speed()
    step = estimate_step(recipe, gpu.model, placement)
    whole = step.seconds * recipe.training.planned_steps
    return Speed(
        step_seconds=five_digits(step.seconds),
        step_parts={name: five_digits(seconds) for name, seconds in step.parts.items()},
        tokens_per_second=five_digits(step.tokens_per_second),
        tokens_per_second_per_device=five_digits(step.tokens_per_second_per_device),
        mfu=five_digits(step.mfu),
        run_seconds=five_digits(whole) or None,
        gpu_hours=five_digits(whole * recipe.resources.devices / 3600) or None,
    )
