"""RETRO's samples: whole chunks of shuffled documents, each with its neighbors, or made-up ones.

Besides the usual tensors, a sample has `neighbors`, of the shape [chunks, neighbors, 2 x chunk size], and
`neighbor_mask`, which is true on their real tokens.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from kubetron.recipe.schema.model import Retro
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.builder import FamilyDatasets
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed import checked_ids
from kubetron_trainer.data.shuffle import document_seed, epoch_and_sample, epochs_to_index
from kubetron_trainer.data.tracking.places import SamplePieces
from kubetron_trainer.data.types import Sample
from kubetron_trainer.families.gpt.dataset import LONGEST_MOCK_STRIDE, MockGptDataset
from kubetron_trainer.families.retro.index import ChunkedText, RetroCorpus, chunks_in

SAMPLED_CHUNKS = 256

MOCK_MISSING_SHARE, MOCK_SHORT_SHARE = 0.1, 0.1  # of the neighbors


@dataclass(frozen=True)
class RetroDataset:
    """Sequences of chunks from some documents of a corpus, with the neighbors that each may see."""

    corpus: RetroCorpus
    documents: range
    retrievable: int
    """The database's chunks from this one on are held out."""
    retro: Retro
    chunks_per_sample: int
    vocab_size: int
    cache: Path
    seed: int

    @property
    def chunks(self) -> int:
        """How many chunks an epoch has."""
        text, documents = self.corpus.text, self.documents
        numbered = text.first_chunk(documents.stop) - text.first_chunk(documents.start)
        return (numbered - len(documents)) // (text.size // text.stride) + len(documents)  # less the overlaps

    @property
    def samples_per_epoch(self) -> int:
        return self.chunks // self.chunks_per_sample

    def build_indices(self, samples: int) -> None:
        for epoch in epochs_to_index(samples, self.samples_per_epoch):
            self._document_order(epoch)

    def pieces(self, epoch: int) -> SamplePieces:
        text, (order, _) = self.corpus.text, self._document_order(epoch)
        chunks = chunks_in(text.lengths.read()[: self.documents.stop], text.size)
        return SamplePieces.of_documents(chunks, order, self.chunks_per_sample, self.samples_per_epoch)

    def with_length(self, length: int) -> Self:
        return replace(self, chunks_per_sample=length // self.retro.chunk_size)

    def share_of_missing_neighbors(self) -> float:
        found = sum(len(self._allowed(*each)[: self.retro.neighbors]) for each in self._sampled_chunks())
        return 1 - found / (SAMPLED_CHUNKS * self.retro.neighbors)

    def share_of_copies(self) -> float:
        """How often a chunk that has a continuation has a copy among its stored neighbors."""
        text, database = self.corpus.text, self.corpus.database
        copies = [
            any(np.array_equal(self._shown(database, each), own) for each in self._allowed(chunk, excluded))
            for chunk, excluded in self._sampled_chunks()
            if len(own := self._shown(text, chunk)) > self.retro.chunk_size
        ]
        return sum(copies) / max(1, len(copies))

    def __getitem__(self, index: int) -> Sample:
        text, database, size = self.corpus.text, self.corpus.database, self.retro.chunk_size
        chunks = list(self._chunks_of_sample(index))
        # With the label of its last token. What a document does not fill stays -1.
        rows = np.full((len(chunks), size + 1), -1)
        neighbors = np.full((len(chunks), self.retro.neighbors, 2 * size), -1)
        # A neighbor from a later document of this sample could show the very tokens that are to be predicted.
        excluded = self._own_chunks({document for document, _ in chunks})
        for at, (document, start) in enumerate(chunks):
            self._fill(rows[at], text, text.read(document, start, size + 1))
            chunk = text.first_chunk(document) + start // text.stride
            own = self._shown(text, chunk)
            stored = (self._shown(database, each) for each in self._allowed(chunk, excluded))
            others = (ids for ids in stored if not np.array_equal(ids, own))  # a copy would show the answer
            for row, ids in zip(neighbors[at], others, strict=False):
                self._fill(row, database, ids)
        tokens, labels = rows[:, :-1].ravel(), rows[:, 1:].ravel()
        sample = {
            "tokens": tokens.clip(min=0),
            "labels": labels.clip(min=0),
            "loss_mask": ((tokens >= 0) & (labels >= 0)).astype(np.float32),
            "neighbors": neighbors.clip(min=0),
            "neighbor_mask": neighbors >= 0,
        }
        return {name: torch.from_numpy(values) for name, values in sample.items()}

    def _chunks_of_sample(self, index: int) -> Iterator[tuple[int, int]]:
        """The document of each chunk, and the token at which the chunk starts in it."""
        epoch, number = epoch_and_sample(index, self.samples_per_epoch, self.seed)
        order, starts = self._document_order(epoch)
        for chunk in range(number * self.chunks_per_sample, (number + 1) * self.chunks_per_sample):
            at = bisect_right(starts, chunk) - 1
            yield int(order[at]), (chunk - int(starts[at])) * self.retro.chunk_size

    def _sampled_chunks(self) -> Iterator[tuple[int, list[range]]]:
        """Some chunks from all over the documents, each with the chunks of its own document."""
        text, documents = self.corpus.text, self.documents
        ends = text.first_chunk(documents.start), text.first_chunk(documents.stop) - 1
        for chunk in np.linspace(*ends, SAMPLED_CHUNKS).astype(int).tolist():
            yield chunk, self._own_chunks({text.document_of(chunk)})

    def _own_chunks(self, documents: set[int]) -> list[range]:
        return [self.corpus.database.chunks_of(each) for each in documents if self.corpus.retrieves_itself]

    def _allowed(self, chunk: int, excluded: list[range]) -> list[int]:
        stored = (each for each in self.corpus.neighbors_of(chunk) if each < self.retrievable)
        return [each for each in stored if not any(each in own for own in excluded)]

    def _shown(self, source: ChunkedText, chunk: int) -> NDArray[Any]:
        """A chunk and its continuation, as a neighbor shows them, without the padding that follows."""
        ids = source.starting_at(chunk, self.retro.neighbor_length)
        return ids if source.padding is None else ids[: len(np.trim_zeros(ids != source.padding, "b"))]

    def _fill(self, row: NDArray[Any], source: ChunkedText, ids: NDArray[Any]) -> None:
        real = np.flatnonzero(ids != source.padding) if source.padding is not None else slice(len(ids))
        row[real] = checked_ids(ids[real], self.vocab_size, source.tokens.file.path)

    def _document_order(self, epoch: int) -> NDArray[Any]:
        """The epoch's order of the documents, and the chunks that come before each."""
        text, seed = self.corpus.text, document_seed(self.seed, epoch)

        def build() -> NDArray[Any]:
            order = np.arange(self.documents.start, self.documents.stop)
            np.random.RandomState(seed).shuffle(order)
            counts = chunks_in(text.lengths.read()[order], text.size)
            if counts.min() < 1 or counts.sum() != self.chunks:
                raise bad_data(f"{text.lengths.file.path} is damaged: its columns disagree; copy it again")
            return np.stack([order, counts.cumsum() - counts])

        return cached(
            self.cache, ("chunks", text.lengths.file.digest, text.size, self.documents, seed), build
        )


@dataclass(frozen=True)
class MockRetroDataset:
    """Made-up samples whose neighbors count as the text does, and tell nothing of it.

    As in real data, some neighbors are short or missing.
    """

    text: MockGptDataset
    retro: Retro

    @classmethod
    def of(cls, recipe: Recipe, seed: int) -> Self:
        return cls(MockGptDataset.of(recipe, seed), recipe.model.retro)

    def __getitem__(self, index: int) -> Sample:
        random, full = np.random.default_rng([self.text.seed, index, 2]), self.retro.neighbor_length
        shape = (self.text.sequence_length // self.retro.chunk_size, self.retro.neighbors)
        strides = random.integers(1, LONGEST_MOCK_STRIDE, (*shape, full), endpoint=True)
        starts = random.integers(self.text.vocab_size, size=(*shape, 1))
        lengths = np.where(random.random(shape) < MOCK_SHORT_SHARE, random.integers(1, full, shape), full)
        mask = np.arange(full) < (lengths * (random.random(shape) >= MOCK_MISSING_SHARE))[..., None]
        neighbors = (starts + strides.cumsum(-1)) % self.text.vocab_size * mask
        retrieved = {"neighbors": torch.from_numpy(neighbors), "neighbor_mask": torch.from_numpy(mask)}
        return self.text[index] | retrieved


RETRO_DATASETS = FamilyDatasets(mock=MockRetroDataset.of, indexed=None)
