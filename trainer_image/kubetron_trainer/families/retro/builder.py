"""The format `retro`: indexes of `kubetron data retro-index`, and NeMo 1's files.

A source is divided between the splits by whole documents. Where it retrieves from its own text, its held-out
documents are nobody's neighbors, or training would see them.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kubetron.recipe.schema.data import SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.blend import PATTERN_VERSION
from kubetron_trainer.data.builder import FamilyDatasets, SplitBuilder
from kubetron_trainer.data.cache import sample_pages
from kubetron_trainer.data.counts import SourceCounts
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed import checked_ids, pair_of, prefix_of
from kubetron_trainer.data.prepared import TokenizedSource, shared_vocabulary
from kubetron_trainer.data.sources import SourceEntry, SplitEntries, too_little_text
from kubetron_trainer.families.retro.dataset import RetroDataset
from kubetron_trainer.families.retro.index import (
    DOCUMENTS,
    MANIFEST,
    NEIGHBORS,
    TOKENS,
    IndexManifest,
    RetroCorpus,
    open_index,
    read_manifest,
)
from kubetron_trainer.families.retro.nemo import open_nemo

USUAL_MISSING_SHARE, USUAL_COPIED_SHARE = 0.05, 0.1
SAMPLED_SOURCES = 32


class RetroSplitBuilder(SplitBuilder[RetroDataset]):
    """Reads `format: retro`: text with the neighbors of its chunks."""

    def __init__(self, ctx: WorkerContext, family: FamilyDatasets) -> None:
        super().__init__(ctx, family)
        by_source = {entry.source: entry for entry in self.all_entries}
        opened = (_open_source(entry, self.recipe) for entry in self.as_indexes(list(by_source.values())))
        self._sources = dict(zip(by_source, opened, strict=True))
        self._vocabulary = _shared_vocabulary(self._sources.values(), self.recipe)

    @staticmethod
    def mapped_files(entry: SourceEntry) -> list[Path]:
        if nemo := _nemo_files(entry):
            text, knn_map, retrieval_set = nemo
            return [*pair_of(text), Path(knn_map), *pair_of(retrieval_set)]
        return [_folder_here(entry) / name for name in (TOKENS, DOCUMENTS, NEIGHBORS)]

    def as_indexes(self, entries: list[SourceEntry]) -> list[SourceEntry]:
        """The entries, each with the path of its index."""
        return entries

    def divide(self, entries: SplitEntries) -> None:
        super().divide(entries)
        self._first_held_out: dict[tuple[str, str], int] = {}
        """The first chunk of each database that no source may retrieve, by the database's digests."""
        for entry in sorted(entries["train"], key=lambda each: -each.shares[1]):  # the least share stands
            if (corpus := self._sources[entry.source].corpus).retrieves_itself and not entry.is_whole:
                document = corpus.text.document_at_share(entry.shares[1])
                self._first_held_out[corpus.database.digests] = corpus.database.first_chunk(document)

    def digest_of(self, entry: SourceEntry) -> str:
        return "".join(self._sources[entry.source].corpus.text.digests)

    def dataset(self, split: SplitName, entry: SourceEntry, seed: int) -> RetroDataset:
        corpus, model = self._sources[entry.source].corpus, self.recipe.model
        dataset = RetroDataset(
            corpus,
            documents=range(*map(corpus.text.document_at_share, entry.shares)),
            retrievable=self._first_held_out.get(corpus.database.digests, corpus.database.count),
            retro=model.retro,
            chunks_per_sample=self.recipe.training.sequence_length // model.retro.chunk_size,
            vocab_size=model.vocab_size,
            cache=self.index_cache,
            seed=seed,
        )
        if not dataset.samples_per_epoch:
            amount = (
                f"{len(dataset.documents)} of the {corpus.text.documents:,} documents of "
                f"{entry.field} ({entry.source.path}), with {dataset.chunks} chunks"
            )
            raise too_little_text(split, entry, amount, dataset.chunks_per_sample)
        return dataset

    def order_inputs(self, split: SplitName, datasets: list[RetroDataset]) -> tuple[object, ...]:
        mix = [
            (each.corpus.digests, each.documents, each.retrievable, each.chunks_per_sample, each.seed)
            for each in datasets
        ]
        inputs = mix, self.weights(split, datasets), PATTERN_VERSION
        # Losses are compared with each other, and those of release 0.1.0 were lowered by copies.
        return inputs if split == "train" else (*inputs, "copies masked")

    def vocabulary(self) -> str:
        return self._vocabulary

    def counts_of(self, entry: SourceEntry) -> SourceCounts:
        text = self._sources[entry.source].corpus.text
        return SourceCounts(files=1, records=text.documents, tokens=text.tokens.length)

    def warnings(self, datasets: dict[SplitName, list[RetroDataset]]) -> Iterator[str]:
        for split, some in datasets.items():
            yield from _neighbor_warnings(split, list(zip(self.entries[split], some, strict=True)))


