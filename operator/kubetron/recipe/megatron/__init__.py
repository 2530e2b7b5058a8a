"""What may be passed through to Megatron, known without importing it.

kinds.yaml has all of its fields with the kinds of value that each takes, and policy.yaml says which of them a
recipe may set.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from math import isfinite
from typing import Any

from kubetron.recipe import yaml_io
from kubetron.recipe.base import Json
from kubetron.recipe.problems import either

SECTIONS = ("transformer", "ddp", "optimizer")
UNLISTED = "Kubetron's layers, initial weights and loop do not follow it"

# Narrower than Megatron: moments in other types have scales, and a2a+p2p needs process groups of its own.
DTYPES = "=float32 =bfloat16"
NARROWED = {"cp_comm_type": "=p2p =all_gather =a2a"}
MAY_BE_ZERO = ("fp8_margin", "num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16", "decoupled_min_lr")
WORDS = {
    "bool": "true or false",
    "int": "a whole number above 0",
    "float": "a number above 0",
    "list[int]": "a list of whole numbers",
    "pair[int]": "a list of two whole numbers",
}


@dataclass(frozen=True)
class PassthroughPolicy:
    """The fields of one of Megatron's configurations, and which of them a recipe may set."""

    kinds: dict[str, str]
    open: dict[str, list[str]]
    """The names that may be set, and what each needs in order to have its effect."""
    architecture: list[str]
    """The open names that change what the weights mean."""
    controlled: dict[str, list[str]]
    """Recipe fields, and patterns of the names that they decide."""
    refused: dict[str, list[str]]
    """Reasons, and patterns of the names that they apply to."""

    def controlling_field(self, name: str) -> str | None:
        """The recipe's field that decides that name, if one does."""
        return _first_match(self.controlled, name)

    def refusal(self, name: str) -> str:
        """Why that name cannot be set."""
        return _first_match(self.refused, name) or UNLISTED


@cache
def policy_for(section: str) -> PassthroughPolicy:
    """The policy for one of SECTIONS."""
    return PassthroughPolicy(kinds=_load("kinds.yaml")[section], **_load("policy.yaml")[section])


def expectation(name: str, kinds: str, value: Any) -> str | None:
    """What the value should be, in words, unless it is that."""
    choices = NARROWED.get(name, kinds.replace("dtype", DTYPES)).split()
    may_be_zero = name in MAY_BE_ZERO
    if any(_is_a(kind, value, may_be_zero=may_be_zero) for kind in choices):
        return None
    words = either(WORDS.get(kind) or kind.removeprefix("=") for kind in choices)
    return words.replace("above 0", "of at least 0") if may_be_zero else words


@cache
def _load(name: str) -> Json:
    (document,) = yaml_io.load_all(files(__name__).joinpath(name).read_bytes())
    return dict(document)


def _first_match(patterns: dict[str, list[str]], name: str) -> str | None:
    return next((key for key, group in patterns.items() if any(fnmatchcase(name, it) for it in group)), None)


def _is_a(kind: str, value: Any, *, may_be_zero: bool) -> bool:
    match kind:
        case "bool":
            return type(value) is bool
        case "int" | "float":
            is_number = type(value) is int or (kind == "float" and type(value) is float and isfinite(value))
            return is_number and (value >= 0 if may_be_zero else value > 0)
        case "list[int]" | "pair[int]":
            is_list = type(value) is list and all(type(item) is int for item in value)
            return is_list and (kind == "list[int]" or len(value) == 2)
    choice = kind.removeprefix("=")
    return bool(value == (int(choice) if choice.isdigit() else choice))
