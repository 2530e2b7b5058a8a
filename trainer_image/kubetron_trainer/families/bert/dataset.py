"""BERT's samples: masked sentences from an indexed file, or made-up ones.

Sentences are grouped into samples once. Each epoch reads them in an order of its own, and masks them afresh.
A document that Megatron's grouping would drop or cut short is divided into windows of tokens instead.
Besides the usual tensors, a sample has `is_text`, which is false on padding, `types`, which tells its two
parts apart, and one `is_swapped` for their order.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.datasets.bert_dataset import BERTMaskedWordPieceDatasetConfig
from megatron.core.datasets.helpers import build_mapping
from numpy.typing import NDArray

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.compat.datasets import BertSample
from kubetron_trainer.data.builder import FamilyDatasets, TokenDatasetFactory
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.indexed import TokenRange
from kubetron_trainer.data.indexed_writer import LONGEST_SENTENCE
from kubetron_trainer.data.loader import FixedLengthCollator
from kubetron_trainer.data.shuffle import epoch_and_sample
from kubetron_trainer.data.tracking.places import SamplePieces
from kubetron_trainer.data.types import EpochDataset, Sample, dataset_options
from kubetron_trainer.families.gpt.dataset import MockGptDataset

SPECIAL_TOKENS = 3  # [CLS] A [SEP] B [SEP]


@dataclass(frozen=True)
class BertDataset:
    """Groups of sentences and windows of tokens, which Megatron pairs and masks."""

    documents: TokenRange
    cache: Path
    seed: int
    config: BERTMaskedWordPieceDatasetConfig

    @cached_property
    def samples_per_epoch(self) -> int:
        return len(self._groups()) + len(self.windows())

    def build_indices(self, samples: int) -> None:
        self._groups()

    def __getitem__(self, index: int) -> Sample:
        _, number = epoch_and_sample(index, self.samples_per_epoch, self.seed)
        key = seeds.derive(self.seed, "masks", index, bits=32)
        if number < len(groups := self._groups()):
            first, stop, length = groups[number].tolist()
            sentences = [self.documents.file.read(sentence) for sentence in range(first, stop)]
        else:
            sentences, length = self._read_window(number - len(groups), index), self._most_tokens
        sample = BertSample(sentences, length, key, self.config)[key]
        return {
            "tokens": torch.from_numpy(sample["text"]),
            "labels": torch.from_numpy(sample["labels"]),
            "loss_mask": torch.from_numpy(sample["loss_mask"]).float(),
            "is_text": torch.from_numpy(sample["padding_mask"] > 0),
            "types": torch.from_numpy(sample["types"].clip(min=0)),
            "is_swapped": torch.tensor(sample["is_random"]),
        }

    def pieces(self, epoch: int) -> SamplePieces:
        file, sentences = self.documents.file, self._groups()[:, :2].astype(np.int64)
        dataset = file.dataset
        origins = np.append(dataset.index.sequence_pointers // int(dataset.index.dtype_size), file.tokens)
        starts, ends = np.concatenate([origins[sentences], self.windows()]).T
        return SamplePieces(starts, ends, np.arange(len(starts)))

    def with_length(self, length: int) -> Self:
        config = copy(self.config)
        config.sequence_length = length
        return replace(self, config=config)

    @property
    def _most_tokens(self) -> int:
        return int(self.config.sequence_length) - SPECIAL_TOKENS

    @property
    def _fewest_sentences(self) -> int:
        return 2 if self.config.classification_head else 1

    def windows(self) -> NDArray[Any]:
        """For each window: its first token in the file, and the one after its last."""

        def divide() -> NDArray[Any]:
            dataset, (bounds, is_divided) = self.documents.file.dataset, self._survey()
            starts = dataset.index.sequence_pointers[bounds[:-1]] // int(dataset.index.dtype_size)
            sizes = np.diff(starts, append=self.documents.file.start_of(bounds[-1]))[is_divided]
            counts = -(-sizes // self._most_tokens)
            start, size, count = (each.repeat(counts) for each in (starts[is_divided], sizes, counts))
            at = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
            return np.stack([start + size * edge // count for edge in (at, at + 1)], axis=1)

        return cached(
            self.cache, ("windows", self.documents, self._most_tokens, self._fewest_sentences), divide
        )

    def _groups(self) -> NDArray[Any]:
        """For each group: its first sentence, the one after its last, and its most tokens."""
        most_tokens, fewest = self._most_tokens, self._fewest_sentences
        seed, short = (
            1 + seeds.derive(self.seed, "groups", bits=30),
            float(self.config.short_sequence_probability),
        )

        def group() -> Any:
            dataset, (bounds, is_divided) = self.documents.file.dataset, self._survey()
            no_limit = np.iinfo(np.int64).max
            groups = build_mapping(
                bounds, dataset.sequence_lengths, 1, no_limit, most_tokens, short, seed, False, fewest
            )
            return groups[~is_divided[np.searchsorted(bounds, groups[:, 0], "right") - 1]]

        return cached(
            self.cache, ("sentence groups", self.documents, most_tokens, short, seed, fewest), group
        )

    def _survey(self) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The sentences at which documents start and end, and which documents are divided into windows."""
        file = self.documents.file
        dataset = file.dataset
        # A sentence belongs to the split in which it starts.
        first, stop = file.first_from(self.documents.start), file.first_from(self.documents.end)
        bounds = np.unique(dataset.document_indices.clip(first, stop))
        longest = np.maximum.reduceat(dataset.sequence_lengths[:stop], bounds[:-1])
        # Of whole documents, so that a lone sentence at a cut between splits does not alter a run's order.
        ends = np.searchsorted(dataset.document_indices, bounds[:-1], "right")
        counts = dataset.document_indices[ends] - dataset.document_indices[ends - 1]
        is_dropped = (counts < self._fewest_sentences) | ((counts > 1) & (longest > LONGEST_SENTENCE))
        return bounds, is_dropped | (longest > self._most_tokens)

    def _read_window(self, number: int, index: int) -> list[NDArray[np.int64]]:
        """The parts of sentences in a window. A single one is cut in two where a pair is needed."""
        window = TokenRange(self.documents.file, *self.windows()[number].tolist())
        parts = [part for at in range(len(window.sequences)) if len(part := window.get(at, 0, None))]
        if len(parts) >= self._fewest_sentences:
            return parts
        return np.split(parts[0], [1 + seeds.derive(self.seed, "cut", index) % max(1, len(parts[0]) - 1)])


