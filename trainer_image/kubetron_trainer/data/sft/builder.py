"""What the SFT formats share: how examples are divided between the splits, and blended.

Sources are blended only for training, and only if they have weights. Otherwise their examples are pooled, so
that an epoch has each once, and a packed sequence may hold those of several sources.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron_trainer.contract import WorkerContext
from kubetron_trainer.data.blend import PATTERN_VERSION
from kubetron_trainer.data.builder import FamilyDatasets, SplitBuilder
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.sft.dataset import ExampleRange, SftDataset, SingleEpoch
from kubetron_trainer.data.sft.tokenization import RecordRenderer, RecordTokenizer
from kubetron_trainer.data.sources import SourceEntry, disable_hint
from kubetron_trainer.data.tokenizer import TextTokenizer, tokenizer_for
from kubetron_trainer.data.types import EpochDataset


class SftSplitBuilder(SplitBuilder[SftDataset]):
    """Builds the splits of a format whose records are prompts with their answers."""

    def __init__(self, ctx: WorkerContext, family: FamilyDatasets) -> None:
        super().__init__(ctx, family)
        length = self.recipe.training.sequence_length
        self._packed_length = length if self.recipe.data.packing else None
        self._tokenizer = tokenizer = tokenizer_for(self.recipe)
        by_path = {entry.source.path: entry for entry in self.all_entries}
        records = RecordTokenizer(self.renderer(tokenizer), tokenizer, length)
        files = records.tokenize_sources(list(by_path.values()), self.cache)
        self._files = dict(zip(by_path, files, strict=True))

    @abstractmethod
    def renderer(self, tokenizer: TextTokenizer) -> RecordRenderer:
        """How this format's records become text."""

    def dataset(self, split: SplitName, entry: SourceEntry, seed: int) -> SftDataset:
        file = self._files[entry.source.path]
        examples = range(file.examples)
        if not entry.is_whole and not (
            examples := _examples_of(split, file.examples, self.recipe.data.split)
        ):
            raise bad_data(
                f"data.split gives {split} none of the {file.examples} examples of {entry.field} "
                f"({entry.source.path}); add some, or list the source in data.train{disable_hint(split)}"
            )
        return SftDataset([ExampleRange(file, examples)], self.index_cache, seed, self._packed_length)

    def blend(self, split: SplitName, datasets: list[SftDataset]) -> EpochDataset:
        if self._is_weighted(split):
            return super().blend(split, datasets)
        pooled = replace(datasets[0], ranges=[each for dataset in datasets for each in dataset.ranges])
        return pooled if split == "train" else SingleEpoch(pooled)

    def order_inputs(self, split: SplitName, datasets: list[SftDataset]) -> tuple[object, ...]:
        mix = [(file.digest, examples) for dataset in datasets for file, examples in dataset.ranges]
        inputs = mix, self.recipe.training.seed, self._packed_length
        if self._is_weighted(split):
            return *inputs, self.weights(split, datasets), PATTERN_VERSION
        return inputs

    def vocabulary(self) -> str:
        return self._tokenizer.vocabulary()

    def warnings(self, datasets: dict[SplitName, list[SftDataset]]) -> Iterator[str]:
        files, length = self._files.values(), self.recipe.training.sequence_length
        total = sum(file.examples for file in files)
        if prompts := sum(file.lost_prompts for file in files):
            yield (
                f"{prompts:,} of {total:,} examples are longer than training.sequenceLength, {length}, and "
                "lose part of their prompt, with the last answer kept; raise it to keep them whole"
            )
        if answers := sum(file.lost_answers for file in files):
            yield (
                f"{answers:,} of {total:,} examples have an answer that alone is too long for "
                f"training.sequenceLength, {length}, and lose its end; "
                "raise it, or the model learns not to stop"
            )

    def _is_weighted(self, split: SplitName) -> bool:
        entries = self.entries[split]
        return split == "train" and len(entries) > 1 and any(entry.source.weight for entry in entries)


def _examples_of(split: SplitName, count: int, shares: list[float]) -> range:
    """A split's part of `count` examples. One is left for each later split with a share, however small."""

    def start_of(index: int) -> int:
        if index == 0:
            return 0
        even = round(count * sum(shares[:index]) / sum(shares))
        return max(start_of(index - 1), min(even, count - sum(map(bool, shares[index:]))))

    return range(start_of(SPLITS.index(split)), start_of(SPLITS.index(split) + 1))
