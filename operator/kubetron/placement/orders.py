"""Ways to line the pods up, so that cutting the line into domains cuts little traffic.

The pods form a sheet, with a row for each pipeline stage. Rank order keeps rows whole, and so the
data-parallel rings; going down the columns keeps pipelines whole; strips and bands lie in between.
"""

from collections.abc import Iterator, Sequence

from kubetron.parallelism.groups import enclosing_span
from kubetron.placement.demand import Demand


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def orders(demand: Demand) -> list[tuple[int, ...]]:
    """Rank order comes first, and so wins a tie."""
    return list(dict.fromkeys(map(tuple, _orders(demand))))


def _orders(demand: Demand) -> Iterator[Sequence[int]]:
    pods, stages = demand.pods, demand.graph.stages
    yield range(pods)
    if pods % stages:  # stages share pods
        return
    width = pods // stages
    rows = [range(first, first + width) for first in range(0, pods, width)]
    yield from _snakes(rows)
    yield from _snakes(list(zip(*rows, strict=True)))
    # The replicas of an expert, or of a slice of a wide tensor group, lie a whole group apart.
    for span in sorted({enclosing_span(pods, demand.groups(axis)) for axis in ("tensor", "expert")}):
        if 1 < span < width:
            yield from _snakes([[pod for start in range(span) for pod in row[start::span]] for row in rows])


def _snakes(rows: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """For each width of strip: down the first strip, up the second, and so on."""
    for width in divisors(len(rows[0])):
        yield [
            pod
            for strip, first in enumerate(range(0, len(rows[0]), width))
            for row in (rows[::-1] if strip % 2 else rows)
            for pod in row[first : first + width]
        ]