class BertDatasetFactory(TokenDatasetFactory):
    """Makes a `BertDataset` of each range of tokens."""

    reads_sentences = True

    @staticmethod
    def needs_tokenizer(recipe: Recipe) -> bool:
        return True

    @property
    def vocab_size(self) -> int:
        assert self.tokenizer
        return self.tokenizer.size  # masking looks up each word

    @property
    def least_text(self) -> str:
        return "a sentence that starts there (see `data prepare --sentences`)"

    def dataset(self, tokens: TokenRange, seed: int) -> BertDataset:
        return BertDataset(tokens, self.index_cache, seed, self._config)

    def regroups(self, dataset: EpochDataset) -> bool:
        assert isinstance(dataset, BertDataset)
        return len(dataset.windows()) > 0

    @cached_property
    def _config(self) -> BERTMaskedWordPieceDatasetConfig:
        assert self.tokenizer
        assert self.tokenizer.backend
        words = self.tokenizer.backend.get_vocab()
        # No `pad`: Megatron's padding mask is right only if that is 0, and without one it pads with -1.
        vocabulary = SimpleNamespace(
            inv_vocab=dict.fromkeys(range(self.vocab_size), "")
            | {number: word for word, number in words.items()},
            cls=words["[CLS]"],
            sep=words["[SEP]"],
            mask=words["[MASK]"],
            unique_identifiers=None,
        )
        return BERTMaskedWordPieceDatasetConfig(
            random_seed=0,  # each sample has its own
            sequence_length=self.recipe.training.sequence_length,
            tokenizer=vocabulary,
            classification_head=self.recipe.model.bert.style == "huggingface",
            masking_max_ngram=3,
            masking_do_full_word=True,
            masking_do_permutation=False,
            masking_use_longer_ngrams=False,
            masking_use_geometric_distribution=False,
            **dataset_options(self.recipe),
        )


@dataclass(frozen=True)
class MockBertDataset:
    """Made-up samples that count as GPT's do, in two parts which may be swapped. Token 0 is the mask."""

    text: MockGptDataset
    masking_probability: float
    short_sequence_probability: float

    @classmethod
    def of(cls, recipe: Recipe, seed: int) -> Self:
        return cls(MockGptDataset.of(recipe, seed), **dataset_options(recipe))

    def __getitem__(self, index: int) -> Sample:
        random, full = np.random.default_rng([self.text.seed, index, 1]), self.text.sequence_length
        length = int(random.integers(2, full)) if random.random() < self.short_sequence_probability else full
        second, is_swapped = int(random.integers(1, length)), int(random.integers(2))
        labels, positions = self.text[index]["tokens"], torch.arange(full)
        labels[:length] = labels[:length].roll(second * is_swapped)
        hidden = torch.from_numpy(
            random.permutation(length)[: max(1, round(length * self.masking_probability))]
        )
        loss_mask, is_text = torch.zeros(full).index_fill(0, hidden, 1), positions < length
        return {
            "tokens": labels.index_fill(0, hidden, 0) * is_text,
            "labels": labels,
            "loss_mask": loss_mask,
            "is_text": is_text,
            "types": ((positions >= second) & is_text).long(),
            "is_swapped": torch.tensor(is_swapped),
        }


class BertCollator(FixedLengthCollator):
    """Gives every stage the batch, and the last one the weight of each pair's loss, as `pair_weight`."""

    def stage_needs_data(self) -> bool:
        return True  # each layer must know the padding

    def for_this_rank(self, batch: Sample) -> Sample:
        batch = super().for_this_rank(batch)
        if parallel_state.is_pipeline_last_stage():
            batch["pair_weight"] = self._masked_per_sample(batch["loss_mask"]).expand(len(batch["tokens"]))
        return batch

    def _masked_per_sample(self, loss_mask: torch.Tensor) -> torch.Tensor:
        """The mean over the whole global batch, so that no way of sharing it out changes the loss."""
        masked = loss_mask.sum()
        torch.distributed.all_reduce(masked, group=parallel_state.get_data_parallel_group())
        return masked / self.recipe.training.global_batch_size


BERT_DATASETS = FamilyDatasets(mock=MockBertDataset.of, indexed=BertDatasetFactory)
