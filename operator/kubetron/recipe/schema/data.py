"""The schema of `data`: what the model reads."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from kubetron.recipe.base import Count, Json, NonNegative, ObjectName, Positive, Section, Text

BYTES_VOCAB_SIZE = 257  # every byte, and the end of a document
MAX_SOURCES = 10_000
# With `documentMask`, so many start in a sequence on average, at any token alike: in mock data, and so far as
# the planner knows, which reads no data.
DOCUMENTS_IN_A_SEQUENCE = 4
# What a template is given for each conversation, and so no argument can set.
CHAT_VARIABLES = ("messages", "tools", "add_generation_prompt", "strftime_now")

type SplitName = Literal["train", "validation", "test"]

SPLITS: tuple[SplitName, ...] = ("train", "validation", "test")


@dataclass(frozen=True, kw_only=True)
class FormatTraits:
    """What a format of data reads and holds. Rules and the trainer read these, and do not test its name."""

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
_TEXT_TO_INDEX = FormatTraits(is_text=True, has_neighbors=True)


def why_no_chat_argument(name: str) -> str | None:
    """The reason why an argument of a chat template cannot have this name, if there is one."""
    if name in (*CHAT_VARIABLES, "documents", "bos_token", "eos_token"):
        return "the record or the tokenizer gives it"
    return None if name.isidentifier() else "it is not the name of a variable"


class Source(Section):
    """One source of data, with its share of the blend."""

    path: Text | None = None
    """A file, a folder or a glob, as the trainer sees it or at an s3://, gs://, az:// or hf://datasets/ URL.
    With `indexed`: the prefix of a .bin and .idx
    pair, or either file. With `retro`, unless `retroIndex` is set: a folder that `kubetron data
    retro-index` wrote."""
    sample: Literal["pydoc"] | None = None
    """In place of `path`: `pydoc` is the text of Python's language reference, which every image has."""
    weight: Positive | None = None
    """This source's share of the samples. With no weights, sources count by their size."""
    knn_map: Text | None = None
    """With `retro`, where `path` is the prefix of a NeMo 1 data set: the file of its KNN map."""
    retrieval_set: Text | None = None
    """Beside `knnMap`: the prefix of the retrieval data set that the map points into."""


class Tokenizer(Section):
    """`data.tokenizer`: the kind of tokenizer, and where its files are."""

    type: Literal["none", "bytes", "huggingface", "gpt2", "wordpiece"] = "none"
    """`huggingface` is transformers' AutoTokenizer. `gpt2` reads vocab.json and merges.txt, and `wordpiece`
    vocab.txt. `bytes` needs no files and has 257 tokens. `none` is for mock, indexed and retro data."""
    path: Text | None = None
    """Where those files are: a hub id, or the path or URL of a folder or of the first of them."""
    lowercase: bool | None = None
    """With `wordpiece`: whether text loses its capitals and accents. Default: if the vocabulary has no
    capitals."""
    document_start: Text | None = None
    """The token that opens a document, as the vocabulary spells it, or `bos`, `eos` or `none`. Default: as
    the base model was trained."""
    document_end: Text | None = None
    """The token that ends a document, in the same way. Default: as the base model was trained."""

    @property
    def documents(self) -> dict[str, str]:
        """Those of `documentStart` and `documentEnd` that are set."""
        chosen = {"documentStart": self.document_start, "documentEnd": self.document_end}
        return {name: token for name, token in chosen.items() if token}

    @property
    def has_files(self) -> bool:
        return self.type not in ("none", "bytes")


class DataCache(Section):
    """`data.cache`: where runs share their tokenized data. Each namespace has a folder of its own in it."""

    claim_name: ObjectName | None = None
    """A PersistentVolumeClaim in the recipe's namespace, which every pod of those runs can mount. It has no
    effect outside a cluster."""
    path: Text | None = None
    """A folder, for `kubetron run` and Slurm. It has no effect on a cluster."""


