"""Which recipes wait for which, so that a change of one has the others looked at."""

from collections import defaultdict
from collections.abc import Callable

from kubetron.objects.recipe import RecipeResource
from kubetron.planning.chains.links import Links

type _Name = tuple[str, str]
"""A namespace, and a recipe in it."""


class ChainIndex:
    """The recipes by their names, and by the names in their `after` and `initFrom.recipe`."""

    def __init__(self) -> None:
        self.on_change: Callable[[str], None] = lambda _: None
        """Called with the UID of each recipe whose parent, child or further ancestor has changed."""
        self._named: dict[_Name, str] = {}
        self._children: defaultdict[_Name, dict[str, RecipeResource]] = defaultdict(dict)

    def children(self, resource: RecipeResource) -> list[RecipeResource]:
        return list(self._children.get(_name(resource), {}).values())

    def replace(self, before: RecipeResource | None, after: RecipeResource | None) -> None:
        """Takes in a recipe that is new, has changed or has gone."""
        if before:
            if self._named.get(_name(before)) == before.owner.uid:
                del self._named[_name(before)]
            for parent in _parents(before):
                del self._children[parent][before.owner.uid]
                if not self._children[parent]:
                    del self._children[parent]
        if after:
            self._named[_name(after)] = after.owner.uid
            for parent in _parents(after):
                self._children[parent][after.owner.uid] = after
        if _summary(before) != _summary(after):
            for resource in filter(None, (before, after)):
                self._tell_relatives(resource)

    def _tell_relatives(self, resource: RecipeResource) -> None:
        """Its parents and its children, and theirs through any that is not launched and so still inherits."""
        for uid in filter(None, map(self._named.get, _parents(resource))):
            self.on_change(uid)
        told, line = set[str](), self.children(resource)
        for child in line:  # which grows
            if child.owner.uid not in told:
                told.add(child.owner.uid)
                self.on_change(child.owner.uid)
                line += [] if child.status.launch else self.children(child)


def _name(resource: RecipeResource) -> _Name:
    return resource.owner.namespace, resource.owner.name


def _parents(resource: RecipeResource) -> list[_Name]:
    return [(resource.owner.namespace, name) for name in Links.of(resource.spec).fields]


def _summary(resource: RecipeResource | None) -> object:
    """All of a recipe that matters to its parents and children."""
    if resource is None:
        return None
    status = resource.status
    reasons = [(condition.type, condition.status, condition.reason) for condition in status.conditions]
    return (
        resource.generation,
        resource.is_deleting,
        status.observed_generation,
        status.phase,
        status.launch,
        reasons,
    )
