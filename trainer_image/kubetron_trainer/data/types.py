"""What every data format provides: samples, datasets of them, and a dataset for each split."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.counts import SourceUse
from kubetron_trainer.storage.data_state import DataState

type Sample = dict[str, Tensor]
"""`tokens`, `labels` and `loss_mask`, each as long as a sequence. A family or a format may add to them."""


class Dataset(Protocol):
    """Samples without end. Each depends on its index alone: not on the layout, nor on the run's length."""

    def __getitem__(self, index: int) -> Sample: ...


class EpochDataset(Dataset, Protocol):
    """A dataset that reads real data, one epoch after another."""

    @property
    def samples_per_epoch(self) -> int: ...

    def build_indices(self, samples: int) -> None:
        """Caches all that reading the first `samples` samples needs."""


@dataclass(frozen=True)
class Splits:
    """A run's datasets for training, validation and test, with the digests that a checkpoint records."""

    train: Dataset
    validation: Dataset | None
    """None when evaluation is off."""
    order: str
    """A digest that changes whenever an index of `train` comes to mean another sample."""
    test: Dataset | None = None
    """None when evaluation.testBatches is 0."""
    validation_order: str = ""
    """Like `order`, for `validation`. Empty when evaluation is off."""
    vocabulary: str = ""
    """A digest of what each id stands for. Empty where neither the files nor a tokenizer say."""
    documents: dict[str, str] = field(default_factory=dict)
    """The `documentStart` and `documentEnd` of text, as far as they are known."""
    sources: tuple[SourceUse, ...] = ()
    """What each source holds, and how much of it each split reads."""
    warnings: tuple[str, ...] = ()
    """About data that can be read, but is probably not what was meant."""
    samples_per_epoch: int = 0
    """In one pass over `train`. 0 for mock data, which has no end."""
    last_sample: int = 0
    """Where the run's `epochs` or `tokens` end."""
    state: DataState | None = None
    """None for mock data."""
    stop_tokens: dict[int, str] = field(default_factory=dict)
    """The tokens that end the answers of SFT data, with their spellings."""
    end_of_sequence: int = 0
    """The tokenizer's, beside `stop_tokens`."""
    chat_templates: dict[str, str] | None = None
    """By their names, where the recipe has made them other than the tokenizer's."""


def dataset_options(recipe: Recipe) -> dict[str, float]:
    """The recipe's `megatron.dataset`, over the defaults of its family."""
    return {**recipe.model.traits.dataset_options, **recipe.megatron.dataset}
