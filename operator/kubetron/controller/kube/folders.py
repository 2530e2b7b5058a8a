"""Which recipe each run folder belongs to.

A recipe's status names its folder and that folder's owner, so a replica that starts with no memory knows all
that was decided. A recipe that has not been looked at yet counts with the folder that its spec names.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from kubetron.manifests import names
from kubetron.objects.recipe import RecipeResource
from kubetron.objects.status import Reason, RunFolder
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.rules.storage import MAX_PATH_BYTES

REAPPLY_SECONDS = 20  # for a deleted owner to be made again, before one that waits gets its folder

type _Place = tuple[str, ...]
"""A namespace, a claim, and the parts of a path on it."""


@dataclass(frozen=True)
class FolderUser:
    """A recipe that has a folder, or wants it."""

    recipe: Owner
    folder: RunFolder
    has_launched: bool
    rank: tuple[Any, ...]
    """Of those that want a free folder, the lowest gets it."""

    @property
    def is_owner(self) -> bool:
        return self.folder.owner == self.recipe.name

    @property
    def place(self) -> _Place:
        return _place(self.recipe, self.folder)


class FolderIndex:
    """The recipes by their folders. A look-up takes a step for each part of a path."""

    def __init__(self) -> None:
        self.on_vacated: Callable[[str], None] = lambda _: None
        """Called with the UID of each recipe that wants a folder which another has just left."""
        self.clock: Callable[[], float] = time.monotonic
        self._users: dict[str, FolderUser] = {}
        self._at: defaultdict[_Place, set[str]] = defaultdict(set)
        self._below: defaultdict[_Place, set[str]] = defaultdict(set)
        self._decided: dict[str, RunFolder] = {}
        self._deleted_owners: dict[str, tuple[FolderUser, float]] = {}  # by who waits, and until when
        self._profile_storage: dict[str, Any] = {}

    def set_profile(self, name: str, spec: Json) -> None:
        self._profile_storage[name] = (spec.get("defaults") or {}).get("storage")

    def put(self, resource: RecipeResource) -> None:
        folder = self._decided.get(resource.owner.uid) or resource.status.folder
        is_owner = folder is not None and folder.owner == resource.owner.name
        user = None
        if is_owner or _may_start(resource):
            folder = folder or self._folder_in_spec(resource)
            user = FolderUser(resource.owner, folder, resource.status.launch is not None, _rank(resource))
        self._replace(resource.owner.uid, user)

    def drop(self, uid: str) -> None:
        self._decided.pop(uid, None)
        self._deleted_owners.pop(uid, None)
        if gone := self._users.get(uid):
            for user in map(self._users.__getitem__, self._overlapping(gone.place)):
                if user.folder.owner == gone.recipe.name and not (user.is_owner or user.has_launched):
                    self._deleted_owners[user.recipe.uid] = gone, self.clock() + REAPPLY_SECONDS
        self._replace(uid, None)

    def seconds_held(self, uid: str) -> float:
        """For how much longer that recipe is kept from the folder of an owner that has been deleted."""
        held = self._deleted_owners.get(uid)
        return max(0, held[1] - self.clock()) if held else 0

    def decide(self, resource: RecipeResource, folder: RunFolder) -> None:
        """Records the leader's decision ahead of the status, which others are reconciled too soon to see."""
        self._decided[resource.owner.uid] = folder
        self.put(resource)

    def rival(self, recipe: Owner, folder: RunFolder) -> FolderUser | None:
        """The recipe that has, or will get, that folder or one in or around it. None if `recipe` may."""
        place, known = _place(recipe, folder), self._users.get(recipe.uid)
        known = known if known and known.place == place else None
        if known and known.is_owner:
            return None
        if known and self.seconds_held(recipe.uid):
            gone, _ = self._deleted_owners[recipe.uid]
            if _overlap(place, gone.place):
                return gone
        # Runs that launched before folders had owners may lie one in another, and share no checkpoint.
        uids = self._at[place] if known and known.has_launched else self._overlapping(place)
        # An earlier recipe of this name is gone, whatever the cache says.
        others = [self._users[uid] for uid in uids if self._users[uid].recipe.name != recipe.name]
        if owners := [user for user in others if user.is_owner]:
            return min(owners, key=lambda user: user.rank)
        ahead = sorted((user for user in others if not known or user.rank < known.rank), key=lambda u: u.rank)
        return next((user for user in ahead if not self.rival(user.recipe, user.folder)), None)

    def claims_in(self, recipe: Owner) -> dict[str, str]:
        """The claim of each other folder in the recipe's namespace, by its path, unless two have it."""
        claims = defaultdict[str, set[str]](set)
        for user in self._users.values():
            if user.recipe.namespace == recipe.namespace and user.recipe.name != recipe.name:
                claims[str(PurePosixPath(user.folder.path))].add(user.folder.claim_name)
        return {path: found.pop() for path, found in claims.items() if len(found) == 1}

    def _overlapping(self, place: _Place) -> Iterator[str]:
        yield from self._below.get(place, ())
        for around in (place, *_parents(place)):
            yield from self._at.get(around, ())

    def _replace(self, uid: str, user: FolderUser | None) -> None:
        before = self._users.pop(uid, None)
        if before:
            for index, place in self._entries(before):
                index[place].discard(uid)
                if not index[place]:
                    del index[place]
        if user:
            self._users[uid] = user
            for index, place in self._entries(user):
                index[place].add(uid)
        if before and (user is None or user.place != before.place):
            for other in self._overlapping(before.place):
                self.on_vacated(other)

    def _entries(self, user: FolderUser) -> list[tuple[defaultdict[_Place, set[str]], _Place]]:
        place = user.place
        return [(self._at, place), *((self._below, parent) for parent in _parents(place))]

    def _folder_in_spec(self, resource: RecipeResource) -> RunFolder:
        """What resolving the recipe would give, without the cost of that."""
        ours, beneath = resource.spec.get("storage") or {}, self._profile_storage.get(resource.profile) or {}
        storage = merge(beneath, ours, "storage")
        return RunFolder(
            claim_name=storage.get("claimName") or names.new_claim_name(resource.owner),
            path=(storage.get("path") or resource.owner.default_folder)[:MAX_PATH_BYTES],
        )


def _place(recipe: Owner, folder: RunFolder) -> _Place:
    return recipe.namespace, folder.claim_name, *PurePosixPath(folder.path).parts


def _overlap(one: _Place, other: _Place) -> bool:
    return one[: len(other)] == other[: len(one)]


def _parents(place: _Place) -> list[_Place]:
    return [place[:length] for length in range(3, len(place))]


def _may_start(resource: RecipeResource) -> bool:
    """A recipe that is refused for anything else keeps no other from the folder that it names."""
    validated = resource.status.condition("Validated")
    if resource.is_deleting:
        return False
    if resource.status.launch or validated is None or validated.observed_generation < resource.generation:
        return True
    return validated.reason in (Reason.VALID, Reason.FOLDER_IN_USE)


def _rank(resource: RecipeResource) -> tuple[Any, ...]:
    """A recipe's place in the line for a free folder, where the oldest is first.

    Ahead are runs that launched before folders had owners: one that trains, one that is on its way to, and
    then the one that saved last.
    """
    status = resource.status
    is_live = status.launch is not None and not (status.has_ended or resource.is_suspended)
    saved = status.checkpoint.time.timestamp() if status.checkpoint else 0
    by_age = resource.created, resource.owner.name
    return status.phase != "Running", not is_live, -saved, status.launch is None, *by_age
