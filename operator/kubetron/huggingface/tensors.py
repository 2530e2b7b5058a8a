"""How one of Megatron's tensors is made of rows of Hugging Face's, and how a checkpoint numbers its keys.

A "key" is Megatron's for a tensor in a checkpoint, and a "name" is Hugging Face's for one in its files.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Where a key leaves out the number of a layer or an expert, its tensor has an axis for them instead.
_STACKED = re.compile(r"(?<=coder\.layers\.)(?![0-9])|(?<=\.experts\.experts\.)(?![0-9])")


class Span(NamedTuple):
    """A run of rows that Megatron's tensor shares with one of Hugging Face's."""

    name: str
    hf_rows: slice
    megatron_rows: slice


@dataclass(frozen=True)
class Fused:
    """One of Megatron's tensors, as the rows of one or more of Hugging Face's."""

    parts: dict[str, int]
    """The name and rows of each of Hugging Face's tensors. Columns are never rearranged."""
    columns: int | None = None
    """None for a vector."""
    groups: int = 1
    """The parts are interleaved in this many groups: in attention, a group's queries, key and value."""
    is_vocabulary: bool = False
    """Whether it has a row for each token, after which Megatron has padding."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape(sum(self.parts.values()))

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of one part."""
        return self._shape(self.parts[name])

    def spans(self, top: int = 0, bottom: int | None = None) -> Iterator[Span]:
        """What lies in Megatron's rows from `top` up to `bottom`. `megatron_rows` are counted from `top`."""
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


# Tensors by their `numbered` keys.
type Tensors = dict[str, Fused]


def weight(module: str, rows: int, columns: int | None = None) -> Fused:
    """A tensor that is the whole weight of one of Hugging Face's modules."""
    return Fused({f"{module}.weight": rows}, columns)


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    """The same tensors, with `prefix` before each key."""
    return {prefix + key: tensor for key, tensor in tensors.items()}


def stacked_axes(key: str) -> int:
    """How many leading axes of a checkpoint's tensor count layers or experts."""
    return len(_STACKED.findall(key))


def layer_key(key: str, offsets: Sequence[int]) -> str:
    """The key of one layer's or expert's tensor, which lies at `offsets` under a checkpoint's key."""
    numbers = iter(offsets)
    return _STACKED.sub(lambda _: f"{next(numbers)}.", key)
