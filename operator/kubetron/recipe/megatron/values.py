"""Whether a recipe's value is of one of the kinds in kinds.yaml."""

from math import isfinite
from typing import Any

from kubetron.recipe.problems import either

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


def expectation(name: str, kinds: str, value: Any) -> str | None:
    """What the value should be, in words, unless it is that."""
    choices = NARROWED.get(name, kinds.replace("dtype", DTYPES)).split()
    may_be_zero = name in MAY_BE_ZERO
    if any(_is_a(kind, value, may_be_zero=may_be_zero) for kind in choices):
        return None
    words = either(WORDS.get(kind) or kind.removeprefix("=") for kind in choices)
    return words.replace("above 0", "of at least 0") if may_be_zero else words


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
