"""Draws a placement: the domains with their stages and groups, and the traffic that crosses each level."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from rich.console import Console, ConsoleOptions, RenderResult
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from kubetron.placement.preview import Preview
from kubetron.placement.score import narrowest_depth
from kubetron.placement.topology import UNLABELED, natural_sort_key, path
from kubetron.recipe.schema.runtime import level_names

WIDEST_BAR = 24
STYLES = ("green", "", "dim")


class PlacementView:
    """A previewed placement, as a table of domains and a table of traffic."""

    def __init__(self, preview: Preview) -> None:
        self._preview, self._demand = preview, preview.demand
        self._paths = [path(node, self._demand.levels) for node in preview.nodes]
        self._names = level_names(self._demand.levels)
        self._depth = narrowest_depth(self._demand.levels, preview.nodes)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        marks = "#o." if options.ascii_only else "■□·"
        yield self._domains(marks)
        split = "   * split" if any(self._split_groups()) else ""
        yield Text(f"{marks[0]} this run   {marks[1]} free   {marks[2]} busy or unsuitable{split}\n", "dim")
        yield self._traffic()

    def _domains(self, marks: str) -> Table:
        axes = [f"{axis.capitalize()} groups" for axis in self._demand.graph.axes[:1]]
        table = Table("Domain", "Nodes", "Pods", "Stages", *axes, box=None, pad_edge=False)
        for column in table.columns:
            column.overflow = "fold"
        taken, census = {node.name for node in self._preview.nodes}, Counter[tuple[tuple[str, ...], int]]()
        for node in self._preview.cluster.nodes:
            state = 0 if node.name in taken else 1 if node.name in self._preview.free else 2
            census[path(node, self._demand.levels)[: self._depth], state] += 1
        split = self._split_groups()
        for domain, pods in self._rows((), range(len(self._paths))):
            name = "(no label)" if domain[-1].startswith(UNLABELED) else domain[-1]
            title = Text(f"{'  ' * (len(domain) - 1)}{self._names[len(domain)]} {name}")
            if len(domain) < self._depth:
                table.add_row(title, "", f"{len(pods)} in all", style="bold")
                continue
            bar = _bar([census[domain, state] for state in range(3)], marks)
            table.add_row(title, bar, _ranges(pods), _ranges(self._stages(pods)), *self._groups(pods, split))
        return table

    def _rows(
        self, domain: tuple[str, ...], pods: Iterable[int]
    ) -> Iterator[tuple[tuple[str, ...], list[int]]]:
        inside: dict[str, list[int]] = {}
        for pod in pods:
            inside.setdefault(self._paths[pod][len(domain)], []).append(pod)
        for name in sorted(inside, key=natural_sort_key):
            if len(domain) + 1 == self._depth or not name.startswith(UNLABELED):
                yield (*domain, name), inside[name]
            if len(domain) + 1 < self._depth:
                yield from self._rows((*domain, name), inside[name])

    def _stages(self, pods: Sequence[int]) -> Iterator[int]:
        resources, stages = self._demand.recipe.resources, self._demand.graph.stages
        for pod in pods:
            ranks = range(pod * resources.devices_per_node, (pod + 1) * resources.devices_per_node)
            yield from (rank * stages // resources.devices for rank in ranks)

    def _split_groups(self) -> list[bool]:
        """Whether each group of the heaviest dimension is split. Groups with the same pods count once."""
        groups = (group for axis in self._demand.graph.axes[:1] for group in self._demand.groups(axis))
        return [len({self._paths[pod][: self._depth] for pod in group}) > 1 for group in groups]

    def _groups(self, pods: Sequence[int], split: Sequence[bool]) -> Iterator[Text]:
        for axis in self._demand.graph.axes[:1]:
            here = [
                at for at, group in enumerate(self._demand.groups(axis)) if not set(pods).isdisjoint(group)
            ]
            whole, cut = (_ranges(at for at in here if split[at] is wanted) for wanted in (False, True))
            yield Text.assemble(whole, " " if whole and cut else "", (cut and f"{cut}*", "yellow"))

    def _traffic(self) -> Table:
        crossing, dimensions = self._preview.crossing, self._preview.score.dimensions
        across = (f"Across\n{name}" for name in crossing)
        table = Table("Bytes a step", "Widest", "Split\ngroups", *across, box=None, pad_edge=False)
        for column in table.columns[2:]:
            column.justify = "right"
        for axis, spread in dimensions.items():
            sent = (decimal(by_axis[axis]) if by_axis[axis] else "-" for by_axis in crossing.values())
            table.add_row(axis, Text(spread.widest), str(spread.split_groups), *sent)
        totals = (sum(by_axis.values()) for by_axis in crossing.values())
        table.add_row("all", "", "", *(decimal(total) if total else "-" for total in totals), style="bold")
        return table


def _bar(counts: Sequence[int], marks: str) -> Text:
    is_short = sum(counts) <= WIDEST_BAR
    parts = zip(counts, marks, STYLES, strict=True)
    return Text.assemble(*((mark * n if is_short else f"{n}{mark} ", style) for n, mark, style in parts if n))


def _ranges(numbers: Iterable[int]) -> str:
    """Numbers as stretches, such as `0-3 8`."""
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    stretches = ([number for _, number in run] for _, run in runs)
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in stretches)
