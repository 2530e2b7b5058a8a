"""A decoder's samples: equal lengths of the shuffled documents of an indexed file, or made-up tokens."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.datasets.helpers import build_sample_idx
from numpy.typing import NDArray

from kubetron.recipe.schema.data import DOCUMENTS_IN_A_SEQUENCE
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.compat.datasets import GptEpoch
from kubetron_trainer.data.builder import FamilyDatasets, TokenDatasetFactory
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed import TokenFile, TokenRange
from kubetron_trainer.data.shuffle import document_seed, epoch_and_sample, epochs_to_index
from kubetron_trainer.data.tokenizer import TextTokenizer, tokenizer_for
from kubetron_trainer.data.tracking.places import SamplePieces
from kubetron_trainer.data.types import EpochDataset, Sample, dataset_options

LONGEST_MOCK_STRIDE = 3


@dataclass(frozen=True)
class JoinedSentences(TokenRange):
    """A range of a file that has a sequence for each sentence, in which a whole document counts as one.

    Megatron shuffles sequences, which would scatter a document's sentences.
    """

    closing: tuple[int, ...]
    """The one token to add after each document, where the file has none."""

    @property
    def size(self) -> int:
        return self.end - self.start + len(self.closing) * len(self.sequences)

    @cached_property
    def sequences(self) -> range:
        firsts = self.file.dataset.document_indices
        first = bisect_left(firsts, self.file.first_from(self.start + 1)) - 1
        return range(first, bisect_left(firsts, self.file.first_from(self.end)))

    def lengths(self) -> NDArray[np.int32]:
        dataset = self.file.dataset
        inner = dataset.document_indices[self.sequences.start + 1 : self.sequences.stop]
        starts = dataset.index.sequence_pointers[inner] // int(dataset.index.dtype_size)
        lengths = np.diff(starts, prepend=self.start, append=self.end) + len(self.closing)
        if not 0 <= lengths.min() <= lengths.max() <= np.iinfo(np.int32).max:
            raise bad_data(f"{self.file.prefix}.idx is damaged, or has a document of 2^31 tokens; replace it")
        return np.asarray(lengths, np.int32)

    def get(self, document: int, offset: int, length: int | None) -> NDArray[np.int64]:
        dataset, number = self.file.dataset, self.sequences[document]
        first, stop = dataset.document_indices[number : number + 2].tolist()
        origin = self.file.start_of(first)
        start = max(origin, self.start) + offset
        left = min(self.file.start_of(stop), self.end) - start
        wanted = left + len(self.closing) if length is None else int(length)
        # Sentences lie end to end in the file, so one read spans them.
        text = self.file.read(first, start - origin, min(left, wanted))
        return np.concatenate([text, np.array(self.closing, np.int64)])[:wanted]


@dataclass(frozen=True)
class GptDataset:
    """Sequences that are cut from shuffled documents, laid end to end."""

    documents: TokenRange
    cache: Path
    seed: int
    sequence_length: int
    masked_eod: int | None
    """With eod_mask_loss, the end of a document: what follows it is left out of the loss."""
    has_positions: bool
    """Whether a sample has `position_ids`, which start again with each document of the file's index."""

    @property
    def _tokens(self) -> int:
        documents = self.documents
        return documents.size if isinstance(documents, JoinedSentences) else documents.end - documents.start

    @property
    def samples_per_epoch(self) -> int:
        return max(0, self._tokens - 1) // self.sequence_length  # and a label

    def build_indices(self, samples: int) -> None:
        for epoch in epochs_to_index(samples, self.samples_per_epoch):
            self._indices(epoch)

    def __getitem__(self, index: int) -> Sample:
        epoch, number = epoch_and_sample(index, self.samples_per_epoch, self.seed)
        unshuffled = range(self.samples_per_epoch)
        sample = GptEpoch(self.documents, self._config, (*self._indices(epoch), unshuffled))[number]
        names = ["tokens", "labels", "loss_mask", *(["position_ids"] if self.has_positions else [])]
        return {name: sample[name] for name in names}

    def pieces(self, epoch: int) -> SamplePieces:
        lengths, (order, _) = self.documents.lengths(), self._indices(epoch)
        return SamplePieces.of_documents(lengths, order, self.sequence_length, self.samples_per_epoch)

    def with_length(self, length: int) -> Self:
        return replace(self, sequence_length=length)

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
            inter_document_masking=self.has_positions,
        )

    def _indices(self, epoch: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The epoch's order of the documents, and where in it each sample starts."""
        documents, seed = self.documents, document_seed(self.seed, epoch)

        def shuffle() -> NDArray[Any]:
            shuffled = np.arange(len(documents.sequences), dtype=np.int32)
            np.random.RandomState(seed).shuffle(shuffled)
            return shuffled

        def find_starts() -> Any:
            return build_sample_idx(documents.lengths(), order, self.sequence_length, 1, self._tokens)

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
        if tokens.file.has_sentences:
            tokens = JoinedSentences(tokens.file, tokens.start, tokens.end, self._closing_for(tokens.file))
        length, has_mask = self.recipe.training.sequence_length, self.recipe.data.document_mask
        return GptDataset(tokens, self.index_cache, seed, length, eod, has_mask)

    def regroups(self, dataset: EpochDataset) -> bool:
        assert isinstance(dataset, GptDataset)
        return dataset.documents.file.has_sentences

    def _closing_for(self, file: TokenFile) -> tuple[int, ...]:
        """What a file that was prepared for BERT lacks, or nothing would tell its documents apart."""
        if self.recipe.data.tokenizer.type != "wordpiece":
            return ()
        end = self._wordpiece.end_of_document
        last = file.read(file.first_from(file.tokens) - 1)[-1]
        return () if end is None or end == last else (end,)

    @cached_property
    def _wordpiece(self) -> TextTokenizer:
        return self.tokenizer or tokenizer_for(self.recipe)


@dataclass(frozen=True)
class MockGptDataset:
    """Made-up samples over the whole vocabulary.

    Each counts up from a random token in short random strides, so there is something to learn.
    """

    seed: int
    sequence_length: int
    vocab_size: int
    has_positions: bool
    """Whether documents start at random tokens, which `position_ids` shows."""

    @classmethod
    def of(cls, recipe: Recipe, seed: int) -> Self:
        return cls(seed, recipe.training.sequence_length, recipe.model.vocab_size, recipe.data.document_mask)

    def __getitem__(self, index: int) -> Sample:
        random = np.random.default_rng([self.seed, index])
        strides = random.integers(1, LONGEST_MOCK_STRIDE, self.sequence_length + 1, endpoint=True)
        text = torch.from_numpy((random.integers(self.vocab_size) + strides.cumsum()) % self.vocab_size)
        sample = {"tokens": text[:-1], "labels": text[1:], "loss_mask": torch.ones(self.sequence_length)}
        if self.has_positions:
            places = np.arange(self.sequence_length)
            is_start = random.integers(self.sequence_length, size=len(places)) < DOCUMENTS_IN_A_SEQUENCE
            sample["position_ids"] = torch.from_numpy(places - np.maximum.accumulate(places * is_start))
        return sample


GPT_DATASETS = FamilyDatasets(mock=MockGptDataset.of, indexed=GptDatasetFactory)
