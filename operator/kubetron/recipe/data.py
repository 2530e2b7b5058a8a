"""What the model reads."""

from typing import Literal

from pydantic import Field

from kubetron.recipe.section import NonNegative, Positive, Section, Text

BYTES_VOCAB_SIZE = 257  # every byte, and the end of a document

type SplitName = Literal["train", "validation", "test"]

SPLITS: tuple[SplitName, ...] = ("train", "validation", "test")


class Source(Section):
    path: Text | None = None
    """A file, or a folder of files, as the trainer sees it."""
    sample: Literal["pydoc"] | None = None
    """In place of `path`: `pydoc` is the text of Python's language reference, which every image has."""
    weight: Positive | None = None
    """This source's share of the samples. With no weights, sources count by their size."""


class Tokenizer(Section):
    type: Literal["none", "bytes", "huggingface"] = "none"
    """`bytes` needs no files and has 257 tokens. `none` is for mock data."""
    path: Text | None = None
    """With `huggingface`: a hub id or a folder."""


class Data(Section):
    format: Literal["mock", "text"] = "mock"
    """`mock` is made-up tokens, for trying a layout. `text` is plain text or JSON Lines, tokenized
    once and cached in the run's folder."""
    sources: list[Source] = Field([], max_length=10_000)
    """Where the data is."""
    text_field: Text = "text"
    """The key that holds the text in a JSON Lines record."""
    split: list[NonNegative] = Field([98, 1, 1], min_length=3, max_length=3)
    """The shares of each source for training, validation and test."""
    tokenizer: Tokenizer = Tokenizer()
    """Turns text into tokens. It cannot be edited after launch."""

    def has_split(self, name: SplitName) -> bool:
        return self.split[SPLITS.index(name)] > 0
