"""An endless stream of samples from part of an indexed data set.

Megatron shuffles all of a run's epochs together, so its order depends on the run's length. Here it is
asked for one epoch at a time, each with a seed of its own.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split

from kubetron_trainer import seeds
from kubetron_trainer.data.samples import Sample

# GPTDataset wants a tokenizer, but only for masks that are turned off here.
_NO_TOKENIZER = SimpleNamespace(vocab_size=None, eod=None, unique_identifiers=None)


class TokenRange:
    """The documents between two shares of a data set's tokens, with those at the ends cut to fit.

    Megatron splits by documents, which would leave a single text file, or a few long ones, unsplit.
    """

    def __init__(self, dataset: IndexedDataset, start_share: float, end_share: float) -> None:
        ends = np.cumsum(dataset.sequence_lengths, dtype=np.int64)
        start, end = round(start_share * int(ends[-1])), round(end_share * int(ends[-1]))
        first, last = int(np.searchsorted(ends, start, side="right")), int(np.searchsorted(ends, end))
        self.tokens = end - start
        self.sequence_lengths = np.diff(ends[first : last + 1].clip(max=end), prepend=start).astype(np.int32)
        self._dataset, self._first = dataset, first
        self._cut_from_first = start - (int(ends[first - 1]) if first else 0)

    def get(self, document: int, offset: int, length: int | None) -> Any:
        if length is None:
            length = self.sequence_lengths[document] - offset
        if document == 0:
            offset += self._cut_from_first
        return self._dataset.get(self._first + document, offset, int(length))


class Epochs:
    def __init__(self, documents: TokenRange, sequence_length: int, seed: int) -> None:
        self.samples_per_epoch = (documents.tokens - 1) // sequence_length  # one more token is a label
        self._documents, self._sequence_length, self._seed = documents, sequence_length, seed
        self._current: tuple[int, GPTDataset] | None = None

    def __getitem__(self, index: int) -> Sample:
        epoch, place = divmod(index, self.samples_per_epoch)
        if self._current is None or self._current[0] != epoch:
            self._current = epoch, self._shuffle(epoch)
        sample = self._current[1][place]
        return {name: sample[name] for name in ("tokens", "labels", "loss_mask")}

    def _shuffle(self, epoch: int) -> GPTDataset:
        config = GPTDatasetConfig(  # with no `blend`, the order is kept in memory and not in files
            random_seed=seeds.derive(self._seed, epoch, bits=32),
            sequence_length=self._sequence_length,
            tokenizer=_NO_TOKENIZER,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        everything = np.arange(len(self._documents.sequence_lengths), dtype=np.int32)
        return GPTDataset(self._documents, None, everything, None, Split.train, config)
