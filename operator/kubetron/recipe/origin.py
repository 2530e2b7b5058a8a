"""Where a run's first weights come from."""

from typing import Literal

from kubetron.recipe.section import CountOrZero, Section, Text


class InitFrom(Section):
    checkpoint: Text | None = None
    """Another run's folder, which is only read. In a pod, a relative path is on the run's own volume."""
    step: CountOrZero = 0
    """The step of its checkpoint; 0 takes the newest."""
    load: Literal["weights", "all"] = "weights"
    """`weights` starts at step 0 with a new optimizer. `all` also takes Adam's state, the step and the place
    in the data."""
    strict: bool = True
    """Whether another architecture or vocabulary is refused. Otherwise the weights whose names and shapes
    match are loaded, and a warning names the rest."""
