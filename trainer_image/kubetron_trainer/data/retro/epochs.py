"""An endless stream of RETRO's samples: whole chunks of shuffled documents, each with its neighbors."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kubetron.recipe.schema.model import Retro
from kubetron_trainer import seeds
from kubetron_trainer.data.epochs import CUTS
from kubetron_trainer.data.indices import cached
from kubetron_trainer.data.retro.chunks import Chunks, Corpus, chunks_in
from kubetron_trainer.data.samples import Sample, bad_data
from kubetron_trainer.data.shuffle import Shuffle
from kubetron_trainer.data.token_files import checked_ids

SURVEYED_CHUNKS = 256
SHORTEST_COPY = 64  # in tokens, unless the document ends first: a shorter stretch recurs by chance


@dataclass(frozen=True)
class RetroEpochs:
    corpus: Corpus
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
        text, documents = self.corpus.text, self.documents
        numbered = text.first_chunk(documents.stop) - text.first_chunk(documents.start)
        return (numbered - len(documents)) // (text.size // text.stride) + len(documents)  # less the overlaps

    @property
    def samples_per_epoch(self) -> int:
        return self.chunks // self.chunks_per_sample

    def build_indices(self, samples: int) -> None:
        for cut in range(min(CUTS, -(-samples // self.samples_per_epoch))):
            self._cut(cut)

    def share_of_empty_places(self) -> float:
        found = sum(len(neighbors) for _, neighbors in self._survey())
        return 1 - found / (SURVEYED_CHUNKS * self.retro.neighbors)

    def share_of_copies(self) -> float:
        """How often the nearest neighbor is the chunk with the very tokens that are to be predicted."""
        text, database, shown = self.corpus.text, self.corpus.database, self.retro.neighbor_length
        length = max(shown, SHORTEST_COPY)
        copies = [
            any(np.array_equal(own, database.starting_at(nearest, length)) for nearest in neighbors[:1])
            for chunk, neighbors in self._survey()
            if len(own := text.starting_at(chunk, length)) >= shown
        ]
        return sum(copies) / max(1, len(copies))

    def __getitem__(self, index: int) -> Sample:
        text, database, size = self.corpus.text, self.corpus.database, self.retro.chunk_size
        places = list(self._places(index))
        # With the label of its last token. What a document does not fill stays -1.
        rows = np.full((len(places), size + 1), -1)
        neighbors = np.full((len(places), self.retro.neighbors, 2 * size), -1)
        # A neighbor from a later document of this sample could show the very tokens that are to be predicted.
        barred = self._barred({document for document, _ in places})
        for at, (document, start) in enumerate(places):
            self._fill(rows[at], text, text.read(document, start, size + 1))
            chunk = text.first_chunk(document) + start // text.stride
            for row, neighbor in zip(neighbors[at], self._neighbors(chunk, barred), strict=False):
                self._fill(row, database, database.starting_at(neighbor, 2 * size))
        tokens, labels = rows[:, :-1].ravel(), rows[:, 1:].ravel()
        sample = {
            "tokens": tokens.clip(min=0),
            "labels": labels.clip(min=0),
            "loss_mask": ((tokens >= 0) & (labels >= 0)).astype(np.float32),
            "neighbors": neighbors.clip(min=0),
            "neighbor_mask": neighbors >= 0,
        }
        return {name: torch.from_numpy(values) for name, values in sample.items()}

    def _places(self, index: int) -> Iterator[tuple[int, int]]:
        """The document of each chunk, and the token at which the chunk starts in it."""
        epoch, place = divmod(index, self.samples_per_epoch)
        place = Shuffle(self.samples_per_epoch, seeds.derive(self.seed, "samples", epoch))[place]
        order, starts = self._cut(epoch % CUTS)
        for chunk in range(place * self.chunks_per_sample, (place + 1) * self.chunks_per_sample):
            at = bisect_right(starts, chunk) - 1
            yield int(order[at]), (chunk - int(starts[at])) * self.retro.chunk_size

    def _survey(self) -> Iterator[tuple[int, list[int]]]:
        """Some chunks from all over the documents, each with its neighbors."""
        text, documents = self.corpus.text, self.documents
        ends = text.first_chunk(documents.start), text.first_chunk(documents.stop) - 1
        for chunk in np.linspace(*ends, SURVEYED_CHUNKS).astype(int).tolist():
            yield chunk, self._neighbors(chunk, self._barred({text.document_of(chunk)}))

    def _barred(self, documents: set[int]) -> list[range]:
        return [self.corpus.database.chunks_of(each) for each in documents if self.corpus.retrieves_itself]

    def _neighbors(self, chunk: int, barred: list[range]) -> list[int]:
        stored = (each for each in self.corpus.neighbors_of(chunk) if each < self.retrievable)
        return [each for each in stored if not any(each in own for own in barred)][: self.retro.neighbors]

    def _fill(self, row: NDArray[Any], source: Chunks, ids: NDArray[Any]) -> None:
        real = np.flatnonzero(ids != source.padding) if source.padding is not None else slice(len(ids))
        row[real] = checked_ids(ids[real], self.vocab_size, source.tokens.file.path)

    def _cut(self, number: int) -> NDArray[Any]:
        """An order of the documents, and the chunks that come before each."""
        text, seed = self.corpus.text, seeds.derive(self.seed, "documents", number, bits=32)

        def build() -> NDArray[Any]:
            order = np.arange(self.documents.start, self.documents.stop)
            np.random.RandomState(seed).shuffle(order)  # the generator that no release of numpy changes
            counts = chunks_in(text.lengths.read()[order], text.size)
            if counts.min() < 1 or counts.sum() != self.chunks:
                raise bad_data(f"{text.lengths.file.path} is damaged: its columns disagree; copy it again")
            return np.stack([order, counts.cumsum() - counts])

        return cached(
            self.cache, ("chunks", text.lengths.file.digest, text.size, self.documents, seed), build
        )
