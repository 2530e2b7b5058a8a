"""One of Megatron's tensors, as rows of Hugging Face's. It imports no torch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Where a key leaves out the number of a layer or an expert, its tensor has an axis for them instead.
_STACKED = re.compile(r"(?<=coder\.layers\.)(?![0-9])|(?<=\.experts\.experts\.)(?![0-9])")


class Span(NamedTuple):
    name: str
    theirs: slice
    ours: slice


@dataclass(frozen=True)
class Fused:
    parts: dict[str, int]
    """The name and rows of each of their tensors. Columns are never rearranged."""
    columns: int | None = None
    """None for a vector."""
    groups: int = 1
    """The parts take this many turns: attention has each group's queries, then its key, then its value."""
    is_vocabulary: bool = False
    """Whether it has a row for each token, after which ours has padding."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape(sum(self.parts.values()))

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._shape(self.parts[name])

    def spans(self, top: int = 0, bottom: int | None = None) -> Iterator[Span]:
        """What lies in our rows from `top` up to `bottom`. Ours are counted from `top`."""
        bottom, start = self.shape[0] if bottom is None else bottom, 0
        for group in range(self.groups):
            for name, rows in self.parts.items():
                size = rows // self.groups
                low, high, shift = max(start, top), min(start + size, bottom), group * size - start
                if low < high:
                    yield Span(name, slice(low + shift, high + shift), slice(low - top, high - top))
                start += size

    def _shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.columns is None else (rows, self.columns)


def stacked_axes(key: str) -> int:
    return len(_STACKED.findall(key))


def numbered(key: str, offsets: Sequence[int]) -> str:
    """The name of one layer's or expert's tensor, which lies at `offsets` under a checkpoint's key."""
    numbers = iter(offsets)
    return _STACKED.sub(lambda _: f"{next(numbers)}.", key)
