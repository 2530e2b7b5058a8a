"""Splits, blends and indexes a recipe's sources, the same way for every format that reads files.

Rank 0 does the work, and sends the result to the other ranks, so a dataset must hold no open file. A format
is a subclass of `SplitBuilder`. What depends on the family of the model, it is given as `FamilyDatasets`.
"""

import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import ClassVar, NamedTuple

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.contract import OnRankZero, WorkerContext
from kubetron_trainer.data.blend import Blend
from kubetron_trainer.data.counts import SourceCounts, SourcePart, SourceUse, batches_read, left_out_of
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed import TokenRange
from kubetron_trainer.data.sources import (
    SourceEntry,
    SplitEntries,
    disable_hint,
    ensure_held_out,
    entries_by_split,
    open_source,
)
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.types import Dataset, EpochDataset, Splits
from kubetron_trainer.open_files import allow_many_open_files
from kubetron_trainer.storage import atomic


@dataclass(frozen=True)
class TokenDatasetFactory(ABC):
    """Makes a family's datasets from indexed files."""

    recipe: Recipe
    tokenizer: TextTokenizer | None
    """None only if `needs_tokenizer` allows it."""
    index_cache: Path

    reads_sentences: ClassVar[bool] = False
    """Whether text is to be tokenized as a sequence for each sentence."""

    @staticmethod
    @abstractmethod
    def needs_tokenizer(recipe: Recipe) -> bool:
        """Whether making samples takes a tokenizer, even where the text is already tokenized."""

    @property
    def vocab_size(self) -> int:
        """The bound on the ids in a file."""
        return self.recipe.model.vocab_size

    @property
    @abstractmethod
    def least_text(self) -> str:
        """What one sample needs, in the words of an error."""

    @abstractmethod
    def dataset(self, tokens: TokenRange, seed: int) -> EpochDataset: ...

    @abstractmethod
    def regroups(self, dataset: EpochDataset) -> bool:
        """Whether it joins or divides sequences where Megatron would not, which gives another order."""


class FamilyDatasets(NamedTuple):
    """A family's datasets, for the formats that serve several families."""

    mock: Callable[[Recipe, int], Dataset]
    """Makes one of made-up tokens, from a seed."""
    indexed: type[TokenDatasetFactory] | None
    """None for a family that reads only a format of its own."""


