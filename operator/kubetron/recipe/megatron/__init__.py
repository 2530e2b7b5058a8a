"""What may be passed through to Megatron, known without importing it.

kinds.yaml has all of its fields, and policy.yaml says which of them a recipe may set.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files

from kubetron.recipe import yaml_io
from kubetron.recipe.section import Json

SECTIONS = ("transformer", "ddp", "optimizer")
UNLISTED = "Kubetron's layers, initial weights and loop do not follow it"


@dataclass(frozen=True)
class Config:
    """One of Megatron's configurations."""

    kinds: dict[str, str]
    open: dict[str, list[str]]
    """The names that may be set, and what each needs in order to have its effect."""
    architecture: list[str]
    """The open names that change what the weights mean."""
    controlled: dict[str, list[str]]
    """Recipe fields, and patterns of the names that they decide."""
    refused: dict[str, list[str]]
    """Reasons, and patterns of the names that they apply to."""

    def controller(self, name: str) -> str | None:
        return _first_match(self.controlled, name)

    def refusal(self, name: str) -> str:
        return _first_match(self.refused, name) or UNLISTED


@cache
def config(section: str) -> Config:
    return Config(kinds=_load("kinds.yaml")[section], **_load("policy.yaml")[section])


@cache
def _load(name: str) -> Json:
    (document,) = yaml_io.load_all(files(__name__).joinpath(name).read_bytes())
    return dict(document)


def _first_match(patterns: dict[str, list[str]], name: str) -> str | None:
    return next((key for key, group in patterns.items() if any(fnmatchcase(name, it) for it in group)), None)
