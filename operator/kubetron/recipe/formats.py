"""The traits of each `data.format`. Rules and the trainer read `data.traits`, and do not test the name."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FormatTraits:
    """What a format of data reads and holds."""

    has_sources: bool = True
    """Whether it reads anything, and so has an end."""
    is_text: bool = False
    """Whether it is documents, which the run tokenizes."""
    is_tokenized: bool = False
    """Whether a source is one set of files of tokens, and not a folder of any files."""
    has_neighbors: bool = False
    is_sft: bool = False
    """Whether it is prompts with their answers, each of its own length, and not a stream of text."""
    has_template: bool = False
    """Whether a chat template writes its records."""


FORMAT_TRAITS = {
    "mock": FormatTraits(has_sources=False),
    "text": FormatTraits(is_text=True),
    "indexed": FormatTraits(is_tokenized=True),
    "squad": FormatTraits(is_sft=True),
    "chat": FormatTraits(is_sft=True, has_template=True),
    "retro": FormatTraits(is_tokenized=True, has_neighbors=True),
}
