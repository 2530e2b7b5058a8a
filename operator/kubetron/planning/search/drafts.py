"""The user's recipe with a layout in it, made and checked quickly enough to try thousands."""

from kubetron.planning.search.layout import Layout
from kubetron.recipe.base import Json
from kubetron.recipe.limits import count_values
from kubetron.recipe.merge import merge
from kubetron.recipe.resolve import Basis, resolve
from kubetron.recipe.schema.spec import Recipe
from kubetron.rules import RULES

USUAL_VALUES = 300


def spec_with(spec: Json, layout: Layout) -> Json:
    return merge(spec, layout.as_spec())


class Drafts:
    def __init__(self, spec: Json, basis: Basis) -> None:
        self._spec, self._basis = spec, basis
        self._resolved: dict[tuple[bool, ...], Recipe] = {}
        self._rules = list(RULES)
        self.effort = 0.5 + (count_values(spec) + count_values(basis.profile)) / USUAL_VALUES
        """Of a check, which reads every source and variable, against an estimate."""

    def recipe(self, layout: Layout) -> Recipe:
        """A preset's options for speed follow only whether each dimension is on, so few need resolving."""
        kind = (layout.sequence, layout.pipeline > 1, layout.virtual_pipeline > 1)
        if kind not in self._resolved:
            self._resolved[kind] = resolve(spec_with(self._spec, layout), self._basis, folder="draft")
        return layout.laid_over(self._resolved[kind])

    def passes(self, layout: Layout) -> bool:
        recipe = self.recipe(layout)
        for place, rule in enumerate(self._rules):
            if not all(problem.is_warning for problem in rule(recipe)):
                self._rules.insert(0, self._rules.pop(place))  # it is likely to refuse the next one too
                return False
        return True
