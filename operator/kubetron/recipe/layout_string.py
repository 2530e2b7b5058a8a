"""The syntax of Megatron's pipeline layout strings, such as `Et*4|(t*4|)*14tL`."""

import re

from kubetron.recipe.schema.model import MAX_LAYERS

MAX_EXPANDED_LENGTH = 4 * MAX_LAYERS

_GROUP = re.compile(r"\(([^()]+)\)\*([0-9]{1,9})")
_REPEAT = re.compile(r"([EtmL|])\*([0-9]{1,9})")


def expand(layout: str) -> list[str]:
    """One string of `E`, `t`, `m` and `L` for each stage. Raises ValueError."""
    text = layout.replace(",", "")
    for pattern in (_GROUP, _REPEAT):
        if sum(len(match[1]) * int(match[2]) for match in pattern.finditer(text)) > MAX_EXPANDED_LENGTH:
            raise ValueError(f"it expands to more than {MAX_EXPANDED_LENGTH} characters")
        text = pattern.sub(lambda match: match[1] * int(match[2]), text)
    if stray := re.search(r"[^EtmL|]", text):
        raise ValueError(f"{stray[0]!r} is out of place")
    return text.split("|")


def abbreviate(stages: list[str]) -> str:
    """The short form that `expand` reverses."""
    text = re.sub(r"([tm])\1+", lambda run: f"{run[1]}*{len(run[0])}", "|".join(stages))
    return re.sub(r"(?<=\|)([^|]+\|)\1+", lambda run: f"({run[1]})*{len(run[0]) // len(run[1])}", text)
