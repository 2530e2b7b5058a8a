"""Finds a run by its name, and follows its changes."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from pydantic import ValidationError

from kubetron import __version__
from kubetron.cli.cluster.client import (
    QUIET_SECONDS,
    RETRY_SECONDS,
    ClusterClient,
    NotFoundError,
    ServerUnreachableError,
)
from kubetron.cli.options import UsageError
from kubetron.manifests.kinds import RECIPE
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason
from kubetron.recipe.problems import suggest

KIND_PREFIX = r"(ktr|trainingrecipes?)(\.kubetron\.dev)?/"  # as `kubectl get -o name` prints it
MOST_SUGGESTED = 10


class DeletedError(Exception):
    """The run that was being followed has been deleted."""


def plain_name(given: str) -> str:
    return re.sub(f"^{KIND_PREFIX}", "", given)


def find(client: ClusterClient, given: str) -> RecipeResource:
    name = plain_name(given)
    if re.fullmatch("[a-z0-9][-a-z0-9.]*", name):
        with suppress(NotFoundError):
            return _get(client, name)
    raise UsageError(f"there is no run {name!r} in namespace {client.namespace}; {_other_runs(client, name)}")


def refresh(client: ClusterClient, run: RecipeResource) -> RecipeResource:
    """The run as it is now. Raises DeletedError, also when another run has taken its name."""
    with suppress(NotFoundError):
        if (latest := _get(client, run.owner.name)).owner.uid == run.owner.uid:
            return latest
    raise DeletedError(f"{run.owner.name} has been deleted")


def is_over(run: RecipeResource) -> bool:
    """Whether only an edit would move the run. Just after one, the status is still that of before."""
    status, validated = run.status, run.status.condition("Validated")
    is_invalid = status.launch is None and validated is not None and validated.reason == Reason.INVALID_RECIPE
    return status.observed_generation >= run.generation and (status.has_ended or is_invalid)


def changes(
    client: ClusterClient, run: RecipeResource
) -> Iterator[tuple[RecipeResource, ServerUnreachableError | None]]:
    """The run until it is over, and with it the error while the cluster cannot be reached."""
    yield run, None
    while not is_over(run):
        try:
            _wait_for_a_change(client, run)
        except ServerUnreachableError:
            time.sleep(RETRY_SECONDS)
        try:
            run, failure = refresh(client, run), None
        except ServerUnreachableError as error:
            failure = error
        yield run, failure


def _wait_for_a_change(client: ClusterClient, run: RecipeResource) -> None:
    """The watch only wakes us, so one that is dropped or too old loses nothing.

    It starts from no version, since that of a run at rest soon expires, and so first repeats the run.
    """
    query = {"fieldSelector": f"metadata.name={run.owner.name}", "timeoutSeconds": str(QUIET_SECONDS // 2)}
    with closing(client.lines(RECIPE, "", watch="true", **query)) as events:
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


def _get(client: ClusterClient, name: str) -> RecipeResource:
    try:
        return RecipeResource.of(client.get(RECIPE, name))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(
            f"Kubetron {__version__} cannot read status.{field} of {name}; install the operator's version"
        ) from None


def _other_runs(client: ClusterClient, name: str) -> str:
    names = []
    with suppress(UsageError):
        names = client.names(RECIPE)
    hint = suggest(name, names) if names else ""
    if hint.endswith("?") or 0 < len(names) <= MOST_SUGGESTED:
        return hint
    return "choose a namespace with -n; `kubectl get ktr -A` lists the runs"
