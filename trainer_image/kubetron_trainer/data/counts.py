"""What a source holds, what of it is left out, and how much of it a run reads.

The run's log, `kubetron data show` and `kubetron data prepare` all take their words from here.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from pydantic import ConfigDict, Field

from kubetron.recipe.schema.data import SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import VersionedRecord

REPORTED_SOURCES = 8


class LeftOut(StrEnum):
    """Why something in a source is not learned. The values are stored, as keys of its counts."""

    NO_TEXT = "noText"
    """A document whose text is empty or null."""
    MARKED_BAD = "markedBad"
    """A record whose label or weights say not to learn it."""
    EMPTY = "empty"
    """A record with no prompt or no answer."""
    LONG_ANSWER = "longAnswer"
    """An answer that alone is longer than a sequence. Without its end, it would teach the model to run on."""
    EARLY_ANSWER = "earlyAnswer"
    """An answer in the oldest turns of a conversation, which were cut."""
    PROMPT_PART = "promptPart"
    """Part of an example's prompt, or of its passage."""


class SourceCounts(VersionedRecord):
    """What a source holds. It grows as the source is read, and is stored beside the source's tokens."""

    model_config = ConfigDict(frozen=False)

    files: int
    passed_over: dict[str, str] = Field(default_factory=dict)
    """The reason for each file or folder that was not read, by its name within the source."""
    records: int = 0
    """Objects, rows and plain files, with those that are left out. In a file of tokens, its documents."""
    tokens: int = 0
    examples: int = 0
    """Like `answers` and `learned_tokens`, 0 for a source of documents."""
    answers: int = 0
    learned_tokens: int = 0
    left_out: Counter[LeftOut] = Field(default_factory=Counter)

    @property
    def all_answers(self) -> int:
        """Those that are learned, and those for which a sequence has no room."""
        return self.answers + self.left_out[LeftOut.LONG_ANSWER] + self.left_out[LeftOut.EARLY_ANSWER]

    def describe(self) -> str:
        held = [counted(self.files, "file"), counted(self.records, "record")]
        if not self.examples:
            return ", ".join([*held, counted(self.tokens, "token")])
        held += [counted(self.examples, "example"), counted(self.tokens, "token")]
        return f"{', '.join(held)}, of which {self.learned_tokens:,} are learned"

    def describe_left_out(self, length: int | None = None) -> Iterator[str]:
        """A sentence for each kind of thing that is not learned. `length` is training.sequenceLength."""
        setting, of_records = f"training.sequenceLength, {length}", f"of {self.records:,} records"
        if self.passed_over:
            yield f"passed over {summarize(self.passed_over)}; to read such a file, name it itself"
        if count := self.left_out[LeftOut.NO_TEXT]:
            yield f"passed over {count:,} {of_records}, whose text is empty or null"
        if count := self.left_out[LeftOut.MARKED_BAD]:
            yield f"{count:,} {of_records} are marked as not to be learned, and are left out"
        if count := self.left_out[LeftOut.EMPTY]:
            yield f"{count:,} {of_records} have an empty prompt or answer, and are left out"
        if count := self.left_out[LeftOut.LONG_ANSWER]:
            yield (
                f"{count:,} of {self.all_answers:,} answers are too long for {setting}, and are left out; "
                "raise it to learn them"
            )
        if count := self.left_out[LeftOut.PROMPT_PART]:
            early = self.left_out[LeftOut.EARLY_ANSWER]
            yield (
                f"{count:,} of {self.examples:,} examples are longer than {setting}, and lose part of their "
                f"prompt{f' and {early:,} of their earlier answers' if early else ''}, "
                "with the last answer kept; raise it to keep them whole"
            )


class SourcePart(NamedTuple):
    """What one split has of a source."""

    size: int
    """Its samples, or for SFT its examples."""
    epochs_per_sample: float
    """How far each sample of the whole split takes it."""
    offset: float = 0
    """The epochs to add, where it was read at another rate before an edit."""


@dataclass(frozen=True)
class SourceUse:
    """A source, with the part of it that each split reads."""

    path: str
    counts: SourceCounts
    parts: dict[SplitName, SourcePart]

    def epochs(self, split: SplitName, recipe: Recipe) -> float:
        """How often the split's part is read: by all steps of training, or by one evaluation."""
        samples = batches_read(recipe)[split] * recipe.training.global_batch_size
        epochs = self.parts[split].offset + samples * self.parts[split].epochs_per_sample
        return min(epochs, 1) if recipe.data.is_sft and split != "train" else epochs

    def describe(self, recipe: Recipe) -> str:
        unit = "example" if recipe.data.is_sft else "sample"
        reads = (
            f"{split} reads {_epochs(self.epochs(split, recipe))} of {counted(part.size, unit)}"
            for split, part in self.parts.items()
        )
        return f"{self.path}: {self.counts.describe()}; {', '.join(reads)}"


def batches_read(recipe: Recipe) -> dict[SplitName, int]:
    evaluation = recipe.evaluation
    validation = evaluation.batches if evaluation.every_steps else 0
    return {"train": recipe.training.steps, "validation": validation, "test": evaluation.test_batches}


def left_out_of(sources: Iterable[SourceUse], length: int) -> Iterator[str]:
    """A run's warnings of what is not learned, for the first few of what may be thousands of sources."""
    lines = [[f"{each.path}: {line}" for line in each.counts.describe_left_out(length)] for each in sources]
    lines = list(filter(None, lines))
    for found in lines[:REPORTED_SOURCES]:
        yield from found
    if more := len(lines[REPORTED_SOURCES:]):
        yield f"{more:,} more sources have files or records left out; `kubetron data show` lists them"


def summarize(passed_over: dict[str, str]) -> str:
    """Names the first few files for each reason."""
    by_reason: dict[str, list[str]] = {}
    for name, why in passed_over.items():
        by_reason.setdefault(why, []).append(name)
    return ", ".join(
        f"{', '.join(names[:3])}{f' and {len(names) - 3:,} more' if names[3:] else ''} ({why})"
        for why, names in by_reason.items()
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _epochs(epochs: float) -> str:
    number = f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
    return "1 epoch" if number == "1" else f"{number} epochs"
