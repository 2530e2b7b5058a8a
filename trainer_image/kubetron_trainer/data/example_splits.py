"""Rank 0's work on examples: it tokenizes the sources, then splits, packs and blends them."""

from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from kubetron.recipe.schema.data import SPLITS, SplitName
from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer import seeds
from kubetron_trainer.data.blend import PATTERN_VERSION, Blend
from kubetron_trainer.data.blend_file import Entry, way_out
from kubetron_trainer.data.example_epochs import ExampleEpochs, HeldOut, Part
from kubetron_trainer.data.example_files import ExampleFile, ExampleTokenizer
from kubetron_trainer.data.samples import Samples, Splits, bad_data
from kubetron_trainer.data.tokenizers import Tokenizer


def example_splits(
    recipe: Recipe, entries: dict[SplitName, list[Entry]], tokenizer: Tokenizer, cache: Path
) -> Splits:
    by_path = {entry.source.path: entry for listed in entries.values() for entry in listed}
    tokenized = ExampleTokenizer(recipe, tokenizer, cache).files_of(list(by_path.values()))
    files = dict(zip(by_path, tokenized, strict=True))
    parts = {
        name: [_part(files[entry.source.path], entry, name, recipe) for entry in listed]
        for name, listed in entries.items()
    }
    room, seed = recipe.training.sequence_length if recipe.data.packing else None, recipe.training.seed

    def epochs(split: SplitName, some: list[Part], number: int = 0) -> ExampleEpochs:
        stream = ExampleEpochs(some, cache / "indices", seeds.derive(seed, split, number), room)
        assert stream.samples_per_epoch  # packs it here, and not on every rank
        return stream

    def order(split: SplitName, *causes: object) -> str:
        mix = [(file.digest, examples) for file, examples in parts[split]]
        return sha256(repr((mix, seed, room, *causes)).encode()).hexdigest()[:16]

    weights = [entry.source.weight for entry in entries["train"] if entry.source.weight]
    groups = [[part] for part in parts["train"]] if weights else [parts["train"]]
    streams = [epochs("train", group, number) for number, group in enumerate(groups)]
    train: Samples = streams[0]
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
