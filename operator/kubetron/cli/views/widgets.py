"""Bars, curves and figures, of characters alone, so that they read the same in a pipe."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

BAR_WIDTH = (10, 40)  # the least and the most
CURVE_WIDTH, CURVE_HEIGHT = 64, 8
BRAILLE = 0x2800
DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # of a Braille cell, by row and column
TIME_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def can_redraw() -> bool:
    return sys.stdout.isatty() and Console().is_interactive


def duration(seconds: float) -> str:
    """A time in its two largest units, such as `1 h 12 min`."""
    whole = max(0, round(seconds))
    for (size, name), (smaller, smaller_name) in pairwise(TIME_UNITS):
        if whole >= size:
            rest = whole % size // smaller
            return f"{whole // size} {name}" + (f" {rest} {smaller_name}" if rest else "")
    return f"{whole} s"


@dataclass(frozen=True)
class Bar:
    """A progress bar, with the step and a remark."""

    step: int
    steps: int
    remark: str = ""
    style: str = "cyan"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        steps = max(self.steps, 1)
        done = min(max(self.step, 0), steps)  # `steps` may have been lowered below a checkpoint's
        words = f"  {self.step:,}/{self.steps:,}  {100 * done // steps}%  {self.remark}".rstrip()
        least, most = BAR_WIDTH
        width = min(max(least, options.max_width - len(words)), most)
        filled, (full, empty) = width * done // steps, "#-" if options.ascii_only else "█░"
        yield Text.assemble((full * filled, self.style), (empty * (width - filled), "dim"), words)


@dataclass(frozen=True)
class Curve:
    """A plot of two points or more, which are in the order of their steps."""

    points: Sequence[tuple[int, float]]
    height: int = CURVE_HEIGHT

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        values = [value for _, value in self.points]
        low, high = min(values), max(values)
        labels = [f"{high:.4g}", *[""] * (self.height - 2), f"{low:.4g}"]
        margin, axis = max(map(len, labels)), "|" if options.ascii_only else "│"
        width = max(1, min(CURVE_WIDTH, options.max_width - margin - 2))
        cells = [[0] * width for _ in labels]
        for x, y in self._dots(2 * width, 4 * self.height, low, high):
            cells[y // 4][x // 2] |= DOTS[y % 4][x % 2]
        for label, row in zip(labels, cells, strict=True):
            marks = (("*" if options.ascii_only else chr(BRAILLE + dots)) if dots else " " for dots in row)
            yield Text.assemble((f"{label:>{margin}} {axis}", "dim"), ("".join(marks).rstrip(), "cyan"))
        first, last = f"step {self.points[0][0]:,} ", f"{self.points[-1][0]:,}"
        yield Text(" " * (margin + 2) + first + last.rjust(width - len(first)), "dim")

    def _dots(self, width: int, height: int, low: float, high: float) -> Iterator[tuple[int, int]]:
        """Straight lines from point to point, so that even a spike narrower than a dot is drawn."""
        first, last = self.points[0][0], self.points[-1][0]
        corners = [
            (
                (step - first) / (last - first) * (width - 1),
                ((high - value) / (high - low) if high > low else 0.5) * (height - 1),
            )
            for step, value in self.points
        ]
        for (x, y), (next_x, next_y) in pairwise(corners):
            count = 1 + int(max(next_x - x, abs(next_y - y)))
            for at in range(count + 1):
                yield round(x + (next_x - x) * at / count), round(y + (next_y - y) * at / count)


def short_count(count: float) -> str:
    """A count to four digits, such as `8.03B`."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.4g}{letter}"
    return f"{count:g}"
