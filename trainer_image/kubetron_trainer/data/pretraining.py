"""The formats `indexed` and `text`, which both train on Megatron's indexed files.

`indexed` reads the user's own. `text` first tokenizes each source into such files, once, in a cache.
Both divide a file between the splits by tokens, and leave the making of samples to the model's family.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from kubetron.recipe.schema.data import SplitName
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.blend import PATTERN_VERSION
from kubetron_trainer.data.builder import FamilyDatasets, SplitBuilder, TokenDatasetFactory
from kubetron_trainer.data.counts import SourceCounts
from kubetron_trainer.data.indexed import TokenFile, TokenRange, open_token_file, pair_of, prefix_of
from kubetron_trainer.data.indexed_writer import PassageEncoder
from kubetron_trainer.data.parts.text import DIGEST_FILE, PREFIX, PydocReader, TextParts
from kubetron_trainer.data.parts.tokens import TokenCache
from kubetron_trainer.data.prepared import (
    PreparedRecord,
    TokenizedSource,
    ensure_chosen_documents,
    read_prepared,
    recorded_end,
    shared_vocabulary,
)
from kubetron_trainer.data.sources import SourceEntry, open_source, too_little_text
from kubetron_trainer.data.tokenizer import TextTokenizer, local_tokenizer_for, tokenizer_for, with_documents
from kubetron_trainer.data.types import EpochDataset, Splits, dataset_options
from kubetron_trainer.storage import atomic


class _TokenSplitBuilder(SplitBuilder[EpochDataset]):
    def __init__(self, ctx: WorkerContext, family: FamilyDatasets) -> None:
        super().__init__(ctx, family)
        assert family.indexed  # the recipe's rules refuse these formats for any other family
        self._factory = family.indexed(self.recipe, self._tokenizer(family.indexed), self.index_cache)
        by_path = {entry.source.path: entry for entry in self.all_entries}
        self._files = dict(zip(by_path, self._open(list(by_path.values())), strict=True))

    @abstractmethod
    def _tokenizer(self, factory: type[TokenDatasetFactory]) -> TextTokenizer | None: ...

    @abstractmethod
    def _open(self, entries: list[SourceEntry]) -> list[TokenFile]: ...

    @abstractmethod
    def _documents(self) -> dict[str, str]: ...

    def build(self) -> Splits:
        return replace(super().build(), documents=self._documents())

    def dataset(self, split: SplitName, entry: SourceEntry, seed: int) -> EpochDataset:
        file = self._files[entry.source.path]
        start, end = (round(share * file.tokens) for share in entry.shares)
        dataset = self._factory.dataset(TokenRange(file, start, end), seed)
        if not dataset.samples_per_epoch:
            amount = f"{end - start} tokens of {entry.field} ({entry.source.path or entry.source.sample})"
            raise too_little_text(split, entry, amount, self._factory.least_text)
        return dataset

    def digest_of(self, entry: SourceEntry) -> str:
        """That of the pair, so that text and what `kubetron data prepare` makes of it are one source."""
        return self._files[entry.source.path].stamp.digest

    def order_inputs(self, split: SplitName, datasets: list[EpochDataset]) -> tuple[object, ...]:
        training, options, entries = self.recipe.training, dataset_options(self.recipe), self.entries[split]
        mix = [(self._files[each.source.path].digest, each.source.weight, each.shares) for each in entries]
        inputs = [mix, training.seed, training.sequence_length, options.get("short_sequence_probability")]
        if len(entries) > 1:
            inputs.append(PATTERN_VERSION)
        if split != "train":  # its losses are compared with each other, so which tokens count matters too
            inputs.append([float(value) for value in options.values()])
        if any(map(self._factory.regroups, datasets)):
            inputs.append("regrouped")
        return tuple(inputs)

    def warnings(self, datasets: dict[SplitName, list[EpochDataset]]) -> Iterator[str]:
        for path, file in self._files.items():
            if self.recipe.data.document_mask and len(file.dataset.document_indices) <= 2:
                yield (
                    f"{path} is a single document, so data.documentMask changes nothing in it; "
                    "if it holds several, prepare it with a record for each"
                )


class IndexedSplitBuilder(_TokenSplitBuilder):
    """Reads `format: indexed`: .bin and .idx pairs, where they lie."""

    @staticmethod
    def mapped_files(entry: SourceEntry) -> list[Path]:
        return pair_of(_prefix_here(entry))

    def counts_of(self, entry: SourceEntry) -> SourceCounts:
        file = self._files[entry.source.path]
        return SourceCounts(files=1, records=len(file.dataset.document_indices) - 1, tokens=file.tokens)

    def vocabulary(self) -> str:
        tokenizer = self._factory.tokenizer
        return self._recorded_vocabulary or (tokenizer.vocabulary() if tokenizer else "")

    def _documents(self) -> dict[str, str]:
        """Those that all the records agree on."""
        recorded = [set(record.documents.items()) for record in self._records.values()]
        return dict(sorted(set.intersection(*recorded))) if recorded else {}

    @cached_property
    def _records(self) -> dict[str, PreparedRecord]:
        """Of the sources that have one, by the source's name in a message."""
        entries = {entry.source.path: entry for entry in self.all_entries}
        found = {
            f"{entry.field}: {path}": read_prepared(prefix_of(_prefix_here(entry)))
            for path, entry in entries.items()
        }
        return {name: record for name, record in found.items() if record}

    def _tokenizer(self, factory: type[TokenDatasetFactory]) -> TextTokenizer | None:
        sources = [
            TokenizedSource(name, each.tokenizer, each.vocabulary) for name, each in self._records.items()
        ]
        self._recorded_vocabulary = shared_vocabulary(sources, self.recipe)
        ensure_chosen_documents(self._records, self.recipe)
        if not factory.needs_tokenizer(self.recipe):
            return local_tokenizer_for(self.recipe)
        # Other tools end a document with the end of a sequence.
        end = recorded_end(self._records) or "eos"
        return tokenizer_for(with_documents(self.recipe, {"documentEnd": end}))

    def _open(self, entries: list[SourceEntry]) -> list[TokenFile]:
        vocab_size = self._factory.vocab_size
        return [open_token_file(_prefix_here(entry), entry.field, vocab_size) for entry in entries]


