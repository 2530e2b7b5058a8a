"""Tokenizes SFT examples once, and splits, packs and blends them into datasets.

Tokenizes each source of examples once, into the run's folder.

Streams of samples that each hold one example, or with packing as many as fit.

Rank 0's work on examples: it tokenizes the sources, then splits, packs and blends them.
"""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import accumulate, batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.data.blend import PATTERN_VERSION, Blend
from kubetron_trainer.data.cache import cached
from kubetron_trainer.data.indexed import stamped_files
from kubetron_trainer.data.readers import DataRecord, read_records
from kubetron_trainer.data.sft.chat import ChatTemplate
from kubetron_trainer.data.sft.example import Example, Tokens, pack, tokens_of
from kubetron_trainer.data.sft.squad import squad_examples
from kubetron_trainer.data.sources import Entry, way_out
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.types import Dataset, Sample, Shuffle, Splits, bad_data
from kubetron_trainer.storage import atomic

FORMAT_VERSION = 1  # part of each key: raise it when the same records would give other files
EXAMPLES_AT_ONCE = 1024
ARRAYS = {"ids": np.int32, "learned": np.bool_, "ends": np.int64}


@dataclass(frozen=True)
class ExampleFile:
    """It opens nothing until it is read, so that it can be sent to the other ranks."""

    folder: Path
    digest: str
    examples: int
    lost_prompts: int
    lost_answers: int

    def lengths(self) -> NDArray[np.int64]:
        """As the model reads them: an example's last token is only a label."""
        return np.diff(self._arrays["ends"]) - 1

    def read(self, example: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Its tokens, and which of them are learned."""
        part = slice(*self._arrays["ends"][example : example + 2])
        return self._arrays["ids"][part], self._arrays["learned"][part]

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.memmap(self.folder / name, dtype, "r") for name, dtype in ARRAYS.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}


class ExampleTokenizer:
    def __init__(self, recipe: Recipe, tokenizer: TextTokenizer, cache: Path) -> None:
        self._tokenizer, self._cache, self._room = tokenizer, cache, recipe.training.sequence_length + 1
        self._examples_in: Callable[[DataRecord], Iterator[Example]] = squad_examples
        self._ends = (list(tokenizer.opening), [tokenizer.end_of_document])
        template = None
        if recipe.data.format == "chat":  # whose template writes the special tokens itself
            template = ChatTemplate.of(recipe.data.tokenizer.path or "", tokenizer.stops())
            self._examples_in, self._ends = template.examples, ([], [])
        self._rules = [FORMAT_VERSION, tokenizer.fingerprint(), self._ends, self._room, repr(template)]

    def files_of(self, entries: list[Entry]) -> list[ExampleFile]:
        # All are found first, so that a misspelled last path is not found after the rest are tokenized.
        found = [stamped_files(entry) for entry in entries]
        with atomic.writing(self._cache):
            return [self._file(paths, stamps) for paths, stamps in found]

    def _file(self, paths: list[Path], stamps: object) -> ExampleFile:
        folder = self._cache / sha256(json.dumps([*self._rules, stamps]).encode()).hexdigest()[:24]
        if not folder.exists():
            with atomic.drafting(folder) as draft:
                _write(self._tokenize(example for path in paths for example in self._read(path)), draft)
        return ExampleFile(folder, **json.loads((folder / "summary.json").read_bytes()))

    def _read(self, path: Path) -> Iterator[Example]:
        examples = (example for record in read_records(path) for example in self._examples_in(record))
        if (first := next(examples, None)) is None:
            raise bad_data(f"{path} has no examples; remove it from the data's sources, or from its folder")
        yield first
        yield from examples

    def _tokenize(self, examples: Iterable[Example]) -> Iterator[Tokens]:
        for some in batched(examples, EXAMPLES_AT_ONCE):
            encoded = self._tokenizer.encode_with_spans([example.text for example in some])
            for example, (ids, spans) in zip(some, encoded, strict=True):
                yield tokens_of(example, ids, spans, self._ends, self._room)


def _write(examples: Iterable[Tokens], folder: Path) -> None:
    folder.mkdir(parents=True)
    digest, ends = sha256(), [0]
    counts: Counter[str] = Counter()
    with (folder / "ids").open("wb") as ids, (folder / "learned").open("wb") as learned:
        for tokens in examples:
            ids.write(tokens.ids.tobytes())
            learned.write(tokens.is_learned.tobytes())
            digest.update(tokens.ids.tobytes() + tokens.is_learned.tobytes())
            ends.append(ends[-1] + len(tokens.ids))
            counts.update(examples=1, lost_prompts=+tokens.lost_prompt, lost_answers=+tokens.lost_answer)
    (folder / "ends").write_bytes(np.array(ends, ARRAYS["ends"]).tobytes())
    summary = {"digest": digest.hexdigest()[:16], **counts}
    (folder / "summary.json").write_text(json.dumps(summary), encoding="ascii")


class Part(NamedTuple):
    file: ExampleFile
    examples: range


@dataclass(frozen=True)
class SftDataset:
    """Each epoch has every example once. Its order is its own, and its packs are those of all epochs."""

    parts: list[Part]
    cache: Path
    seed: int
    room: int | None
    """The tokens in a packed sequence; None without packing."""

    @cached_property
    def samples_per_epoch(self) -> int:
        return int(self._packs()[0, -1]) + 1 if self.room else self._firsts[-1]

    def build_indices(self, samples: int) -> None:
        """Counting the samples has built them."""

    def __getitem__(self, index: int) -> Sample:
        epoch, place = divmod(index, self.samples_per_epoch)
        chosen = Shuffle(self.samples_per_epoch, seeds.derive(self.seed, "samples", epoch))[place]
        if not self.room:
            return _sample([self._read(chosen)])
        sequences, examples = self._packs()
        first, stop = np.searchsorted(sequences, [chosen, chosen + 1])
        return _sample([self._read(example) for example in examples[first:stop].tolist()])

    @cached_property
    def _firsts(self) -> list[int]:
        return list(accumulate((len(part.examples) for part in self.parts), initial=0))

    def _read(self, example: int) -> tuple[NDArray[Any], NDArray[Any]]:
        part = bisect_right(self._firsts, example) - 1
        file, examples = self.parts[part]
        return file.read(examples[example - self._firsts[part]])

    def _packs(self) -> NDArray[Any]:
        """The sequences' numbers in order, and beneath each an example that it holds."""

        def build() -> NDArray[Any]:
            lengths = [file.lengths()[examples.start : examples.stop] for file, examples in self.parts]
            sequences = pack(np.concatenate(lengths), self.room or 0, seeds.derive(self.seed, bits=32))
            order = sequences.argsort(kind="stable")
            return np.stack([sequences[order], order])

        parts = [(file.digest, examples) for file, examples in self.parts]
        return cached(self.cache, ("packs", parts, self.room, self.seed), build)


@dataclass(frozen=True)
class HeldOut:
    """One epoch, so that no example counts twice. The samples after it have nothing to learn."""

    epochs: SftDataset

    def __len__(self) -> int:
        return self.epochs.samples_per_epoch

    def __getitem__(self, index: int) -> Sample:
        return self.epochs[index] if index < len(self) else _sample([(np.zeros(2), np.zeros(2))])


def _sample(examples: list[tuple[NDArray[Any], NDArray[Any]]]) -> Sample:
    def joined(rows: list[NDArray[Any]], dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(rows).astype(dtype))

    return {
        "tokens": joined([ids[:-1] for ids, _ in examples], np.int64),
        "labels": joined([ids[1:] for ids, _ in examples], np.int64),
        "loss_mask": joined([is_learned[1:] for _, is_learned in examples], np.float32),
        "lengths": torch.tensor([len(ids) - 1 for ids, _ in examples]),
    }


def example_splits(
    recipe: Recipe, entries: dict[SplitName, list[Entry]], tokenizer: TextTokenizer, cache: Path
) -> Splits:
    by_path = {entry.source.path: entry for listed in entries.values() for entry in listed}
    tokenized = ExampleTokenizer(recipe, tokenizer, cache).files_of(list(by_path.values()))
    files = dict(zip(by_path, tokenized, strict=True))
    parts = {
        name: [_part(files[entry.source.path], entry, name, recipe) for entry in listed]
        for name, listed in entries.items()
    }
    room, seed = recipe.training.sequence_length if recipe.data.packing else None, recipe.training.seed

    def epochs(split: SplitName, some: list[Part], number: int = 0) -> SftDataset:
        stream = SftDataset(some, cache / "indices", seeds.derive(seed, split, number), room)
        assert stream.samples_per_epoch  # packs it here, and not on every rank
        return stream

    def order(split: SplitName, *causes: object) -> str:
        mix = [(file.digest, examples) for file, examples in parts[split]]
        return sha256(repr((mix, seed, room, *causes)).encode()).hexdigest()[:16]

    weights = [entry.source.weight for entry in entries["train"] if entry.source.weight]
    groups = [[part] for part in parts["train"]] if weights else [parts["train"]]
    streams = [epochs("train", group, number) for number, group in enumerate(groups)]
    train: Dataset = streams[0]
    if len(streams) > 1:
        train = blend = Blend(streams, weights, cache / "indices")
        blend.build_indices(0)
    held_out = {name: HeldOut(epochs(name, some)) for name, some in parts.items() if name != "train"}
    return Splits(
        train,
        held_out.get("validation"),
        order("train", weights, PATTERN_VERSION) if len(streams) > 1 else order("train"),
        held_out.get("test"),
        validation_order=order("validation") if "validation" in parts else "",
        vocabulary=tokenizer.vocabulary(),
        warnings=tuple(_truncation_warnings(tokenized, recipe.training.sequence_length)),
        samples_per_epoch=sum(stream.samples_per_epoch for stream in streams),
    )


def _part(file: ExampleFile, entry: Entry, split: SplitName, recipe: Recipe) -> Part:
    if entry.shares == (0, 1):
        return Part(file, range(file.examples))
    shares, index = recipe.data.split, SPLITS.index(split)

    def cut(before: int) -> int:
        """Leaves an example for each later split that has a share, however small."""
        if before == 0:
            return 0
        even = round(file.examples * sum(shares[:before]) / sum(shares))
        return max(cut(before - 1), min(even, file.examples - sum(map(bool, shares[before:]))))

    if not (examples := range(cut(index), cut(index + 1))):
        raise bad_data(
            f"data.split gives {split} none of the {file.examples} examples of {entry.field} "
            f"({entry.source.path}); add some, or list the source in data.train{way_out(split)}"
        )
    return Part(file, examples)


def _truncation_warnings(files: list[ExampleFile], length: int) -> Iterator[str]:
    total = sum(file.examples for file in files)
    if prompts := sum(file.lost_prompts for file in files):
        yield (
            f"{prompts:,} of {total:,} examples are longer than training.sequenceLength, {length}, and lose "
            "part of their prompt, with the last answer kept; raise it to keep them whole"
        )
    if answers := sum(file.lost_answers for file in files):
        yield (
            f"{answers:,} of {total:,} examples have an answer that alone is too long for "
            f"training.sequenceLength, {length}, and lose its end; raise it, or the model learns not to stop"
        )
