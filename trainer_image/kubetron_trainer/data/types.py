"""What every data format provides: datasets, their splits, and a computed shuffle.

What every data format provides.

A random order that is computed and not stored, so that further epochs cost no memory or disk.
"""

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Protocol

from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer import seeds
from kubetron_trainer.errors import TrainingError

if TYPE_CHECKING:
    from torch import Tensor

ROUNDS = 6

type Sample = dict[str, Tensor]
"""`tokens`, `labels` and `loss_mask`, each as long as a sequence. BERT's also have `is_text`, which is
false on padding, `types`, and one `is_swapped` for the order of their two parts. Those of examples have no
padding, and come with the `lengths` of the examples that they hold. RETRO's have `neighbors`, of the shape
[chunks, neighbors, 2 x chunk size], and `neighbor_mask`, which is true on their real tokens."""


class Dataset(Protocol):
    """An endless stream. A sample depends on its index alone: not on the layout, nor on the run's length."""

    def __getitem__(self, index: int) -> Sample: ...


@dataclass(frozen=True)
class Splits:
    train: Dataset
    validation: Dataset | None
    """None when evaluation is off."""
    order: str
    """Changes whenever an index of `train` comes to mean another sample."""
    test: Dataset | None = None
    """None when evaluation.testBatches is 0."""
    validation_order: str = ""
    """Like `order`, for `validation`. Empty when evaluation is off."""
    vocabulary: str = ""
    """A digest of what each id stands for. Empty for mock and indexed data, which are not tokenized."""
    warnings: tuple[str, ...] = ()
    """About data that can be read, but is probably not what was meant."""
    samples_per_epoch: int = 0
    """In one pass over `train`. 0 for mock data, which has no end."""


def samples_in(epochs: float, samples_per_epoch: int) -> int:
    return max(1, ceil(round(epochs * samples_per_epoch, 6)))  # 1.1 x 100 is a hair above 110


def dataset_options(recipe: Recipe) -> dict[str, float]:
    return {**recipe.model.traits.dataset_options, **recipe.megatron.dataset}


def without_extension(path: str) -> str:
    """The prefix of an indexed pair, from itself or the name of either file."""
    return path[:-4] if path.endswith((".bin", ".idx")) else path


def bad_data(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_DATA, message)


@dataclass(frozen=True)
class Shuffle:
    """A permutation of range(size): a Feistel network, applied until its result is in range."""

    size: int
    seed: int

    def __getitem__(self, place: int) -> int:
        bits = (self.size.bit_length() + 1) // 2
        while True:
            left, right = divmod(place, 1 << bits)
            for turn in range(ROUNDS):
                left, right = right, left ^ seeds.derive(self.seed, turn, right, bits=bits)
            place = left << bits | right
            if place < self.size:
                return place
