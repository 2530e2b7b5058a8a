"""Finds a run by its name, and shows it once or until it is over.

Finds a run by its name, and follows it.

Shows a run once or until it is over, on a terminal or in a pipe.
"""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime

from pydantic import ValidationError
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from kubetron import __version__
from kubetron.cli.cluster.client import (
    QUIET_SECONDS,
    RETRY_SECONDS,
    NotFoundError,
    Server,
    ServerUnreachableError,
)
from kubetron.cli.options import Target, UsageError
from kubetron.cli.views import status
from kubetron.cli.views.widgets import can_redraw
from kubetron.manifests.kinds import RECIPE
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason
from kubetron.recipe.problems import suggest
from kubetron.report import now

KIND_PREFIX = r"(ktr|trainingrecipes?)(\.kubetron\.dev)?/"  # as `kubectl get -o name` prints it
MOST_SUGGESTED = 10

UNWRAPPED = 10_000  # columns, so that in a pipe a message is one line for grep
ROOMY = 32  # lines; what a terminal has no room for cannot be drawn again


class DeletedError(Exception):
    pass


def find(server: Server, given: str) -> RecipeResource:
    name = re.sub(f"^{KIND_PREFIX}", "", given)
    if re.fullmatch("[a-z0-9][-a-z0-9.]*", name):
        with suppress(NotFoundError):
            return _get(server, name)
    raise UsageError(f"there is no run {name!r} in namespace {server.namespace}; {_other_runs(server, name)}")


def refresh(server: Server, run: RecipeResource) -> RecipeResource:
    """Raises DeletedError, also when another run has taken its name."""
    with suppress(NotFoundError):
        if (latest := _get(server, run.owner.name)).owner.uid == run.owner.uid:
            return latest
    raise DeletedError(f"{run.owner.name} has been deleted")


def is_over(run: RecipeResource) -> bool:
    """Only an edit would move it. Just after one, the status is still that of before."""
    status, validated = run.status, run.status.condition("Validated")
    is_invalid = status.launch is None and validated is not None and validated.reason == Reason.INVALID_RECIPE
    return status.observed_generation >= run.generation and (status.has_ended or is_invalid)


def changes(
    server: Server, run: RecipeResource
) -> Iterator[tuple[RecipeResource, ServerUnreachableError | None]]:
    """The run until it is over, and with it the error while the cluster cannot be reached."""
    yield run, None
    while not is_over(run):
        try:
            _wait_for_a_change(server, run)
        except ServerUnreachableError:
            time.sleep(RETRY_SECONDS)
        try:
            run, trouble = refresh(server, run), None
        except ServerUnreachableError as error:
            trouble = error
        yield run, trouble


def _wait_for_a_change(server: Server, run: RecipeResource) -> None:
    """The watch only wakes us, so one that is dropped or too old loses nothing.

    It starts from no version, since that of a run at rest soon expires, and so first repeats the run.
    """
    query = {"fieldSelector": f"metadata.name={run.owner.name}", "timeoutSeconds": str(QUIET_SECONDS // 2)}
    with closing(server.lines(RECIPE, "", watch="true", **query)) as events:
        for event in events:
            if not _repeats(event, run):
                break
    time.sleep(RETRY_SECONDS / 10)  # changes come in bursts, and a watch may end as soon as it is opened


def _repeats(event: bytes, run: RecipeResource) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        parsed = json.loads(event)
        kind, version = parsed["type"], parsed["object"]["metadata"]["resourceVersion"]
        return (kind, version) == ("ADDED", run.version)
    return False


def _get(server: Server, name: str) -> RecipeResource:
    try:
        return RecipeResource.of(server.get(RECIPE, name))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(
            f"Kubetron {__version__} cannot read status.{field} of {name}; install the operator's version"
        ) from None


def _other_runs(server: Server, name: str) -> str:
    names = []
    with suppress(UsageError):
        names = server.names(RECIPE)
    hint = suggest(name, names) if names else ""
    if hint.endswith("?") or 0 < len(names) <= MOST_SUGGESTED:
        return hint
    return "choose a namespace with -n; `kubectl get ktr -A` lists the runs"


def show(run: RecipeResource, target: Target) -> None:
    page = status.page(run, target, now())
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
        return Group(*notices, status.page(run, target, now(), is_cramped=console.height < ROOMY))

    with Live(console=console, get_renderable=draw, refresh_per_second=1) as live:
        for latest, trouble in changes(server, run):
            run, notices = latest, [Text(_retrying(trouble), "yellow")] if trouble else []
            live.refresh()
    return run


def _narrate(server: Server, run: RecipeResource) -> RecipeResource:
    told: list[str] = []
    was_reachable = True
    for latest, trouble in changes(server, run):
        if trouble and was_reachable:
            print(_retrying(trouble), file=sys.stderr)
        lines = status.news(latest)
        for line in (line for line in lines if line not in told):
            print(f"{datetime.now():%H:%M:%S}  {line}", flush=True)
        run, told, was_reachable = latest, lines, not trouble
    return run


def _retrying(trouble: Exception) -> str:
    return status.printable(f"still trying: {trouble}")
