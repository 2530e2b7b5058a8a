"""A decoder's samples: equal lengths of the shuffled documents of an indexed file, or made-up tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.datasets.helpers import build_sample_idx
from numpy.typing import NDArray

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.datasets import GptEpoch
from kubetron_trainer.data.builder import FamilyDatasets, TokenDatasetFactory
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.indexed import TokenFile, TokenRange
from kubetron_trainer.data.shuffle import document_seed, epoch_and_sample, epochs_to_index
from kubetron_trainer.data.types import Sample, dataset_options

LONGEST_MOCK_STRIDE = 3


@dataclass(frozen=True)
class GptDataset:
    """Sequences that are cut from shuffled documents, laid end to end."""

    documents: TokenRange
    cache: Path
    seed: int
    sequence_length: int
    masked_eod: int | None
    """With eod_mask_loss, the end of a document: what follows it is left out of the loss."""

    @property
    def samples_per_epoch(self) -> int:
        return max(0, self.documents.end - self.documents.start - 1) // self.sequence_length  # and a label

    def build_indices(self, samples: int) -> None:
        for epoch in epochs_to_index(samples, self.samples_per_epoch):
            self._indices(epoch)

    def __getitem__(self, index: int) -> Sample:
        epoch, number = epoch_and_sample(index, self.samples_per_epoch, self.seed)
        unshuffled = range(self.samples_per_epoch)
        sample = GptEpoch(self.documents, self._config, (*self._indices(epoch), unshuffled))[number]
        return {name: sample[name] for name in ("tokens", "labels", "loss_mask")}

    @cached_property
    def _config(self) -> GPTDatasetConfig:
        return GPTDatasetConfig(
            random_seed=self.seed,
            sequence_length=self.sequence_length,
            tokenizer=SimpleNamespace(vocab_size=None, eod=self.masked_eod, unique_identifiers=None),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=self.masked_eod is not None,
            create_attention_mask=False,
        )

    def _indices(self, epoch: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The epoch's order of the documents, and where in it each sample starts."""
        documents, seed = self.documents, document_seed(self.seed, epoch)

        def shuffle() -> NDArray[Any]:
            shuffled = np.arange(len(documents.sequences), dtype=np.int32)
            np.random.RandomState(seed).shuffle(shuffled)
            return shuffled

        def find_starts() -> Any:
            tokens = documents.end - documents.start
            return build_sample_idx(documents.lengths(), order, self.sequence_length, 1, tokens)

        order = cached(self.cache, ("documents", documents, seed), shuffle)
        return order, cached(self.cache, ("starts", documents, seed, self.sequence_length), find_starts)


class GptDatasetFactory(TokenDatasetFactory):
    """Makes a `GptDataset` of each range of tokens."""

    @staticmethod
    def needs_tokenizer(recipe: Recipe) -> bool:
        return bool(dataset_options(recipe)["eod_mask_loss"])

    @property
    def least_text(self) -> str:
        return str(self.recipe.training.sequence_length + 1)

    def dataset(self, tokens: TokenRange, seed: int) -> GptDataset:
        masks_eod = dataset_options(self.recipe)["eod_mask_loss"]
        eod = self.tokenizer.end_of_document if self.tokenizer and masks_eod else None
        return GptDataset(tokens, self.index_cache, seed, self.recipe.training.sequence_length, eod)

    def warnings(self, files: Iterable[TokenFile]) -> Iterator[str]:
        if prefixes := [file.prefix for file in files if file.has_sentences]:
            others = f" (as have {len(prefixes) - 1:,} more)" if len(prefixes) > 1 else ""
            yield (
                f"{prefixes[0]}.idx has its documents split into sentences{others}, and the gpt family reads "
                "those in a shuffled order; prepare the text without --sentences or --split-sentences"
            )


@dataclass(frozen=True)
class MockGptDataset:
    """Made-up samples over the whole vocabulary.

    Each counts up from a random token in short random strides, so there is something to learn.
    """

    seed: int
    sequence_length: int
    vocab_size: int

    @classmethod
    def of(cls, recipe: Recipe, seed: int) -> Self:
        return cls(seed, recipe.training.sequence_length, recipe.model.vocab_size)

    def __getitem__(self, index: int) -> Sample:
        random = np.random.default_rng([self.seed, index])
        strides = random.integers(1, LONGEST_MOCK_STRIDE, self.sequence_length + 1, endpoint=True)
        text = torch.from_numpy((random.integers(self.vocab_size) + strides.cumsum()) % self.vocab_size)
        return {"tokens": text[:-1], "labels": text[1:], "loss_mask": torch.ones(self.sequence_length)}


GPT_DATASETS = FamilyDatasets(mock=MockGptDataset.of, indexed=GptDatasetFactory)
