"""All that the search may choose, as one value."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Self

from pydantic.alias_generators import to_camel

from kubetron.parallelism.grid import Grid
from kubetron.recipe.base import Json
from kubetron.recipe.defaults import is_set
from kubetron.recipe.schema.spec import Recipe
from kubetron.recipe.schema.training import Recompute

AUTO = "parallelism.auto"
IN_TRAINING = ("micro_batch_size", "recompute")
NO_RECOMPUTE = Recompute()


@dataclass(frozen=True)
class Layout:
    """One candidate of the search: the parallel sizes, the micro-batch and what is recomputed.

    Its fields have the names of the recipe's.
    """

    tensor: int = 1
    sequence: bool = False
    pipeline: int = 1
    virtual_pipeline: int = 1
    pipeline_layout: str = "auto"
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1
    micro_batch_size: int = 1
    recompute: Recompute = NO_RECOMPUTE

    def __hash__(self) -> int:
        """A recompute's list of modules has no hash."""
        return hash(tuple(value for name, value in vars(self).items() if name != "recompute"))

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(**{name: getattr(getattr(recipe, _section(name)), name) for name in NAMES})

    def with_values_of(self, other: "Layout", names: frozenset[str]) -> Self:
        return replace(self, **{name: getattr(other, name) for name in names})

    def as_spec(self) -> Json:
        spec: Json = {"parallelism": {}, "training": {}}
        for name, value in (asdict(self) | {"recompute": self.recompute.to_json()}).items():
            spec[_section(name)][to_camel(name)] = value
        return spec

    def laid_over(self, recipe: Recipe) -> Recipe:
        """The recipe with these values. It is far quicker than resolving, but no default follows them."""
        sizes = dict(vars(self))
        training = recipe.training.model_copy(update={name: sizes.pop(name) for name in IN_TRAINING})
        parallelism = recipe.parallelism.model_copy(update=sizes)
        return recipe.model_copy(update={"parallelism": parallelism, "training": training})


NAMES = tuple(field.name for field in fields(Layout))


def path_of(name: str) -> str:
    """The recipe's dotted path for a field of Layout."""
    return f"{_section(name)}.{to_camel(name)}"


def pinned_in(spec: Json) -> frozenset[str]:
    """The fields of Layout that the user wrote. A preset's values are not among them."""
    return frozenset(name for name in NAMES if is_set(spec, path_of(name)))


def describe(recompute: Recompute) -> str:
    """What is recomputed, in a few words."""
    if recompute.granularity == "selective":
        return ", ".join(recompute.modules or ())
    if recompute.method == "block":
        return "1 layer a stage" if recompute.layers == 1 else f"{recompute.layers} layers a stage"
    return recompute.granularity


def summary(recipe: Recipe) -> str:
    """The recipe's layout, as messages name it."""
    size, recompute = recipe.training.micro_batch_size, describe(recipe.training.recompute)
    return f"{Grid.of(recipe)} (micro-batch {size}, recompute: {recompute})"


def _section(name: str) -> str:
    return "training" if name in IN_TRAINING else "parallelism"
