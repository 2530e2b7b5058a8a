"""An endless stream of BERT's samples from part of an indexed file of sentences.

Sentences are grouped into samples once. Each epoch reads them in an order of its own, and masks them afresh.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.bert_dataset import BERTMaskedWordPieceDatasetConfig
from megatron.core.datasets.helpers import build_mapping
from numpy.typing import NDArray

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.compat.datasets import BertSample
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.gpt_dataset import TokenRange
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.types import Sample, Shuffle, dataset_options

SPECIAL_TOKENS = 3  # [CLS] A [SEP] B [SEP]


def masking(recipe: Recipe, tokenizer: TextTokenizer) -> BERTMaskedWordPieceDatasetConfig:
    assert tokenizer.rules
    words = tokenizer.rules.get_vocab()
    # No `pad`: Megatron's padding mask is right only if that is 0, and without one it pads with -1.
    vocabulary = SimpleNamespace(
        inv_vocab=dict.fromkeys(range(tokenizer.size), "") | {number: word for word, number in words.items()},
        cls=words["[CLS]"],
        sep=words["[SEP]"],
        mask=words["[MASK]"],
        unique_identifiers=None,
    )
    return BERTMaskedWordPieceDatasetConfig(
        random_seed=0,  # each sample has its own
        sequence_length=recipe.training.sequence_length,
        tokenizer=vocabulary,
        classification_head=recipe.model.bert.style == "huggingface",
        masking_max_ngram=3,
        masking_do_full_word=True,
        masking_do_permutation=False,
        masking_use_longer_ngrams=False,
        masking_use_geometric_distribution=False,
        **dataset_options(recipe),
    )


@dataclass(frozen=True)
class BertDataset:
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
        epoch, place = divmod(index, self.samples_per_epoch)
        order = Shuffle(self.samples_per_epoch, seeds.derive(self.seed, "samples", epoch))
        first, stop, length = self._groups()[order[place]].tolist()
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
        room, short = config.sequence_length - SPECIAL_TOKENS, float(config.short_sequence_probability)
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
                bounds, dataset.sequence_lengths, 1, no_limit, room, short, seed, False, fewest
            )

        return cached(self.cache, ("groups", documents, room, short, seed, fewest), group)
