"""Splits, blends and indexes a recipe's sources, the same way for every format that reads files.

Rank 0 does the work, and sends the result to the other ranks, so a dataset must hold no open file. A format
is a subclass of `SplitBuilder`. What depends on the family of the model, it is given as `FamilyDatasets`.
"""

import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.contract import OnRankZero, WorkerContext
from kubetron_trainer.data.counts import SourceCounts, SourcePart, SourceUse, batches_read, left_out_of
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.indexed import TokenRange
from kubetron_trainer.data.parts.tokens import TokenCache
from kubetron_trainer.data.readers.remote import RemoteFiles
from kubetron_trainer.data.sources import (
    SourceEntry,
    SplitEntries,
    disable_hint,
    entries_by_split,
)
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.tracking.arranger import SourceArranger
from kubetron_trainer.data.tracking.files import unproven_files
from kubetron_trainer.data.tracking.places import LaterSamples
from kubetron_trainer.data.types import Dataset, EpochDataset, Splits
from kubetron_trainer.open_files import allow_many_open_files
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.data_state import DataState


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


class SplitBuilder[D: EpochDataset](SourceArranger[D]):
    """Builds a recipe's splits from its sources. `D` is the dataset of one source in one split.

    A subclass opens the sources in its constructor, which may tokenize them.
    """

    def __init__(self, ctx: WorkerContext, family: FamilyDatasets) -> None:
        self.recipe, self.cache = ctx.recipe, ctx.run_dir.data_cache.absolute()
        self._family, self._batches, index_cache = family, batches_read(ctx.recipe), self.cache / "indices"
        self.remote = RemoteFiles.of_run(ctx.run_dir, ctx.recipe)
        entries = self.list_sources([name for name in SPLITS if name == "train" or self._batches[name]])
        super().__init__(ctx, entries, index_cache, self.remote)
        self.tokens = TokenCache.of(ctx)
        if not ctx.stage:  # whose pods write side by side
            with atomic.writing(self.cache):
                ctx.ensure_newest()
                atomic.remove_drafts(self.cache)
                atomic.remove_drafts(index_cache)

    def for_context(self, ctx: WorkerContext) -> Self:
        return type(self)(ctx, self._family)

    @classmethod
    def open_splits(cls, ctx: WorkerContext, family: FamilyDatasets, on_rank_0: OnRankZero) -> Splits:
        """Builds the splits on rank 0, and gives them to every rank. All ranks call it."""
        allow_many_open_files()
        # Compressed, since every rank fetches it, and a blend of thousands of files has megabytes.
        packed = on_rank_0(lambda: zlib.compress(pickle.dumps(cls(ctx, family).build())))
        splits: Splits = pickle.loads(zlib.decompress(packed))
        return splits

    def build(self) -> Splits:
        training, done = self.recipe.training, self.ctx.done
        datasets, train, order, state = self.arrange()
        blends: dict[SplitName, EpochDataset] = {"train": train}
        for split in datasets.keys() - blends:
            blends[split] = self.blend(split, datasets[split])
            blends[split].build_indices((self._batches[split] + 1) * training.global_batch_size)
        last_sample = self._last_sample(datasets["train"], state)
        # One batch is read ahead.
        train.build_indices(max(last_sample, done.samples) - state.first_sample + training.global_batch_size)
        sources = self._uses(datasets, blends, state)
        return Splits(
            train=LaterSamples(train, state.first_sample),
            validation=blends.get("validation"),
            test=blends.get("test"),
            order=order,
            validation_order=self.order_of("validation", held)
            if (held := datasets.get("validation"))
            else "",
            vocabulary=self.vocabulary(),
            sources=sources,
            warnings=(
                *left_out_of(sources, training.sequence_length),
                *self.warnings(datasets),
                *self.remote.warnings.values(),
                *unproven_files(done.data or DataState(), self.stamps),
            ),
            samples_per_epoch=blends["train"].samples_per_epoch,
            last_sample=last_sample,
            state=state,
        )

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
        self, datasets: dict[SplitName, list[D]], blends: dict[SplitName, EpochDataset], state: DataState
    ) -> tuple[SourceUse, ...]:
        uses: dict[tuple[str, bool], SourceUse] = {}
        for split, some in datasets.items():
            parts = self.parts(split, some, blends[split])
            parts = _from_places(parts, state) if split == "train" and state.first_sample else parts
            for entry, part in zip(self.entries[split], parts, strict=True):
                path = entry.source.path or str(entry.source.sample)
                use = uses.setdefault((path, entry.held_out), SourceUse(path, self.counts_of(entry), {}))
                _, rate, offset = use.parts.get(split, SourcePart(0, 0))  # if it is listed twice
                use.parts[split] = SourcePart(part.size, rate + part.epochs_per_sample, offset + part.offset)
        return tuple(uses.values())

    def list_sources(self, splits: list[SplitName]) -> SplitEntries:
        """The sources of the splits that the run reads."""
        data = self.recipe.data
        entries = {
            split: listed for split, listed in entries_by_split(data, self.remote).items() if split in splits
        }
        for split, listed in entries.items():
            if not listed:
                raise bad_data(
                    f"data.blendFile: {data.blend_file} has no {split} data; add it{disable_hint(split)}"
                )
        return entries

    def tokens_per_sample(self, datasets: list[D], state: DataState) -> float:
        return self.recipe.training.sequence_length

    def _last_sample(self, datasets: list[D], state: DataState) -> int:
        training, done = self.recipe.training, self.ctx.done
        if training.epochs:
            return state.last_sample(training.epochs)
        if training.tokens and not training.steps:
            samples = (training.tokens - state.first_token) / self.tokens_per_sample(datasets, state)
            return state.first_sample + ceil(round(samples, 6))
        return done.samples + (training.steps - done.step) * training.global_batch_size


def _from_places(parts: list[SourcePart], state: DataState) -> list[SourcePart]:
    """Training's parts in an arrangement that an edit began, where each source has come some way already."""
    found, period = [], sum(source.count for source in state.sources)
    for part, source in zip(parts, state.sources, strict=True):
        rate = source.count / period / source.samples if period else part.epochs_per_sample
        found.append(
            SourcePart(part.size, rate, source.progress / source.samples - rate * state.first_sample)
        )
    return found