class RetroIndexing(Section):
    """`data.retroIndex`: how the run finds its text's neighbors, as `kubetron data retro-index` would."""

    encoder: Text
    """The hub id or folder of a sentence-transformers model."""
    neighbors: int | None = Field(None, ge=1, le=256)
    """Stored for each chunk. Default: 8, or twice model.retro.neighbors if that is more."""
    search: Literal["auto", "exact", "approximate"] = "auto"
    """`auto` is exact up to 32,768 chunks."""
    probes: int = Field(32, ge=1, le=4096)
    """The lists that an approximate search reads for each chunk."""


class Data(Section):
    """`data`: the format, the sources of each split, and the tokenizer."""

    format: Literal["mock", "text", "indexed", "squad", "chat", "retro"] = "mock"
    """`mock` is made-up tokens, for trying a layout. `text` is plain text, JSON or tables, tokenized
    once and cached. `indexed` is Megatron's .bin and .idx files, which are only read.
    `squad` is questions on passages, from the hub if no source is given, and `chat` is conversations. With
    those two, only the answers are learned. `retro` is text with the neighbors of its chunks."""
    sources: list[Source] = Field([], max_length=MAX_SOURCES)
    """Where the data is. `split` divides each source."""
    train: list[Source] = Field([], max_length=MAX_SOURCES)
    """In place of `sources` and `split`: the sources to train on."""
    validation: list[Source] = Field([], max_length=MAX_SOURCES)
    """Beside `train`: the sources to evaluate on."""
    test: list[Source] = Field([], max_length=MAX_SOURCES)
    """Beside `train`: the sources to evaluate on once training has ended."""
    blend_file: Text | None = None
    """In place of `sources`: a file of paths, each perhaps after its weight. A .json file has such a list
    for each of train, valid and test, and also takes the place of `split`."""
    revision: Count | None = None
    """Set or raise it to go on with files that you have changed on purpose. Otherwise a file that changes, or
    is added to a source or removed from it, stops the run."""
    text_field: Text = "text"
    """The key or column that holds the text of a record."""
    split: list[NonNegative] = Field([98, 1, 1], min_length=3, max_length=3)
    """The shares of each source for training, validation and test. Training also has the share of a split
    that `evaluation` does not read."""
    packing: bool = False
    """With `squad` or `chat`: whether a sequence holds as many examples as fit, and not one. No example
    attends to another."""
    document_mask: bool = Field(False, exclude_if=lambda is_on: not is_on)
    """With `text`, `indexed` or `mock`, for a decoder: whether attention stays within a document, and does
    not reach those before it in the sequence. It changes no sample."""
    chat_template: Text | None = None
    """With `chat`: the path of a Jinja file, in place of the tokenizer's templates. An export gets it too."""
    chat_template_arguments: Json | None = None
    """With `chat`: variables of the template, as {enable_thinking: false}. They are defaults, for a record's
    `chat_template_kwargs` and for the requests that an export serves."""
    tokenizer: Tokenizer = Tokenizer()
    """Turns text into tokens. Default: that of initFrom.huggingface. It cannot be edited after launch."""
    retro_index: RetroIndexing | None = None
    """With `retro`: the sources are text, and the run indexes each of them on the CPU."""
    cache: DataCache | None = None
    """Where runs share their tokenized data. Default: the claim of storage.claimName, if that is set."""

    @property
    def traits(self) -> FormatTraits:
        traits = FORMAT_TRAITS[self.format]
        return _TEXT_TO_INDEX if self.retro_index and traits.has_neighbors else traits

    @property
    def is_sft(self) -> bool:
        return self.traits.is_sft

    @property
    def is_on_the_hub(self) -> bool:
        return self.format == "squad" and not (self.sources or self.blend_file or any(self.lists.values()))

    @property
    def lists(self) -> dict[SplitName, list[Source]]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def has_json_blend(self) -> bool:
        return (self.blend_file or "").lower().endswith(".json")

    def has_split(self, name: SplitName) -> bool:
        if self.is_on_the_hub:
            return name != "test"  # which its authors keep to themselves
        if any(self.lists.values()):
            return bool(self.lists[name])
        return self.has_json_blend or self.split[SPLITS.index(name)] > 0  # only the trainer sees the file
