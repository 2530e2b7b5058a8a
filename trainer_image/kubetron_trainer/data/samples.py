"""What every data format provides."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from kubetron.report import Cause
from kubetron_trainer.assignment import TrainingError

if TYPE_CHECKING:
    from torch import Tensor

type Sample = dict[str, Tensor]
"""`tokens`, `labels` and `loss_mask`, each as long as a sequence."""


class Samples(Protocol):
    """An endless stream. A sample depends on its index alone: not on the layout, nor on the run's length."""

    def __getitem__(self, index: int) -> Sample: ...


@dataclass(frozen=True)
class Splits:
    train: Samples
    validation: Samples | None
    """None when evaluation is off."""
    order: str
    """Changes whenever an index of `train` comes to mean another sample."""
    test: Samples | None = None
    """None when evaluation.testBatches is 0."""


def bad_data(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_DATA, message)
