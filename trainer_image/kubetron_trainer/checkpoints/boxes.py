"""A checkpoint holds boxes, and the distributed optimizer holds ranges that may begin and end in mid-row."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple


class Box(NamedTuple):
    start: int
    """The flat index of its first element. The rest follow with no gap."""
    corner: tuple[int, ...]
    shape: tuple[int, ...]


def boxes(shape: tuple[int, ...], start: int, end: int) -> Iterator[Box]:
    """Covers the elements from `start` up to `end` of a flattened array: at most three boxes for a matrix."""
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < end:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(
            axis for axis, stride in enumerate(strides) if start % stride == 0 and start + stride <= end
        )
        count = min((end - start) // strides[axis], shape[axis] - corner[axis])
        yield Box(start, corner, (*(1,) * axis, count, *shape[axis + 1 :]))
        start += count * strides[axis]