class TextSplitBuilder(_TokenSplitBuilder):
    """Reads `format: text`: documents in any format that `readers` knows."""

    def vocabulary(self) -> str:
        assert self._factory.tokenizer
        return self._factory.tokenizer.vocabulary()

    def _documents(self) -> dict[str, str]:
        assert self._factory.tokenizer
        return self._factory.tokenizer.documents()

    def _tokenizer(self, factory: type[TokenDatasetFactory]) -> TextTokenizer:
        return tokenizer_for(self.recipe)

    def _open(self, entries: list[SourceEntry]) -> list[TokenFile]:
        assert self._factory.tokenizer
        encoder = PassageEncoder(self._factory.tokenizer, sentences=self._factory.reads_sentences)
        found = tokenize_sources(entries, encoder, self.recipe.data.text_field, self.tokens)
        self._counts = {entry.source.path: counts for entry, (_, counts) in zip(entries, found, strict=True)}
        return [file for file, _ in found]

    def counts_of(self, entry: SourceEntry) -> SourceCounts:
        return self._counts[entry.source.path]


def _prefix_here(entry: SourceEntry) -> str:
    return entry.pair_here(str(entry.source.path))


def tokenize_sources(
    entries: list[SourceEntry], encoder: PassageEncoder, text_field: str, cache: TokenCache
) -> list[tuple[TokenFile, SourceCounts]]:
    """The indexed files of each source of text, which are made if `cache` does not have them."""
    # All are listed first, so that a misspelled last path is not found after hours of tokenizing.
    readers = [open_source(entry) if entry.source.path else PydocReader() for entry in entries]
    folders, found = cache.tokenize(readers, TextParts(encoder, text_field)), []
    for entry, reader, folder in zip(entries, readers, folders, strict=True):
        with atomic.writing(folder):
            reader.recall_counts(folder)
            digest = (folder / DIGEST_FILE).read_text(encoding="ascii")[:16]
        file = open_token_file(str(folder / PREFIX), entry.field, encoder.tokenizer.size)
        reader.counts.tokens = file.tokens
        found.append((replace(file, digest=digest), reader.counts))
    return found
