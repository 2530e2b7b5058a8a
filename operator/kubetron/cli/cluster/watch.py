"""Shows a run once or until it is over, on a terminal or in a pipe."""

import sys
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from kubetron.cli.cluster.client import ClusterClient
from kubetron.cli.cluster.runs import changes
from kubetron.cli.options import ClusterTarget
from kubetron.cli.views import status
from kubetron.cli.views.widgets import can_redraw
from kubetron.objects.recipe import RecipeResource
from kubetron.report import now

UNWRAPPED = 10_000  # columns, so that in a pipe a message is one line for grep
ROOMY = 32  # lines; what a terminal has no room for cannot be drawn again


def show(run: RecipeResource, target: ClusterTarget) -> None:
    page = status.page(run, target, now())
    if sys.stdout.isatty():
        Console().print(page)
        return
    with (console := Console(width=UNWRAPPED)).capture() as captured:
        console.print(page)
    print("\n".join(map(str.rstrip, captured.get().splitlines())), flush=True)


def follow(client: ClusterClient, run: RecipeResource, target: ClusterTarget) -> RecipeResource:
    """Shows the run until it is over, and returns it as it ended."""
    if can_redraw():
        return _redraw(client, run, target)
    run = _print_changes(client, run)
    print()
    show(run, target)
    return run


def _redraw(client: ClusterClient, run: RecipeResource, target: ClusterTarget) -> RecipeResource:
    console = Console()
    notices: list[Text] = []

    def draw() -> RenderableType:
        return Group(*notices, status.page(run, target, now(), is_cramped=console.height < ROOMY))

    with Live(console=console, get_renderable=draw, refresh_per_second=1) as live:
        for latest, error in changes(client, run):
            run, notices = latest, [Text(_retrying(error), "yellow")] if error else []
            live.refresh()
    return run


def _print_changes(client: ClusterClient, run: RecipeResource) -> RecipeResource:
    printed: list[str] = []
    was_reachable = True
    for latest, error in changes(client, run):
        if error and was_reachable:
            print(_retrying(error), file=sys.stderr)
        lines = status.change_lines(latest)
        for line in (line for line in lines if line not in printed):
            print(f"{datetime.now():%H:%M:%S}  {line}", flush=True)
        run, printed, was_reachable = latest, lines, not error
    return run


def _retrying(error: Exception) -> str:
    return status.printable(f"still trying: {error}")
