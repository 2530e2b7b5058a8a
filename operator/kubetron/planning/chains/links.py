"""The recipes that a spec names in `after` and `initFrom.recipe`, and the cycles that they can form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from kubetron.recipe.base import Json
from kubetron.recipe.pod_template import map_at
from kubetron.recipe.problems import Problem

AFTER, PARENT = "after", "initFrom.recipe"


@dataclass(frozen=True)
class Links:
    """The recipes that one recipe waits for. A value that is no name is left for the schema to refuse."""

    after: str | None
    parent: str | None

    @classmethod
    def of(cls, spec: Json) -> Self:
        values = spec.get("after"), map_at(spec, "initFrom").get("recipe")
        return cls(*(value if value and isinstance(value, str) else None for value in values))

    @property
    def fields(self) -> dict[str, str]:
        """For each of those recipes, the field that names it."""
        return {name: field for name, field in ((self.after, AFTER), (self.parent, PARENT)) if name}


def cycle_problem(name: str, specs: Mapping[str, Json]) -> Problem | None:
    """Says so if that recipe would wait for itself. `specs` has it and its ancestors, by name."""
    paths, reached = [[name]], set[str]()
    for path in paths:  # which grows, the shortest first
        for earlier in Links.of(specs.get(path[-1], {})).fields:
            if earlier == name:
                first, *rest = [*path[1:], name]
                waits = "".join(f", which waits for {other}" for other in rest)
                message = f"this is a cycle, in which nothing could start: {name} waits for {first}{waits}"
                return Problem(Links.of(specs[name]).fields[first], message, "name an earlier recipe")
            if earlier not in reached:
                reached.add(earlier)
                paths.append([*path, earlier])
    return None


def lineage(name: str, specs: Mapping[str, Json]) -> list[str]:
    """That recipe and those whose weights lead to it, the first of them first, as far as `specs` has them."""
    found, current = dict[str, None](), name
    while current in specs and current not in found:
        found[current] = None
        current = Links.of(specs[current]).parent or ""
    return list(reversed(found))
