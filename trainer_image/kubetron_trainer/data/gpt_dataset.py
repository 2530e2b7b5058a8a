"""An endless stream of a decoder's samples from part of an indexed file.

Megatron shuffles all of a run's epochs together, so its order depends on the run's length, and its indices
grow with it. Here each epoch has an order of its own, over one of a few cuts of the shuffled documents.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.datasets.helpers import build_sample_idx
from numpy.typing import NDArray

from kubetron_trainer import seeds
from kubetron_trainer.compat.datasets import GptEpoch
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.indexed import TokenFile
from kubetron_trainer.data.types import Sample, Shuffle, bad_data

CUTS = 8


@dataclass(frozen=True)
class TokenRange:
    """The documents between two tokens of a file, with those at the ends cut to fit.

    Megatron splits by documents, which would leave a single text file, or a few long ones, unsplit.
    """

    file: TokenFile
    start: int
    end: int

    @cached_property
    def sequences(self) -> range:
        return range(self.file.first_from(self.start + 1) - 1, self.file.first_from(self.end))

    def lengths(self) -> NDArray[np.int32]:
        dataset, first, stop = self.file.dataset, self.sequences.start, self.sequences.stop
        lengths: NDArray[np.int32] = dataset.sequence_lengths[first:stop].copy()
        lengths[0] -= self.start - self.file.start_of(first)
        lengths[-1] -= self.file.start_of(stop) - self.end
        if lengths.min() < 0 or lengths.sum(dtype=np.int64) != self.end - self.start:
            raise bad_data(f"{self.file.prefix}.idx is damaged: its lengths and offsets disagree; replace it")
        return lengths

    def get(self, document: int, offset: int, length: int | None) -> NDArray[np.int64]:
        """As Megatron's data set calls it."""
        sequence = self.sequences[document]
        origin = self.file.start_of(sequence)
        start = max(origin, self.start) + offset
        if length is None:
            length = min(self.file.start_of(sequence + 1), self.end) - start
        return self.file.read(sequence, start - origin, int(length))


@dataclass(frozen=True)
class GptDataset:
    documents: TokenRange
    cache: Path
    seed: int
    sequence_length: int
    unlearned_token: int | None
    """With eod_mask_loss, the end of a document: what follows it is left out of the loss."""

    @property
    def samples_per_epoch(self) -> int:
        return max(0, self.documents.end - self.documents.start - 1) // self.sequence_length  # and a label

    def build_indices(self, samples: int) -> None:
        for cut in range(min(CUTS, -(-samples // self.samples_per_epoch))):
            self._cut(cut)

    def __getitem__(self, index: int) -> Sample:
        epoch, place = divmod(index, self.samples_per_epoch)
        order = Shuffle(self.samples_per_epoch, seeds.derive(self.seed, "samples", epoch))
        sample = GptEpoch(self.documents, self._config, (*self._cut(epoch % CUTS), order))[place]
        return {name: sample[name] for name in ("tokens", "labels", "loss_mask")}

    @cached_property
    def _config(self) -> GPTDatasetConfig:
        return GPTDatasetConfig(
            random_seed=self.seed,
            sequence_length=self.sequence_length,
            tokenizer=SimpleNamespace(vocab_size=None, eod=self.unlearned_token, unique_identifiers=None),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=self.unlearned_token is not None,
            create_attention_mask=False,
        )

    def _cut(self, number: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """An order of the documents, and where in it each sample starts."""
        documents, seed = self.documents, seeds.derive(self.seed, "documents", number, bits=32)

        def shuffle() -> NDArray[Any]:
            shuffled = np.arange(len(documents.sequences), dtype=np.int32)
            np.random.RandomState(seed).shuffle(shuffled)  # the generator that no release of numpy changes
            return shuffled

        def find_starts() -> Any:
            tokens = documents.end - documents.start
            return build_sample_idx(documents.lengths(), order, self.sequence_length, 1, tokens)

        order = cached(self.cache, ("documents", documents, seed), shuffle)
        return order, cached(self.cache, ("starts", documents, seed, self.sequence_length), find_starts)
