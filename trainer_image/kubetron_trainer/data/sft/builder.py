"""What the SFT formats share: how examples are divided between the splits, and blended.

Sources are blended only for training, and only if they have weights. Otherwise their examples are pooled, so
that an epoch has each once, and a packed sequence may hold those of several sources.
"""

import json
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.blend import PATTERN_VERSION
from kubetron_trainer.data.builder import FamilyDatasets, SplitBuilder
from kubetron_trainer.data.counts import LeftOut, SourceCounts, SourcePart
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.parallel import usable_cores
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.sft.dataset import ExampleRange, SftDataset, SingleEpoch
from kubetron_trainer.data.sft.files import ExampleEncoder, ExampleFile, ExampleWriter, holds_examples
from kubetron_trainer.data.sources import SourceEntry, disable_hint, open_source
from kubetron_trainer.data.tokenizer import TextTokenizer, tokenizer_for
from kubetron_trainer.data.types import EpochDataset, Splits
from kubetron_trainer.storage import atomic

CACHE_VERSION = 2  # part of each key: raise it when the same records would give other files
MOST_LONG_ANSWERS = 0.1  # of a source's. With more left out, what is left is another data set
MOST_WORKERS = 16  # which one process can keep fed with records


class SftSplitBuilder(SplitBuilder[SftDataset]):
    """Builds the splits of a format whose records are prompts with their answers."""

    def __init__(self, ctx: WorkerContext, family: FamilyDatasets) -> None:
        super().__init__(ctx, family)
        self._length = self.recipe.training.sequence_length
        self._packed_length = self._length if self.recipe.data.packing else None
        self._tokenizer = tokenizer = tokenizer_for(self.recipe)
        limit = self._length + 1  # the last token is only a label
        self._writer = ExampleWriter(self.encoder(tokenizer), tokenizer.vocabulary(), limit)
        self._fingerprint = tokenizer.fingerprint()
        # All are found first, so that a misspelled last path is not found after the rest are tokenized.
        entries = {_key(entry): entry for entry in self.all_entries}
        self._sources = {key: self._find(entry) for key, entry in entries.items()}
        self.files = {key: self._examples_of(source) for key, source in self._sources.items()}
        """The examples of each source, whose summary has its counts."""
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

    def files_of(self, entry: SourceEntry) -> list[Path]:
        path = Path(entry.source.path or "")
        return [path / "ids"] if holds_examples(path) else super().files_of(entry)

    def dataset(self, split: SplitName, entry: SourceEntry, seed: int) -> SftDataset:
        file = self.files[_key(entry)]
        examples = range(count := file.summary.examples)
        if not entry.is_whole and not (examples := _part_of(split, count, self.recipe.data.split)):
            raise bad_data(
                f"data.split gives {split} none of the {count} examples of {entry.field} "
                f"({entry.source.path}); add some, or list the source in data.train{disable_hint(split)}"
            )
        return SftDataset([ExampleRange(file, examples)], self.index_cache, seed, self._packed_length)

    def blend(self, split: SplitName, datasets: list[SftDataset]) -> EpochDataset:
        if self._is_weighted(split):
            return super().blend(split, datasets)
        pooled = replace(datasets[0], ranges=[each for dataset in datasets for each in dataset.ranges])
        return pooled if split == "train" else SingleEpoch(pooled)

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
        if not holds_examples(path := Path(entry.source.path or "")):
            return open_source(entry)
        file = ExampleFile.open(path.absolute(), "prepare them again")
        if file.summary.vocabulary != self._writer.vocabulary:
            raise bad_data(
                f"{entry.field}: {path} was prepared with another vocabulary than data.tokenizer has; "
                "prepare it again with this tokenizer"
            )
        if file.summary.settings != self._writer.encoder.settings:
            raise bad_data(
                f"{entry.field}: {path} was prepared with another format, chat template or arguments than "
                "the recipe has; give the same data.chatTemplate and data.chatTemplateArguments, "
                "or prepare it again"
            )
        return file

    def _examples_of(self, source: SourceReader | ExampleFile) -> ExampleFile:
        if isinstance(source, SourceReader):

            def write(draft: Path) -> None:
                self._writer.write([source], draft, min(MOST_WORKERS, usable_cores()), lambda count: None)

            return self._cached(source.identity, write)
        if source.lengths().max() <= self._length:
            return source
        return self._cached(
            source.summary.to_json(), lambda draft: source.write_fitted(draft, self._length + 1)
        )

    def _cached(self, identity: object, write: Callable[[Path], object]) -> ExampleFile:
        key = [CACHE_VERSION, self._fingerprint, self._writer.encoder.settings, self._length, identity]
        folder = self.cache / sha256(json.dumps(key).encode()).hexdigest()[:24]
        if not folder.exists():
            with atomic.writing(self.cache), atomic.drafting(folder) as draft:
                write(draft)
        return ExampleFile.open(folder, "delete that folder to have it made again")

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
        entries = self.entries[split]
        return split == "train" and len(entries) > 1 and any(entry.source.weight for entry in entries)


def _key(entry: SourceEntry) -> tuple[str, bool]:
    """What tells sources apart. A folder that is held out may give other files than it does for training."""
    return entry.source.path or "", entry.held_out


def _part_of(split: SplitName, count: int, shares: list[float]) -> range:
    """A split's part of `count` examples. One is left for each later split with a share, however small."""

    def start_of(index: int) -> int:
        if index == 0:
            return 0
        even = round(count * sum(shares[:index]) / sum(shares))
        return max(start_of(index - 1), min(even, count - sum(map(bool, shares[index:]))))

    return range(start_of(SPLITS.index(split)), start_of(SPLITS.index(split) + 1))
