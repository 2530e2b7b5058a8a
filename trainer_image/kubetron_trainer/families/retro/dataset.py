"""RETRO's samples: whole chunks of shuffled documents, each with its neighbors.

An endless stream of RETRO's samples: whole chunks of shuffled documents, each with its neighbors.

Opens each source of `format: retro`, and checks that it suits the recipe.

Rank 0's work on RETRO's data: it checks the sources, then splits and blends them.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kubetron.huggingface.hub import is_local
from kubetron.recipe.schema import data
from kubetron.recipe.schema.data import SplitName
from kubetron.recipe.schema.model import Retro
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.data.blend import PATTERN_VERSION, Blend
from kubetron_trainer.data.cache import cached, probe
from kubetron_trainer.data.gpt_dataset import CUTS
from kubetron_trainer.data.indexed import checked_ids, prefix_of
from kubetron_trainer.data.sources import Entry, way_out
from kubetron_trainer.data.tokenizer import tokenizer_for
from kubetron_trainer.data.types import Sample, Shuffle, Splits, bad_data
from kubetron_trainer.families.retro.index import (
    MANIFEST,
    Chunks,
    Corpus,
    Manifest,
    chunks_in,
    open_index,
    read_manifest,
)
from kubetron_trainer.families.retro.nemo import open_nemo

SURVEYED_CHUNKS = 256
SHORTEST_COPY = 64  # in tokens, unless the document ends first: a shorter stretch recurs by chance

USUAL_EMPTY_SHARE, USUAL_COPIED_SHARE = 0.05, 0.1
SURVEYED_SOURCES = 32


@dataclass(frozen=True)
class RetroDataset:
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


class Opened(NamedTuple):
    entry: Entry
    corpus: Corpus
    manifest: Manifest | None
    """None for NeMo's files."""


def open_source(entry: Entry, recipe: Recipe) -> Opened:
    source, path = entry.source, entry.source.path or ""
    try:
        if source.knn_map and source.retrieval_set:
            opened = Opened(entry, open_nemo(path, source.knn_map, source.retrieval_set), None)
        else:
            manifest = read_manifest(_folder_of(entry))
            opened = Opened(entry, open_index(Path(path), manifest), manifest)
        _ensure_suits(opened, recipe)
    except OSError as error:
        raise bad_data(
            f"{entry.field}: cannot read {error.filename} ({error.strerror}); "
            "check the path, and that `volumes` mounts it"
        ) from error
    return opened


def _folder_of(entry: Entry) -> Path:
    path = Path(entry.source.path or "")
    if (path / MANIFEST).exists():
        return path
    if Path(f"{prefix_of(str(path))}.idx").exists():
        raise bad_data(
            f"{entry.field}: {path} is a .bin and .idx pair; if it is NeMo's, list it in data.sources "
            "with its knnMap and retrievalSet"
        )
    path.stat()
    raise bad_data(
        f"{entry.field}: {path} is not a finished index; give the --output of `kubetron data retro-index`, "
        "and run that command again if it was interrupted"
    )


def _ensure_suits(opened: Opened, recipe: Recipe) -> None:
    (entry, corpus, manifest), model = opened, recipe.model
    name = f"{entry.field}: {entry.source.path}"
    if manifest and manifest.vocab_size > model.vocab_size:
        raise bad_data(
            f"{name} was made with a tokenizer of {manifest.vocab_size} tokens, and model.vocabSize is "
            f"{model.vocab_size}; raise that, or index the text with the model's tokenizer"
        )
    if corpus.width < model.retro.neighbors:
        raise bad_data(
            f"{name} has {corpus.width} neighbors for each chunk, and model.retro.neighbors is "
            f"{model.retro.neighbors}; lower that, or index the text with more"
        )
    for chunks in dict.fromkeys((corpus.text, corpus.database)):
        path = chunks.tokens.file.path
        if chunks.size != model.retro.chunk_size:
            raise bad_data(
                f"{entry.field}: {path} has chunks of {chunks.size} tokens, and model.retro.chunkSize is "
                f"{model.retro.chunk_size}; set that to {chunks.size}, or index the text again"
            )
        some = np.frombuffer(probe(path), chunks.tokens.dtype)
        checked_ids(some if chunks.padding is None else some[some != chunks.padding], model.vocab_size, path)


def shared_vocabulary(sources: Iterable[Opened], recipe: Recipe) -> str:
    """The one that all indexes and the recipe have. Empty if only NeMo's files are read, which name none."""
    known = [(each.entry, each.manifest) for each in sources if each.manifest]
    if not known:
        return ""
    (first_entry, first), chosen = known[0], recipe.data.tokenizer
    vocabulary, owner = first.origin.vocabulary, f"{first_entry.source.path} with {_named(first.tokenizer)}"
    # The same name on the hub is taken on trust, so that a cluster with no way there can train.
    is_trusted = chosen == first.tokenizer and not is_local(chosen.path or "")
    if chosen.type != "none" and not is_trusted and (tokenizer := tokenizer_for(recipe)):
        vocabulary, owner = tokenizer.vocabulary(), f"data.tokenizer is {_named(chosen)}"
    for entry, manifest in known:
        if manifest.origin.vocabulary != vocabulary:
            raise bad_data(
                f"{entry.field}: {entry.source.path} was indexed with {_named(manifest.tokenizer)}, and "
                f"{owner}, which has another vocabulary; use one tokenizer for both"
            )
    return vocabulary