class _RetroSource(NamedTuple):
    entry: SourceEntry
    corpus: RetroCorpus
    manifest: IndexManifest | None
    """None for NeMo's files."""


def _nemo_files(entry: SourceEntry) -> tuple[str, str, str] | None:
    """The text, the KNN map and the retrieval set, if the source is NeMo's."""
    path, knn_map, retrieval_set = entry.source.path, entry.source.knn_map, entry.source.retrieval_set
    if not (path and knn_map and retrieval_set):
        return None
    return entry.pair_here(path), entry.file_here(knn_map), entry.pair_here(retrieval_set)


def _folder_here(entry: SourceEntry) -> Path:
    if (folder := entry.folder_here([MANIFEST, TOKENS, DOCUMENTS, NEIGHBORS])) is None:
        raise bad_data(
            f"{entry.field}: {entry.source.path} is not a whole index; upload all of the --output of "
            "`kubetron data retro-index`, or for NeMo's files give knnMap and retrievalSet"
        )
    return folder


def _open_source(entry: SourceEntry, recipe: Recipe) -> _RetroSource:
    try:
        if nemo := _nemo_files(entry):
            opened = _RetroSource(entry, open_nemo(*nemo), None)
        else:
            manifest = read_manifest(folder := _index_folder(entry))
            opened = _RetroSource(entry, open_index(folder, manifest), manifest)
        _ensure_fits_recipe(opened, recipe)
    except OSError as error:
        raise bad_data(
            f"{entry.field}: cannot read {error.filename} ({error.strerror}); "
            "check the path, and that `volumes` mounts it"
        ) from error
    return opened


def _index_folder(entry: SourceEntry) -> Path:
    path = _folder_here(entry)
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


def _ensure_fits_recipe(opened: _RetroSource, recipe: Recipe) -> None:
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
        some = np.frombuffer(sample_pages(path), chunks.tokens.dtype)
        checked_ids(some if chunks.padding is None else some[some != chunks.padding], model.vocab_size, path)


def _shared_vocabulary(sources: Iterable[_RetroSource], recipe: Recipe) -> str:
    """The vocabulary that all indexes and the recipe have. Empty for NeMo's files alone, which name none."""
    known = [
        TokenizedSource(f"{entry.field}: {entry.source.path}", manifest.tokenizer, manifest.origin.vocabulary)
        for entry, _, manifest in sources
        if manifest
    ]
    return shared_vocabulary(known, recipe)


def _neighbor_warnings(split: SplitName, pairs: list[tuple[SourceEntry, RetroDataset]]) -> Iterator[str]:
    """Warns of missing neighbors and of copied text, each for the worst source only."""
    some = pairs[:: -(-len(pairs) // SAMPLED_SOURCES)]
    share, path = max((dataset.share_of_missing_neighbors(), entry.source.path) for entry, dataset in some)
    if share > USUAL_MISSING_SHARE:
        yield (
            f"about {share:.0%} of the neighbors of the {split} chunks of {path} are missing, held out or "
            "from their own document, and are masked; raise data.retroIndex.neighbors, or give "
            "`kubetron data retro-index` data.split as its --split, or more --neighbors"
        )
    share, path = max((dataset.share_of_copies(), entry.source.path) for entry, dataset in some)
    if share > USUAL_COPIED_SHARE:
        yield (
            f"about {share:.0%} of the {split} chunks of {path} retrieve a copy of themselves and of what "
            "follows, which is masked, so they have fewer neighbors; remove duplicate documents, and keep a "
            "chunk's own document out of NeMo's map"
        )