class SplitBuilder[D: EpochDataset](ABC):
    """Builds a recipe's splits from its sources. `D` is the dataset of one source in one split.

    A subclass opens the sources in its constructor, which may tokenize them.
    """

    def __init__(self, ctx: WorkerContext, family: FamilyDatasets) -> None:
        self.recipe, self.cache = ctx.recipe, ctx.run_dir.data_cache.absolute()
        self.index_cache = self.cache / "indices"
        self._batches = batches_read(ctx.recipe)
        self.entries = self.list_sources([name for name in SPLITS if name == "train" or self._batches[name]])
        with atomic.writing(self.cache):
            ctx.ensure_newest()
            atomic.remove_drafts(self.cache)
            atomic.remove_drafts(self.index_cache)

    @classmethod
    def open_splits(cls, ctx: WorkerContext, family: FamilyDatasets, on_rank_0: OnRankZero) -> Splits:
        """Builds the splits on rank 0, and gives them to every rank. All ranks call it."""
        allow_many_open_files()
        # Compressed, since a blend of thousands of files nears the 8 MB that torch's store takes.
        packed = on_rank_0(lambda: zlib.compress(pickle.dumps(cls(ctx, family).build())))
        splits: Splits = pickle.loads(zlib.decompress(packed))
        return splits

    def build(self) -> Splits:
        training = self.recipe.training
        datasets = {
            split: [
                self.dataset(split, entry, seeds.derive(training.seed, split, number))
                for number, entry in enumerate(entries)
            ]
            for split, entries in self.entries.items()
        }
        blends, orders = {}, {}
        for split, some in datasets.items():
            blends[split] = blend = self.blend(split, some)
            blend.build_indices((self._batches[split] + 1) * training.global_batch_size)  # one is read ahead
            orders[split] = sha256(repr(self.order_inputs(split, some)).encode()).hexdigest()[:16]
        sources = self._uses(datasets, blends)
        return Splits(
            train=blends["train"],
            validation=blends.get("validation"),
            test=blends.get("test"),
            order=orders["train"],
            validation_order=orders.get("validation", ""),
            vocabulary=self.vocabulary(),
            sources=sources,
            warnings=(*left_out_of(sources, training.sequence_length), *self.warnings(datasets)),
            samples_per_epoch=blends["train"].samples_per_epoch,
        )

    @abstractmethod
    def dataset(self, split: SplitName, entry: SourceEntry, seed: int) -> D:
        """The dataset of one source in one split. It refuses a source that is too small for a sample."""

    @abstractmethod
    def order_inputs(self, split: SplitName, datasets: list[D]) -> tuple[object, ...]:
        """All that decides which sample an index of the split means.

        Checkpoints record a digest of its `repr`, so the same data must give the same one in every release.
        """

    @abstractmethod
    def vocabulary(self) -> str:
        """A digest of what each id stands for, or nothing if the files do not say."""

    @abstractmethod
    def counts_of(self, entry: SourceEntry) -> SourceCounts:
        """What the whole of a source holds."""

    def warnings(self, datasets: dict[SplitName, list[D]]) -> Iterable[str]:
        """Any besides those of what the sources' counts leave out."""
        return ()

    def parts(self, split: SplitName, datasets: list[D], blend: EpochDataset) -> list[SourcePart]:
        """What a split has of each of its sources."""
        weights, sizes = self.weights(split, datasets), [each.samples_per_epoch for each in datasets]
        total = sum(weights)
        return [SourcePart(size, weight / total / size) for size, weight in zip(sizes, weights, strict=True)]

    def _uses(
        self, datasets: dict[SplitName, list[D]], blends: dict[SplitName, EpochDataset]
    ) -> tuple[SourceUse, ...]:
        uses: dict[tuple[str, bool], SourceUse] = {}
        for split, some in datasets.items():
            for entry, part in zip(self.entries[split], self.parts(split, some, blends[split]), strict=True):
                path = entry.source.path or str(entry.source.sample)
                use = uses.setdefault((path, entry.held_out), SourceUse(path, self.counts_of(entry), {}))
                before = use.parts[split].epochs_per_sample if split in use.parts else 0  # if listed twice
                use.parts[split] = SourcePart(part.size, before + part.epochs_per_sample)
        return tuple(uses.values())

    def list_sources(self, splits: list[SplitName]) -> SplitEntries:
        """The sources of the splits that the run reads."""
        data = self.recipe.data
        entries = {split: listed for split, listed in entries_by_split(data).items() if split in splits}
        for split, listed in entries.items():
            if not listed:
                raise bad_data(
                    f"data.blendFile: {data.blend_file} has no {split} data; add it{disable_hint(split)}"
                )
        ensure_held_out(entries, self.files_of)
        return entries

    def files_of(self, entry: SourceEntry) -> list[Path]:
        """The files that hold a source's text."""
        return open_source(entry).files

    def blend(self, split: SplitName, datasets: list[D]) -> EpochDataset:
        return Blend(datasets, self.weights(split, datasets), self.index_cache)

    def weights(self, split: SplitName, datasets: list[D]) -> list[float]:
        """The weight of each source. With none given, sources count by their size."""
        pairs = zip(self.entries[split], datasets, strict=True)
        return [entry.source.weight or dataset.samples_per_epoch for entry, dataset in pairs]

    @property
    def all_entries(self) -> list[SourceEntry]:
        """Those of every split. A source that `data.split` divides is in each."""
        return [entry for listed in self.entries.values() for entry in listed]