def _named(tokenizer: data.Tokenizer) -> str:
    return f"{tokenizer.type} ({tokenizer.path})" if tokenizer.path else tokenizer.type


def retro_splits(
    recipe: Recipe, entries: dict[SplitName, list[Entry]], batches: dict[SplitName, int], cache: Path
) -> Splits:
    by_source = {entry.source: entry for listed in entries.values() for entry in listed}
    opened = {source: open_source(entry, recipe) for source, entry in by_source.items()}
    vocabulary = shared_vocabulary(opened.values(), recipe)
    held_out = _held_out(recipe, opened.values())
    blends, orders = {}, {}
    warnings: list[str] = []
    for split, listed in entries.items():
        streams = [
            _stream(recipe, split, index, entry, opened[entry.source].corpus, held_out, cache)
            for index, entry in enumerate(listed)
        ]
        pairs = list(zip(listed, streams, strict=True))
        weights = [entry.source.weight or stream.samples_per_epoch for entry, stream in pairs]
        blends[split], orders[split] = Blend(streams, weights, cache), _order(streams, weights)
        blends[split].build_indices((batches[split] + 1) * recipe.training.global_batch_size)  # one ahead
        warnings += _warnings(split, pairs)
    return Splits(
        blends["train"],
        blends.get("validation"),
        orders["train"],
        blends.get("test"),
        validation_order=orders.get("validation", ""),
        vocabulary=vocabulary,
        warnings=tuple(warnings),
        samples_per_epoch=blends["train"].samples_per_epoch,
    )


def _held_out(recipe: Recipe, sources: Iterable[Opened]) -> dict[tuple[str, str], int]:
    """The first held-out chunk of each database. No source may retrieve it, or training would see it."""
    share = recipe.data.split[0] / sum(recipe.data.split)
    return {
        corpus.database.digests: corpus.database.first_chunk(corpus.text.cut(share))
        for entry, corpus, _ in sources
        if corpus.retrieves_itself and entry.shares != (0, 1)
    }


def _stream(
    recipe: Recipe,
    split: SplitName,
    index: int,
    entry: Entry,
    corpus: Corpus,
    held_out: dict[tuple[str, str], int],
    cache: Path,
) -> RetroDataset:
    retro, is_divided = recipe.model.retro, entry.shares != (0, 1)
    stream = RetroDataset(
        corpus,
        range(*map(corpus.text.cut, entry.shares)),
        held_out.get(corpus.database.digests, corpus.database.count),
        retro,
        recipe.training.sequence_length // retro.chunk_size,
        recipe.model.vocab_size,
        cache,
        seeds.derive(recipe.training.seed, split, index),
    )
    if not stream.samples_per_epoch:
        giver, share = ("data.split", " or raise that share") if is_divided else ("its list", "")
        raise bad_data(
            f"{giver} gives {split} {len(stream.documents)} of the {corpus.text.documents:,} documents of "
            f"{entry.field} ({entry.source.path}), with {stream.chunks} chunks, and one sample needs "
            f"{stream.chunks_per_sample}; add text{share}{way_out(split)}"
        )
    return stream


def _order(streams: list[RetroDataset], weights: list[float]) -> str:
    mix = [
        (each.corpus.digests, each.documents, each.retrievable, each.chunks_per_sample, each.seed)
        for each in streams
    ]
    return sha256(repr((mix, weights, PATTERN_VERSION)).encode()).hexdigest()[:16]


def _warnings(split: SplitName, pairs: list[tuple[Entry, RetroDataset]]) -> Iterator[str]:
    """Each is of the worst source only."""
    some = pairs[:: -(-len(pairs) // SURVEYED_SOURCES)]
    share, path = max((stream.share_of_empty_places(), entry.source.path) for entry, stream in some)
    if share > USUAL_EMPTY_SHARE:
        yield (
            f"about {share:.0%} of the neighbors of the {split} chunks of {path} are missing, held out or "
            "from their own document, and are masked; index the text with data.split as its --split, "
            "or with more --neighbors"
        )
    share, path = max((stream.share_of_copies(), entry.source.path) for entry, stream in some)
    if share > USUAL_COPIED_SHARE:
        yield (
            f"about {share:.0%} of the {split} chunks of {path} retrieve a copy of themselves and of what "
            f"follows, so the {split} loss will be too low; remove duplicate documents, and keep a chunk's "
            "own document out of NeMo's map"
        )
