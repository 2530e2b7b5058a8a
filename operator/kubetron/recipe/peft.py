"""Training a small adapter over frozen weights."""

from typing import Literal

from kubetron.recipe.section import Section


class Peft(Section):
    method: Literal["none"] = "none"
    """`none` trains every weight."""
