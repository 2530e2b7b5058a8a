"""Megatron's datasets, made to read by the trainer's indices, and never to build those of a whole run."""

from typing import Any

import numpy as np
from megatron.core.datasets.bert_dataset import BERTMaskedWordPieceDataset, BERTMaskedWordPieceDatasetConfig
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.masked_dataset import MaskedWordPieceDataset
from megatron.core.datasets.utils import Split
from numpy.typing import NDArray


class GptEpoch(GPTDataset):  # type: ignore[misc]
    """One epoch of Megatron's `GPTDataset`, over given document, sample and shuffle indices.

    Of `documents`, Megatron calls only `get(document, offset, length)`.
    """

    def __init__(self, documents: object, config: GPTDatasetConfig, indices: tuple[Any, ...]) -> None:
        self._indices = indices
        super().__init__(documents, None, None, None, Split.train, config)

    def _build_document_sample_shuffle_indices(self) -> tuple[Any, ...]:
        return self._indices


class BertSample(BERTMaskedWordPieceDataset):  # type: ignore[misc]
    """Megatron's BERT dataset with one sample, at the index `key`, which seeds its pairing and masking."""

    def __init__(
        self,
        sentences: list[NDArray[np.int64]],
        length: int,
        key: int,
        config: BERTMaskedWordPieceDatasetConfig,
    ) -> None:
        # Not the parent's constructor, which builds the index of a whole run.
        MaskedWordPieceDataset.__init__(self, sentences, None, None, None, Split.train, config)
        self.token_lookup = range(len(config.tokenizer.inv_vocab))
        self.sample_index = {key: (0, len(sentences), length)}
