"""`kubetron delete`: removes a recipe, and on request what its run has stored.

Whatever could refuse is asked before anything is deleted, and again once the run's pods have gone.
"""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from rich.filesize import decimal

from kubetron.cli.cluster import runs
from kubetron.cli.cluster.client import ClusterClient
from kubetron.cli.doctor.visit import say
from kubetron.cli.files.copy import RemotePath
from kubetron.cli.files.pods import mounted
from kubetron.cli.files.transfer import RUN_FILE, Message
from kubetron.cli.files.volumes import VolumeFinder
from kubetron.cli.options import ClusterTarget, UsageError
from kubetron.cli.views.status import printable
from kubetron.manifests import kinds, names
from kubetron.manifests.claim_pod import FILES_LABEL, UNUSED_LABEL, mounts_claim
from kubetron.manifests.move import MOVE_LABEL
from kubetron.objects.claim_use import names_claim, overlap, reads_folder
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import RunFolder
from kubetron.planning.chains.links import Links
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner, spec_of
from kubetron.recipe.pod_contract import CACHE_FOLDER, RECIPE_FILE
from kubetron.recipe.pod_template import map_at

POLL_SECONDS = 0.5
CLAIM_SECONDS = 60  # for a deleted claim to go
MOST_LISTED = 12
OWNER_LABELS = (names.UID_LABEL, names.STAGE_OF_LABEL, MOVE_LABEL)  # each has a recipe's UID


@dataclass(frozen=True)
class Removal:
    """What `--storage` would remove."""

    claim: Json
    survey: Message
    """What the pod's end tells of the folder. It is empty for a claim that has no volume."""
    why_claim_stays: str | None


