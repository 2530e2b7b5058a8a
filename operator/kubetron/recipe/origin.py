"""Where a run's first weights come from."""

from typing import Literal

from kubetron.recipe.section import CountOrZero, Section, Text

NO_NEMO = "Kubetron cannot read NeMo's .nemo archives, packed or extracted"
IN_PLACE_OF_NEMO = "give a Kubetron run's folder, or Hugging Face's files for a model that has them"


class InitFrom(Section):
    huggingface: Text | None = None
    """A hub id, or a folder with config.json and safetensors, which is only read. A folder begins with `/` or
    `.`; in a pod, a relative one is on the run's own volume."""
    revision: Text | None = None
    """The hub id's branch, tag or commit. Default: main. A run keeps the commit that it first found."""
    checkpoint: Text | None = None
    """In place of `huggingface`: another run's folder, which is only read. In a pod, a relative path is on
    the run's own volume."""
    step: CountOrZero = 0
    """The step of its checkpoint; 0 takes the newest."""
    load: Literal["weights", "all"] = "weights"
    """`weights` starts at step 0 with a new optimizer. `all` also takes Adam's state, the step and the place
    in the data."""
    strict: bool = True
    """Whether another architecture or vocabulary is refused. Otherwise the weights whose names and shapes
    match are loaded, and a warning names the rest."""
