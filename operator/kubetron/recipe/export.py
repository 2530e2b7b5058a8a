"""The model that a finished run leaves for serving."""

from typing import Literal

from kubetron.recipe.section import Section


class Export(Section):
    format: Literal["none"] = "none"
    """`none` exports nothing."""