class Deletion:
    """The deletion of one recipe, which may be gone already. With `asks`, the user is asked first."""

    def __init__(
        self, client: ClusterClient, target: ClusterTarget, given: str, image: str | None, *, asks: bool
    ) -> None:
        self._client, self._target, self._image, self._asks = client, target, image, asks
        self._run, self._owner, self._folder = self._find(given)

    def delete_recipe(self) -> None:
        run, folder, finder = self._run, self._folder, self._finder()
        # Once the recipe has gone, its name leads only to the usual places.
        word = self._owner.name if finder.left_by(self._owner.name) == folder else folder.locate()
        command = shlex.join(["kubetron", "delete", word, "--storage", *self._target.words])
        if run is None:
            raise UsageError(
                f"that recipe is gone already; `{command}` removes its folder, {folder.locate()}"
            )
        if run.status.folder and run.status.folder.owner not in (None, run.owner.name):
            _print(f"Nothing is left of it: {folder.locate()} is the folder of {run.status.folder.owner}.")
        elif claim := finder.claim(folder.claim_name):
            saved = (
                f", with the checkpoint of step {run.status.checkpoint.step:,}"
                if run.status.checkpoint
                else ""
            )
            _print(f"Left: {folder.locate()}{saved}. A new recipe in that folder goes on from there.")
            if UNUSED_LABEL in map_at(claim, "metadata", "labels") and not saved:
                _print("If the claim holds nothing, it goes too.")
            _print(f"To start over instead, run `{command}`.")
        else:
            _print("Nothing is left of it: it has no claim.")
        self._tell_of_copy({})
        for other in self._others(finder):
            follows = self._is_parent_of(other) or other.spec.get("after") == run.owner.name
            if follows and other.status.launch is None:
                _print(f"Recipe {other.owner.name} follows it, and will wait for a new one of its name.")
        if sys.stdin.isatty():
            self._confirm(f"Delete recipe {run.owner.name}?")
        self._delete_run()

    def delete_with_storage(self) -> None:
        planned = self._plan()
        if planned is None and self._run is None:
            raise UsageError(f"there is no such recipe, and no folder {self._folder.locate()}")
        if planned:
            self._describe(planned)
        self._tell_of_copy(planned.survey if planned else {})
        recipe = [f"recipe {self._owner.name}"] if self._run else []
        self._confirm(f"Delete {' and '.join(recipe + ([self._what(planned)] if planned else []))} for good?")
        if planned:
            self._finder().keep(planned.claim)  # or it could go while it is looked into again
        self._delete_run()
        has_waited = self._wait_for_pods()
        if removal := self._plan() if has_waited or self._asks else planned:
            if removal.why_claim_stays or (planned and planned.why_claim_stays):
                self._remove_folder()
            else:
                self._remove_claim(removal.claim)

    def _find(self, given: str) -> tuple[RecipeResource | None, Owner, RunFolder]:
        finder, namespace = self._finder(), self._client.namespace
        if (remote := RemotePath.parse(given)) and remote.is_claim:
            folder = RunFolder(claim_name=remote.name, path=remote.on_claim(""))
            return None, Owner(name=PurePosixPath(folder.path).name, namespace=namespace, uid=""), folder
        name = runs.plain_name(given)
        if all(run.owner.name != name for run in finder.recipes) and (left := finder.left_by(name)):
            return None, Owner(name=name, namespace=namespace, uid=""), left
        run = finder.run(name)
        return run, run.owner, finder.folder_of(run)

    def _plan(self) -> Removal | None:
        """None if nothing is stored. Raises UsageError if the folder is not this run's alone."""
        finder, folder = self._finder(), self._folder
        self._refuse_if_needed(finder)
        if (claim := finder.claim(folder.claim_name)) is None:
            return None
        survey: Message = {}
        if (volume := finder.volume(folder.claim_name, run=self._run)).is_bound:
            with mounted(self._client, volume, for_writing=False) as peer:
                peer.tell(do="survey", path=folder.path)
                survey = peer.hear()
            self._refuse_if_foreign(survey)
        why = self._why_claim_stays(finder, claim, survey)
        return None if why and survey.get("names") is None else Removal(claim, survey, why)

    def _refuse_if_needed(self, finder: VolumeFinder) -> None:
        folder = self._folder
        if self._run and self._run.status.moving_from:
            raise UsageError(f"the folder of {self._owner.name} is moving to another claim; wait for that")
        for other in self._others(finder):
            theirs, name = finder.folder_of(other), other.owner.name
            is_near = overlap(PurePosixPath(theirs.path), PurePosixPath(folder.path))
            if theirs.claim_name == folder.claim_name and is_near:
                why = f"has its folder at {theirs.path}"
            elif self._is_parent_of(other) or any(
                reads_folder(spec, theirs.claim_name, folder) for spec in _specs_of(finder, other)
            ):
                why = "reads its weights or data from there"
            else:
                continue
            fix = f"delete {name} first, or leave out --storage"
            raise UsageError(f"{folder.locate()} is not removed: recipe {name} {why}; {fix}")

    def _refuse_if_foreign(self, survey: Message) -> None:
        owner, path, marker = self._owner, self._folder.path, survey["texts"].get(RUN_FILE)
        is_usual = path == owner.default_folder or self._folder.claim_name == names.new_claim_name(owner)
        why = None
        if survey["is_link"]:
            why = "it is a link to another folder"
        elif survey["runs"]:
            why = f"it holds the folder of another run, {survey['runs'][0]}; remove that one first"
        elif survey["names"] and not (marker or is_usual):
            why = f"no run has trained there, and it holds {_listed(survey['names'])}"
        elif (theirs := _owner_in(marker)) and theirs.get("namespace", owner.namespace) != owner.namespace:
            why = "a run of another namespace has trained there"
        elif self._run and theirs and theirs.get("name", owner.name) != owner.name:
            fix = f"to remove it all the same, give {self._folder.locate()} after the recipe is deleted"
            why = f"{theirs['name']} has trained there last; {fix}"
        if why:
            raise UsageError(printable(f"{self._folder.locate()} is not removed: {why}"))

    def _why_claim_stays(self, finder: VolumeFinder, claim: Json, survey: Message) -> str | None:
        name, labels = self._folder.claim_name, map_at(claim, "metadata", "labels")
        if not (names.MANAGED_BY.items() <= labels.items() and name == names.new_claim_name(self._owner)):
            return "it was not made for this run"
        for other in self._others(finder):
            if finder.folder_of(other).claim_name == name or names_claim(other.spec, name):
                return f"recipe {other.owner.name} uses it"
        if names_claim(finder.profiles, name):
            return "a profile names it"
        for pod in self._client.items(kinds.POD):
            is_passing = self._is_leaving(finder, pod) or FILES_LABEL in map_at(pod, "metadata", "labels")
            if mounts_claim(pod, name) and not is_passing:
                return f"pod {pod['metadata']['name']} uses it"
        ours = ("lost+found", f"{self._owner.namespace}/{CACHE_FOLDER}")
        if beside := sorted(set(survey.get("beside", [])).difference(ours)):
            return f"it also holds {_listed(beside)}; `kubectl delete pvc {name}` would remove that too"
        return None

    def _describe(self, removal: Removal) -> None:
        if found := removal.survey.get("names"):
            count, size = removal.survey["checkpoints"], decimal(removal.survey["size"])
            checkpoints = f"{count} checkpoint{'' if count == 1 else 's'}"
            _print(f"{self._folder.locate()} has {size}, with {checkpoints}: {_listed(found, len(found))}.")
        if removal.why_claim_stays:
            _print(f"Left: claim {self._folder.claim_name}, since {removal.why_claim_stays}.")

    def _what(self, removal: Removal) -> str:
        return "its folder" if removal.why_claim_stays else f"claim {self._folder.claim_name}"

    def _tell_of_copy(self, survey: Message) -> None:
        specs = [self._run.spec] if self._run else []
        with suppress(KeyError, ValueError):
            specs.append(spec_of(survey["texts"][RECIPE_FILE]))
        if url := next(filter(None, (map_at(spec, "checkpoint").get("copyTo") for spec in specs)), None):
            _print(f"Left: the copy at {url}. A new recipe with that checkpoint.copyTo goes on from it;")
            _print("to start over, remove it with the store's own tools, or name another.")

    def _confirm(self, question: str) -> None:
        if not self._asks:
            return
        try:
            answer = input(f"{question} [y/N] ")
        except EOFError:
            raise UsageError("\nnothing is deleted; give --yes where no one can answer") from None
        if answer.strip().lower() not in ("y", "yes"):
            raise UsageError("nothing is deleted")

    def _delete_run(self) -> None:
        if self._run:
            self._client.delete(kinds.RECIPE, self._owner.name, self._owner.uid)
            _print(f"Deleted recipe {self._owner.name}.")

    def _wait_for_pods(self) -> bool:
        """Returns whether there were any. A Job that is not yet collected could still make one."""
        said = None
        while True:
            finder = self._finder()
            jobs = [job["spec"]["template"] for job in self._client.items(kinds.JOB)]
            pods = [pod for pod in (*jobs, *self._client.items(kinds.POD)) if self._is_leaving(finder, pod)]
            if not pods:
                return said is not None
            if said is None:
                found = [name for pod in pods if (name := pod["metadata"].get("name"))]
                say(said := f"waiting for its pods to end: {_listed(found)}".removesuffix(": "))
            time.sleep(POLL_SECONDS)

    def _remove_folder(self) -> None:
        volume = self._finder().volume(self._folder.claim_name, run=self._run)
        with mounted(self._client, volume, for_writing=True) as peer:
            self._refuse_if_needed(self._finder())
            peer.tell(do="erase", path=self._folder.path)
            peer.hear()
        _print(f"Deleted {self._folder.locate()}.")

    def _remove_claim(self, claim: Json) -> None:
        name, deadline = self._folder.claim_name, time.monotonic() + CLAIM_SECONDS
        self._refuse_if_needed(finder := self._finder())
        self._client.delete(kinds.PVC, name, claim["metadata"]["uid"])
        while finder.claim(name):
            if time.monotonic() > deadline:
                raise UsageError(
                    f"claim {name} is still being deleted; `kubectl describe pvc {name}` says why"
                )
            time.sleep(POLL_SECONDS / 2)
        _print(f"Deleted claim {name}.")

    def _finder(self) -> VolumeFinder:
        """A new one, which reads the recipes afresh."""
        return VolumeFinder(self._client, self._image)

    def _others(self, finder: VolumeFinder) -> list[RecipeResource]:
        return [run for run in finder.recipes if run.owner.uid != self._owner.uid]

    def _is_parent_of(self, other: RecipeResource) -> bool:
        """A child that has succeeded has weights of its own."""
        is_child = Links.of(other.spec).parent == self._owner.name
        return is_child and other.status.phase != "Succeeded"

    def _is_leaving(self, finder: VolumeFinder, pod: Json) -> bool:
        """Whether the pod has the claim, and is of this run or of one that has been deleted."""
        uid = next(filter(None, map(map_at(pod, "metadata", "labels").get, OWNER_LABELS)), None)
        staying = {run.owner.uid for run in self._others(finder)}
        return uid is not None and uid not in staying and mounts_claim(pod, self._folder.claim_name)


def _specs_of(finder: VolumeFinder, run: RecipeResource) -> Iterator[Json]:
    """Its spec, and what it has inherited. One that has succeeded needs only its tokenizer, to hand it on."""
    yield run.spec
    if Links.of(run.spec).parent and run.status.launch and (launch := finder.launch_of(run)):
        resolved = launch.recipe.to_json()
        yield resolved | {"initFrom": {}} if run.status.phase == "Succeeded" else resolved


def _owner_in(marker: str | None) -> Json:
    """The recipe that a folder's run.json names."""
    with suppress(ValueError):
        return map_at(json.loads(marker or ""), "owner")
    return {}


def _listed(found: list[str], most: int = MOST_LISTED) -> str:
    return ", ".join(found[:most]) + (f" and {len(found) - most:,} more" if found[most:] else "")


def _print(line: str) -> None:
    print(printable(line), flush=True)
