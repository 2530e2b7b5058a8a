"""A preview as JSON, or as text that reads the same on a terminal and in a pipe."""

import sys
from collections.abc import Iterator
from typing import Any

from pydantic.alias_generators import to_camel
from rich.console import Console
from rich.text import Text

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.counts import SourceCounts, SourceUse, counted
from kubetron_trainer.show.preview import DataPreview
from kubetron_trainer.show.samples import ShownSample, Stretch

OPEN, CLOSE, ARROW, DIVIDER = "⟦", "⟧", "⟶", "┈"
_MARKS = OPEN + CLOSE + ARROW + DIVIDER


def printable(text: str) -> str:
    """The text with its invisible characters and our marks spelled out. It must not steer the terminal."""
    return "".join(
        each if each == "\n" or (each.isprintable() and each not in _MARKS) else ascii(each)[1:-1]
        for each in text
    )


def print_preview(preview: DataPreview) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    console = Console(soft_wrap=True)
    for line in _lines(preview):
        console.print(line)


def as_json(preview: DataPreview) -> dict[str, Any]:
    return {
        "samples": [_sample_as_json(sample) for sample in preview.samples],
        "sources": [_source_as_json(source, preview.recipe) for source in preview.sources],
        "steps": preview.recipe.training.steps,
        "warnings": preview.warnings,
    }


def _lines(preview: DataPreview) -> Iterator[Text]:
    recipe = preview.recipe
    for sample in preview.samples:
        yield from _sample_lines(sample)
        yield Text()
    steps, batch = (
        counted(recipe.training.steps, "step"),
        counted(recipe.training.global_batch_size, "sample"),
    )
    yield Text(f"Sources, over {steps} of {batch}", "bold")
    if not preview.sources:
        yield Text("None: data.format is mock, whose tokens are made up")
    for source in preview.sources:
        yield Text(printable(source.describe(recipe)))
        for line in source.counts.describe_left_out(recipe.training.sequence_length):
            yield Text(f"  {printable(line)}", "yellow")


def _sample_lines(sample: ShownSample) -> Iterator[Text]:
    tensors = sample.tensors
    tokens = counted(sum(tensors["is_text"]) if "is_text" in tensors else len(tensors["tokens"]), "token")
    learned = sum(map(bool, tensors["loss_mask"]))
    swapped = ", with its two parts swapped" if tensors.get("is_swapped") else ""
    yield Text(f"Sample {sample.number}: {tokens}, {learned:,} {OPEN}learned{CLOSE}{swapped}", "bold")
    for at, part in enumerate(sample.parts):
        if at:
            yield Text(DIVIDER * 8, "dim")
        yield Text.assemble(*map(_marked, part))
    for chunk, neighbors in enumerate(sample.neighbors):
        for text in neighbors:
            yield Text(f"{DIVIDER} neighbor of chunk {chunk}: " + printable(text).replace("\n", "\\n"), "dim")


def _marked(stretch: Stretch) -> Text:
    text = printable(stretch.text)
    if stretch.original is not None:
        text = f"{text.rstrip()} {ARROW} {printable(stretch.original)}"
    return Text(f"{OPEN}{text}{CLOSE}", "green") if stretch.is_learned else Text(text)


def _sample_as_json(sample: ShownSample) -> dict[str, Any]:
    shown = {"number": sample.number, "text": sample.text, "learned": sample.learned}
    texts = {"neighborTexts": sample.neighbors} if sample.neighbors else {}
    return shown | texts | {to_camel(name): values for name, values in sample.tensors.items()}


def _source_as_json(source: SourceUse, recipe: Recipe) -> dict[str, Any]:
    splits = {
        split: {"size": part.size, "epochs": source.epochs(split, recipe)}
        for split, part in source.parts.items()
    }
    counts = source.counts.model_dump(
        mode="json", include=SourceCounts.model_fields.keys() - {"format_version"}
    )
    epochs = splits["train"]["epochs"] if "train" in splits else 0
    return {"path": source.path, **counts, "epochs": epochs, "splits": splits}
