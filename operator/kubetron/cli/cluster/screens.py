"""Shows a run once or until it is over, on a terminal or in a pipe."""

import sys
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from kubetron.cli.cluster import runs, view
from kubetron.cli.cluster.server import Server
from kubetron.cli.cluster.target import Target
from kubetron.cli.drawing import can_redraw
from kubetron.objects.recipe import RecipeResource
from kubetron.report import now

UNWRAPPED = 10_000  # columns, so that in a pipe a message is one line for grep
ROOMY = 32  # lines; what a terminal has no room for cannot be drawn again


def show(run: RecipeResource, target: Target) -> None:
    page = view.page(run, target, now())
    if sys.stdout.isatty():
        Console().print(page)
        return
    with (console := Console(width=UNWRAPPED)).capture() as captured:
        console.print(page)
    print("\n".join(map(str.rstrip, captured.get().splitlines())), flush=True)


def watch(server: Server, run: RecipeResource, target: Target) -> RecipeResource:
    """Returns the run as it ended."""
    if can_redraw():
        return _redraw(server, run, target)
    run = _narrate(server, run)
    print()
    show(run, target)
    return run


def _redraw(server: Server, run: RecipeResource, target: Target) -> RecipeResource:
    console = Console()
    notices: list[Text] = []

    def draw() -> RenderableType:
        return Group(*notices, view.page(run, target, now(), is_cramped=console.height < ROOMY))

    with Live(console=console, get_renderable=draw, refresh_per_second=1) as live:
        for latest, trouble in runs.changes(server, run):
            run, notices = latest, [Text(_retrying(trouble), "yellow")] if trouble else []
            live.refresh()
    return run


def _narrate(server: Server, run: RecipeResource) -> RecipeResource:
    told: list[str] = []
    was_reachable = True
    for latest, trouble in runs.changes(server, run):
        if trouble and was_reachable:
            print(_retrying(trouble), file=sys.stderr)
        lines = view.news(latest)
        for line in (line for line in lines if line not in told):
            print(f"{datetime.now():%H:%M:%S}  {line}", flush=True)
        run, told, was_reachable = latest, lines, not trouble
    return run


def _retrying(trouble: Exception) -> str:
    return view.printable(f"still trying: {trouble}")
