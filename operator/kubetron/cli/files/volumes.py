"""Finds the claim and the folder that a name stands for, and what a pod needs to mount that claim."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from pydantic import ValidationError

from kubetron.cli.cluster import runs
from kubetron.cli.cluster.client import ClusterClient, NotFoundError, ServerUnreachableError
from kubetron.cli.options import UsageError
from kubetron.manifests import kinds, names
from kubetron.manifests.claim_pod import UNUSED_LABEL, annotated_fields, bare_launch, is_for_one_node
from kubetron.manifests.render import new_claim
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import RunFolder
from kubetron.recipe.base import Json
from kubetron.recipe.launch import LAUNCH_FILE, Launch, Owner
from kubetron.recipe.merge import merge
from kubetron.recipe.pod_template import items_at, map_at
from kubetron.recipe.problems import RecipeError, suggest
from kubetron.recipe.schema.spec import DEFAULT_PROFILE

NAME = "[a-z0-9][-a-z0-9.]*"
STATUS_SECONDS = 10


@dataclass(frozen=True)
class TargetClaim:
    """A claim that exists, and the launch whose image, user and nodes a pod on it takes."""

    claim: Json
    launch: Launch

    @property
    def name(self) -> str:
        return str(self.claim["metadata"]["name"])

    @property
    def is_bound(self) -> bool:
        return map_at(self.claim, "status").get("phase") == "Bound"

    @property
    def is_for_one_node(self) -> bool:
        return is_for_one_node(self.claim)


class VolumeFinder:
    """The claims of one namespace, as its recipes use them. `image` replaces the one that it would find."""

    def __init__(self, client: ClusterClient, image: str | None = None) -> None:
        self._client, self._image = client, image

    @cached_property
    def recipes(self) -> list[RecipeResource]:
        found = []
        for body in self._client.items(kinds.RECIPE):
            try:
                found.append(RecipeResource.of(body))
            except ValidationError:  # the status of a later release
                found.append(RecipeResource.of(body | {"status": {}}))
        return found

    @cached_property
    def profiles(self) -> dict[str, Json]:
        """The specs of the default profile and the recipes', less those that the user may not read."""
        found = {}
        for name in {DEFAULT_PROFILE, *(run.profile for run in self.recipes)}:
            try:
                found[name] = map_at(self._client.profile(name), "spec")
            except ServerUnreachableError:
                raise
            except UsageError:
                continue
        return found

    def run(self, name: str) -> RecipeResource:
        """The recipe of that name. One that was applied a moment ago is given time to get its status."""
        try:
            run = runs.find(self._client, name)
        except ServerUnreachableError:
            raise
        except UsageError as error:
            if folder := self.left_by(name):
                raise UsageError(f"{error}. A deleted run's files would be in {folder.locate()}") from None
            raise
        deadline = time.monotonic() + STATUS_SECONDS
        while run.status.observed_generation < run.generation and time.monotonic() < deadline:
            time.sleep(0.2)
            run = runs.find(self._client, name)
        return run

    def left_by(self, name: str) -> RunFolder | None:
        """Where a deleted recipe had its folder: on its own claim, or else on the default profile's."""
        if not re.fullmatch(NAME, name):
            return None
        owner = Owner(name=name, namespace=self._client.namespace, uid="")
        if own := self.claim(names.new_claim_name(owner)):
            storage = map_at(annotated_fields(own), "storage") | {"claimName": own["metadata"]["name"]}
            return self.default_folder(owner, DEFAULT_PROFILE, storage)
        folder = self.default_folder(owner, DEFAULT_PROFILE, {})
        return folder if self.claim(folder.claim_name) else None

    def claim(self, name: str) -> Json | None:
        with suppress(NotFoundError):
            return self._client.get(kinds.PVC, name)
        return None

    def folder_of(self, run: RecipeResource) -> RunFolder:
        """Where the run's files are. Until the operator has said so, where its spec will put them."""
        if folder := run.status.folder:
            return RunFolder(claim_name=run.status.moving_from or folder.claim_name, path=folder.path)
        return self.default_folder(run.owner, run.profile, map_at(run.spec, "storage"))

    def default_folder(self, owner: Owner, profile: str, storage: Json) -> RunFolder:
        storage = merge(map_at(self.profiles.get(profile), "defaults", "storage"), storage, "storage")
        return RunFolder(
            claim_name=storage.get("claimName") or names.new_claim_name(owner),
            path=str(PurePosixPath(storage.get("path") or owner.default_folder)),
        )

    def volume(
        self, name: str, *, for_writing: bool = False, run: RecipeResource | None = None
    ) -> TargetClaim:
        """That claim. One that a recipe has yet to get is made, if there is something to write to it."""
        users = [run] if run else self._users_of(name)
        if (claim := self.claim(name)) is None:
            claim = self._make_claim(name, users, for_writing=for_writing)
        if for_writing:
            claim = self.keep(claim)
        if "deletionTimestamp" in claim["metadata"]:
            raise UsageError(f"claim {name} is being deleted, so no new pod can mount it")
        launch = next(filter(None, map(self.launch_of, users)), None) or self._launch_for(claim)
        if self._image:
            launch = launch.model_copy(
                update={"recipe": launch.recipe.model_copy(update={"image": self._image})}
            )
        return TargetClaim(claim, launch)

    def keep(self, claim: Json) -> Json:
        """Stops the operator from deleting the claim as an empty one. Returns it as it then is."""
        if UNUSED_LABEL not in map_at(claim, "metadata", "labels"):
            return claim
        return self._client.patch(
            kinds.PVC, claim["metadata"]["name"], {"metadata": {"labels": {UNUSED_LABEL: None}}}
        )

    def launch_of(self, run: RecipeResource) -> Launch | None:
        """The run's launch. Before it has one, one with the same image, pod, device and claim."""
        if reference := run.status.launch:
            with suppress(NotFoundError, ValidationError, KeyError):
                stored = self._client.get(kinds.CONFIG_MAP, names.config_map_name(run.owner, reference.hash))
                return Launch.parse(stored["data"][LAUNCH_FILE])
        fields: Json = {key: run.spec[key] for key in ("image", "podTemplate") if key in run.spec}
        if planned := run.status.planned:
            fields |= planned.as_spec()
        return self._bare(run.owner, fields, run.profile)

    def _users_of(self, name: str) -> list[RecipeResource]:
        """The recipes that write to the claim, and then those that mount it besides."""
        writers = [run for run in self.recipes if self.folder_of(run).claim_name == name]
        return writers + [
            run
            for run in self.recipes
            if any(each.get("claimName") == name for each in items_at(run.spec, "volumes"))
        ]

    def _make_claim(self, name: str, users: list[RecipeResource], *, for_writing: bool) -> Json:
        run = next((run for run in users if names.new_claim_name(run.owner) == name), None)
        if run is None:
            others = self._client.names(kinds.PVC)
            hint = suggest(name, others) if others else "create it, or choose a namespace with -n"
            raise UsageError(f"there is no claim {name} in namespace {self._client.namespace}; {hint}")
        if run.status.checkpoint:  # an empty one in its place would send the run back to step 0
            raise UsageError(f"claim {name}, which held the files of {run.owner.name}, has been deleted")
        if not for_writing:
            raise UsageError(f"{run.owner.name} has no files yet: its claim {name} is made when it starts")
        launch = self.launch_of(run) if run.status.launch or run.status.planned else None
        if launch is None:
            why = run.status.message or "the operator has not looked at it yet"
            raise UsageError(f"what claim {run.owner.name} needs is not known yet: {why}")
        try:
            return self._client.create(kinds.PVC, new_claim(launch))
        except UsageError:
            if made := self.claim(name):  # by the operator, just now
                return made
            raise

    def _launch_for(self, claim: Json) -> Launch:
        """For a claim with no recipe: as the run that it was made for, the default profile, or any run."""
        metadata, fields = claim["metadata"], annotated_fields(claim)
        owner = Owner(name=metadata["name"], namespace=metadata["namespace"], uid="")
        launch = self._bare(owner, fields, DEFAULT_PROFILE)
        if launch := launch or next(filter(None, map(self.launch_of, self.recipes)), None):
            return launch
        raise UsageError(
            f"no recipe, and no profile that you may read, names an image to reach claim {owner.name} with;"
            " give the trainer's, or any with Python 3.12, as --image"
        )

    def _bare(self, owner: Owner, fields: Json, profile_name: str) -> Launch | None:
        profile = self.profiles.get(profile_name, {})
        if image := self._image or fields.get("image") or map_at(profile, "defaults").get("image"):
            with suppress(RecipeError):
                return bare_launch(owner, fields | {"image": image}, profile)
        return None
