"""BERT's samples: masked sentences from an indexed file, or made-up ones.

Sentences are grouped into samples once. Each epoch reads them in an order of its own, and masks them afresh.
Besides the usual tensors, a sample has `is_text`, which is false on padding, `types`, which tells its two
parts apart, and one `is_swapped` for their order.
"""

from dataclasses import dataclass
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
from kubetron_trainer.data.loader import FixedLengthCollator
from kubetron_trainer.data.shuffle import epoch_and_sample
from kubetron_trainer.data.types import Sample, dataset_options
from kubetron_trainer.families.gpt.dataset import MockGptDataset

SPECIAL_TOKENS = 3  # [CLS] A [SEP] B [SEP]


@dataclass(frozen=True)
class BertDataset:
    """Groups of sentences, which Megatron pairs and masks."""

    documents: TokenRange
    cache: Path
    seed: int
    config: BERTMaskedWordPieceDatasetConfig

    @cached_property
    def samples_per_epoch(self) -> int:
        return len(self._groups())

    def build_indices(self, samples: int) -> None:
        self._groups()

    def __getitem__(self, index: int) -> Sample:
        _, number = epoch_and_sample(index, self.samples_per_epoch, self.seed)
        first, stop, length = self._groups()[number].tolist()
        sentences = [self.documents.file.read(sentence) for sentence in range(first, stop)]
        key = seeds.derive(self.seed, "masks", index, bits=32)
        sample = BertSample(sentences, length, key, self.config)[key]
        return {
            "tokens": torch.from_numpy(sample["text"]),
            "labels": torch.from_numpy(sample["labels"]),
            "loss_mask": torch.from_numpy(sample["loss_mask"]).float(),
            "is_text": torch.from_numpy(sample["padding_mask"] > 0),
            "types": torch.from_numpy(sample["types"].clip(min=0)),
            "is_swapped": torch.tensor(sample["is_random"]),
        }

    def _groups(self) -> NDArray[Any]:
        """For each sample: its first sentence, the one after its last, and its most tokens."""
        documents, file, config = self.documents, self.documents.file, self.config
        most_tokens, short = config.sequence_length - SPECIAL_TOKENS, float(config.short_sequence_probability)
        seed, fewest = 1 + seeds.derive(self.seed, "groups", bits=30), 1 + config.classification_head

        def group() -> Any:
            dataset = file.dataset
            # A sentence belongs to the split in which it starts.
            first, stop = file.first_from(documents.start), file.first_from(documents.end)
            inner = dataset.document_indices[
                (dataset.document_indices > first) & (dataset.document_indices < stop)
            ]
            bounds = np.concatenate([[first], inner, [stop]])
            no_limit = np.iinfo(np.int64).max
            return build_mapping(
                bounds, dataset.sequence_lengths, 1, no_limit, most_tokens, short, seed, False, fewest
            )

        return cached(self.cache, ("groups", documents, most_tokens, short, seed, fewest), group)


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
        return "a document of sentences, two for style huggingface (see `data prepare --sentences`)"

    def dataset(self, tokens: TokenRange, seed: int) -> BertDataset:
        return BertDataset(tokens, self.index_cache, seed, self._config)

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
