"""What the SFT formats share: how examples are divided between the splits, and blended.

Sources are blended only for training, and only if they have weights. Otherwise their examples are pooled, so
that an epoch has each once, and a packed sequence may hold those of several sources.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.blend import PATTERN_VERSION
from kubetron_trainer.data.builder import FamilyDatasets, SplitBuilder
from kubetron_trainer.data.counts import LeftOut, SourceCounts, SourcePart
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.parts.tokens import name_of
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.sft import places
from kubetron_trainer.data.sft.dataset import ExampleRange, SftDataset, SingleEpoch
from kubetron_trainer.data.sft.files import (
    ARRAYS,
    SUMMARY,
    TOO_LONG,
    ExampleEncoder,
    ExampleFile,
    ExampleWriter,
    holds_examples,
)
from kubetron_trainer.data.sft.parts import ExampleParts
from kubetron_trainer.data.sources import SourceEntry, disable_hint, open_source
from kubetron_trainer.data.tokenizer import TextTokenizer, tokenizer_for
from kubetron_trainer.data.types import EpochDataset, Splits
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage import atomic
from kubetron_trainer.storage.data_state import DataState, SplitWeights, TrainedSource

MOST_LONG_ANSWERS = 0.1  # of a source's. With more left out, what is left is another data set
_REMAKE = "delete that folder to have it made again"


class SftSplitBuilder(SplitBuilder[SftDataset]):
    """Builds the splits of a format whose records are prompts with their answers."""

    def __init__(self, ctx: WorkerContext, family: FamilyDatasets) -> None:
        super().__init__(ctx, family)
        self._length = self.recipe.training.sequence_length
        self._packed_length = self._length if self.recipe.data.packing else None
        self._tokenizer = tokenizer = tokenizer_for(self.recipe)
        limit = self._length + 1  # the last token is only a label
        self._writer = ExampleWriter(self.encoder(tokenizer), tokenizer.vocabulary(), limit)
        self._parts = ExampleParts(self._writer, tokenizer, self._length)
        # All are found first, so that a misspelled last path is not found after the rest are tokenized.
        entries = {_key(entry): entry for entry in self.all_entries}
        self._sources = {key: self._find(entry) for key, entry in entries.items()}
        self.files = self._examples()
        """The examples of each source, whose summary has its counts."""
        self._lost: list[str] = []
        has_begun = any(ctx.run_dir.checkpoints.intact())
        for key, entry in entries.items():
            self._refuse_many_long_answers(entry, self.files[key], has_begun=has_begun)

    @abstractmethod
    def encoder(self, tokenizer: TextTokenizer) -> ExampleEncoder:
        """How this format's records become examples."""

    def build(self) -> Splits:
        stops = {stop for file in self.files.values() for stop in file.summary.stops}
        backend = self._tokenizer.backend
        spelled = {stop: (backend and backend.id_to_token(stop)) or f"token {stop}" for stop in sorted(stops)}
        return replace(super().build(), stop_tokens=spelled, end_of_sequence=self._tokenizer.end_of_sequence)

    @staticmethod
    def mapped_files(entry: SourceEntry) -> list[Path]:
        return [path / name for name in ARRAYS] if (path := _prepared_folder(entry)) else []

    def digest_of(self, entry: SourceEntry) -> str:
        return self.files[_key(entry)].summary.digest

    def kind_of(self, entry: SourceEntry) -> str:
        """Places and splits count examples, and another template may make more of the same records."""
        return f"{super().kind_of(entry)} {self.files[_key(entry)].numbered}"

    def folder_of(self, entry: SourceEntry) -> str:
        return str(self.files[_key(entry)].folder)

    def dataset(self, split: SplitName, entry: SourceEntry, seed: int) -> SftDataset:
        file = self.files[_key(entry)]
        examples = range(count := file.summary.examples)
        # At another length, other examples are too long, and an even cut would fall elsewhere.
        trained = None if entry.trained_share is None else places.examples_before(file, entry.trained_share)
        if entry.split and not (examples := _part_of(split, count, entry.split, trained)):
            raise bad_data(
                f"data.split gives {split} none of the {count} examples of {entry.field} "
                f"({entry.source.path}); add some, or list the source in data.train{disable_hint(split)}"
            )
        return SftDataset([ExampleRange(file, examples)], self.index_cache, seed, self._packed_length)

    def blend(self, split: SplitName, datasets: list[SftDataset]) -> EpochDataset:
        if self._is_weighted(split):
            return super().blend(split, datasets)
        pooled = replace(datasets[0], ranges=[each for dataset in datasets for each in dataset.ranges])
        watched = self.watched(self.entries[split], pooled)
        return watched if split == "train" else SingleEpoch(watched)

    def shares_of(self, entry: SourceEntry, dataset: SftDataset) -> tuple[float, float]:
        ((file, examples),) = dataset.ranges
        return places.share_before(file, examples.start), places.share_before(file, examples.stop)

    def unread(self, entry: SourceEntry, dataset: SftDataset, source: TrainedSource) -> SftDataset | None:
        return places.unread_examples(dataset, source) if source.place.examples else None

    def advanced(self, before: DataState, samples: int) -> list[TrainedSource]:
        if not (before.sources and before.sources[0].folder):  # of another format
            return super().advanced(before, samples)
        pools = [[each] for each in super().advanced(before, samples)]
        if before.is_pooled:
            pools = [[each.after(samples) for each in before.sources]]
        return [source for pool in pools for source in self._with_examples_read(pool)]

    def tokens_per_sample(self, datasets: list[SftDataset], state: DataState) -> float:
        tokens = [int(file.lengths()[: part.stop].sum()) for each in datasets for file, part in each.ranges]
        if state.is_pooled:
            return sum(tokens) / state.sources[0].samples
        means = [count / source.samples for count, source in zip(tokens, state.sources, strict=True)]
        return fmean(means, [source.count for source in state.sources])

    def _with_examples_read(self, pool: list[TrainedSource]) -> list[TrainedSource]:
        """It needs the examples as they were read. Without them, the epoch starts again."""
        present = {file.summary.digest: file for file in self.files.values()}
        try:
            files = [present.get(each.digest) or ExampleFile.open(Path(each.folder), "") for each in pool]
        except TrainingError:
            files = []
        if [file.summary.digest for file in files] == [source.digest for source in pool]:
            return places.with_examples_read(pool, files, self.index_cache)
        self._lost += [source.name for source in pool if source.place.samples]
        return [
            each.model_copy(update={"place": each.place.model_copy(update={"samples": 0})}) for each in pool
        ]

    def warnings(self, datasets: dict[SplitName, list[SftDataset]]) -> Iterator[str]:
        if self._lost:
            yield (
                f"the examples that were tokenized before the edit are gone from data/, so the place in "
                f"{', '.join(self._lost[:3])} is not known, and some examples of this epoch may be repeated"
            )

    def order_inputs(self, split: SplitName, datasets: list[SftDataset]) -> tuple[object, ...]:
        mix = [(file.summary.digest, examples) for dataset in datasets for file, examples in dataset.ranges]
        inputs = mix, self.recipe.training.seed, self._packed_length
        if self._is_weighted(split):
            return *inputs, self.weights(split, datasets), PATTERN_VERSION
        return inputs

    def vocabulary(self) -> str:
        return self._writer.vocabulary

    def counts_of(self, entry: SourceEntry) -> SourceCounts:
        source, summary = self._sources[_key(entry)], self.files[_key(entry)].summary
        if isinstance(source, SourceReader):  # what it passes over may have changed since it was cached
            return summary.model_copy(update={"passed_over": source.counts.passed_over})
        return summary

    def parts(self, split: SplitName, datasets: list[SftDataset], blend: EpochDataset) -> list[SourcePart]:
        if self._is_weighted(split):
            rates = [part.epochs_per_sample for part in super().parts(split, datasets, blend)]
        else:
            rates = [1 / blend.samples_per_epoch] * len(datasets)
        sizes = (len(dataset.ranges[0].examples) for dataset in datasets)
        return list(map(SourcePart, sizes, rates))

    def _find(self, entry: SourceEntry) -> SourceReader | ExampleFile:
        """A source's records, or the examples that `kubetron data prepare` made of them."""
        if not (path := _prepared_folder(entry)):
            return open_source(entry)
        file = ExampleFile.open(path.absolute(), "prepare them again")
        if file.summary.vocabulary != self._writer.vocabulary:
            raise bad_data(
                f"{entry.field}: {entry.source.path} was prepared with another vocabulary than "
                "data.tokenizer has; prepare it again with this tokenizer"
            )
        if file.summary.settings != self._writer.encoder.settings:
            raise bad_data(
                f"{entry.field}: {entry.source.path} was prepared with another format, chat template or "
                "arguments than the recipe has; give the same data.chatTemplate and "
                "data.chatTemplateArguments, or prepare it again"
            )
        return file

    def _examples(self) -> dict[tuple[str, bool], ExampleFile]:
        readers = {key: each for key, each in self._sources.items() if isinstance(each, SourceReader)}
        folders = dict(zip(readers, self.tokens.tokenize(list(readers.values()), self._parts), strict=True))
        return {
            key: self._fitted(each)
            if isinstance(each, ExampleFile)
            else ExampleFile.open(folders[key], _REMAKE)
            for key, each in self._sources.items()
        }

    def _fitted(self, prepared: ExampleFile) -> ExampleFile:
        if prepared.lengths().max() <= self._length:
            return prepared
        folder = self.cache / name_of([*self._parts.settings(), prepared.summary.to_json()])
        if not folder.exists():
            with atomic.writing(self.cache), atomic.drafting(folder, replace=False) as draft:
                prepared.write_fitted(draft, self._length + 1)
        return ExampleFile.open(folder, _REMAKE)

    def _refuse_many_long_answers(self, entry: SourceEntry, file: ExampleFile, *, has_begun: bool) -> None:
        """A run that has begun goes on with the rest, as long as there is any."""
        count, total = file.summary.left_out[LeftOut.LONG_ANSWER], file.summary.all_answers
        if not file.summary.examples or (count > max(1, MOST_LONG_ANSWERS * total) and not has_begun):
            raise bad_data(
                f"{entry.field}: {count:,} of the {total:,} answers in {entry.source.path} are too long for "
                f"training.sequenceLength, {self._length}, and one that is cut would teach the model not to "
                "stop; raise it, or remove those records"
            )

    def _is_weighted(self, split: SplitName) -> bool:
        return split == "train" and self.has_weights


def _prepared_folder(entry: SourceEntry) -> Path | None:
    """The folder of a source that holds tokenized examples, and not records."""
    path = entry.folder_here([SUMMARY, *ARRAYS], [TOO_LONG])
    return path if path and holds_examples(path) else None


def _key(entry: SourceEntry) -> tuple[str, bool]:
    """What tells sources apart. A folder that is held out may give other files than it does for training."""
    return entry.source.path or "", entry.held_out


def _part_of(split: SplitName, count: int, shares: SplitWeights, trained: int | None) -> range:
    """A split's part of `count` examples. One is left for each later split with a share, however small.

    `trained` is the size of training's part, if earlier steps have settled it.
    """

    def start_of(index: int) -> int:
        if index == 0:
            return 0
        if index == 1 and trained is not None:
            return trained
        even = round(count * sum(shares[:index]) / sum(shares))
        return max(start_of(index - 1), min(even, count - sum(map(bool, shares[index:]))))

    return range(start_of(SPLITS.index(split)), start_of(SPLITS.index(split) + 1))
