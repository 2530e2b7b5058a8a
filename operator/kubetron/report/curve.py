"""A loss curve that is small enough for a status: `step:loss` pairs, on one line."""

import math
from contextlib import suppress

MAX_POINTS = 64

type Point = tuple[int, float]


def points_of(curve: str | None) -> list[Point]:
    """The text comes from a user's image, so what is not a point is passed over."""
    points: dict[int, float] = {}
    for pair in (curve or "").split():
        step, _, loss = pair.partition(":")
        with suppress(ValueError):
            points[int(step)] = float(loss)
    return sorted((step, loss) for step, loss in points.items() if math.isfinite(loss))


def extended(curve: str | None, step: int, loss: float | None) -> str | None:
    """Ends at `step`, so a run that has gone back to a checkpoint forgets the steps that it lost."""
    points = [point for point in points_of(curve) if point[0] < step]
    if loss is not None:
        points.append((step, loss))
    while len(points) > MAX_POINTS:
        # The point that leaves the smallest gap, which keeps both ends and spaces the rest about evenly.
        del points[min(range(1, len(points) - 1), key=lambda at: points[at + 1][0] - points[at - 1][0])]
    return " ".join(f"{step}:{loss:.5g}" for step, loss in points) or None
