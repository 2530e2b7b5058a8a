"""What admission does about a recipe that is predicted to fail."""

from typing import Literal

from kubetron.recipe.section import Section


class Checks(Section):
    memory: Literal["refuse", "warn"] = "refuse"
    """What becomes of a recipe that clearly cannot fit its GPU."""
