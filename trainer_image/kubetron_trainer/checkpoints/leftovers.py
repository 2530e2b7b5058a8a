"""What a start from another run's checkpoint did not load, on either side."""

from dataclasses import dataclass

import torch.distributed as dist
from megatron.core import parallel_state

MAX_NAMED = 24


@dataclass(frozen=True)
class Leftovers:
    """Each is a set of checkpoint keys."""

    stored: set[str]
    loaded: set[str]
    unmatched: set[str]
    """The model's weights that are not stored, or with another shape."""

    def of_all_stages(self) -> "Leftovers":
        """All ranks call it."""
        group = parallel_state.get_pipeline_model_parallel_group()
        stages = [(self.loaded, self.unmatched)] * group.size()
        if group.size() > 1:
            dist.all_gather_object(stages, (self.loaded, self.unmatched), group)
        loaded, unmatched = (set[str]().union(*keys) for keys in zip(*stages, strict=True))
        return Leftovers(self.stored, loaded, unmatched)

    @property
    def unused(self) -> set[str]:
        return self.stored - self.loaded - self.unmatched

    def named(self, keys: set[str]) -> str:
        """A module that is left over as a whole is named once, so that a long list still fits a status."""
        others = {_module(key) for key in (self.stored | self.loaded | self.unmatched) - keys}
        names = sorted({key if _module(key) in others else f"{_module(key)}.*" for key in keys})
        more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
        return ", ".join(names[:MAX_NAMED]) + more


def _module(key: str) -> str:
    return key.partition(".")[0]
