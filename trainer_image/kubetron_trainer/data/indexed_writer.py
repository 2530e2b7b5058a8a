"""Tokenizes text into Megatron's .bin and .idx files, for `format: text` and `kubetron data prepare`.

It takes constant memory, where Megatron's own builder keeps a list of every sequence. It imports no torch.
"""

import re
import shutil
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.parallel import map_in_order
from kubetron_trainer.data.readers import Passage
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.storage import atomic

BATCH_CHARACTERS = 1 << 20
LONGEST_SENTENCE = 512  # Megatron's BERT data set drops the whole of a document that has a longer one
_SENTENCE_END = re.compile(
    r"""(?<=[.!?])\s+|(?<=[.!?]["')\u201d\u2019])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n"""
)

HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
MAGIC = b"MMIDIDX\0\0"
TYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float64",
    7: "float32",
    8: "uint16",
}


type TokenType = Literal["uint16", "int32"]


class TokenBlock(NamedTuple):
    """Whole documents as tokens, ready to be written."""

    tokens: bytes
    sequence_lengths: NDArray[np.int32]
    document_lengths: NDArray[np.int64]
    """In sequences."""


class PassageBatch(NamedTuple):
    """Passages that follow each other, as one piece of work."""

    passages: list[Passage]
    opens_document: bool
    """Whether the first begins a document, and does not go on with that of the batch before."""


@dataclass(frozen=True)
class PassageEncoder:
    """Tokenizes a batch of passages. Each worker process gets a copy."""

    tokenizer: TextTokenizer
    sentences: bool
    """Whether a document is a sequence for each sentence, with no token to end it, as BERT reads it."""

    def identity(self) -> list[object]:
        """All that decides which tokens a text gives. It is part of the name of cached tokens."""
        documents = (
            [] if self.sentences else [self.tokenizer.start_of_document, self.tokenizer.end_of_document]
        )
        return [self.tokenizer.fingerprint(), self.sentences, *documents]

    def __call__(self, batch: PassageBatch) -> TokenBlock:
        if self.sentences:
            documents = self._by_sentence(batch.passages)
        else:
            documents = [[tokens] for tokens in self.by_passage(batch) if tokens]
        sequences = list(chain.from_iterable(documents))
        return TokenBlock(
            np.fromiter(chain.from_iterable(sequences), token_type(self.tokenizer)).tobytes(),
            np.array([len(sequence) for sequence in sequences], np.int32),
            np.array([len(document) for document in documents if document], np.int64),
        )

    def by_passage(self, batch: PassageBatch) -> list[list[int]]:
        """The ids of each passage, with those that open and end a document."""
        start, end, opens = (
            self.tokenizer.start_of_document,
            self.tokenizer.end_of_document,
            batch.opens_document,
        )
        encoded = self.tokenizer.encode([passage.text for passage in batch.passages])
        for passage, tokens in zip(batch.passages, encoded, strict=True):
            if opens:
                tokens[:0] = start
            if (opens := passage.ends_document) and end is not None:
                tokens.append(end)
        return encoded

    def _by_sentence(self, passages: list[Passage]) -> list[list[list[int]]]:
        texts = [_SENTENCE_END.split(passage.text) for passage in passages]
        encoded = iter(self.tokenizer.encode(list(chain.from_iterable(texts))))
        return [
            [
                tokens[start : start + LONGEST_SENTENCE]
                for tokens in islice(encoded, len(sentences))
                for start in range(0, len(tokens), LONGEST_SENTENCE)
            ]
            for sentences in texts
        ]


class TokenCounts(NamedTuple):
    """How much a pair of indexed files holds."""

    documents: int
    sequences: int
    tokens: int


def tokenize_to_indexed(
    passages: Iterable[Passage], encoder: PassageEncoder, prefix: Path, workers: int = 1
) -> TokenCounts:
    """Writes `prefix`.bin and .idx in the order of the text, so the files do not depend on `workers`."""
    batches, dtype = in_batches(passages), token_type(encoder.tokenizer)
    with closing(map_in_order(encoder, batches, workers)) as blocks:
        return write_indexed(blocks, prefix, dtype)


def in_batches(passages: Iterable[Passage]) -> Iterator[PassageBatch]:
    """Groups passages into batches of about `BATCH_CHARACTERS`."""
    batch, characters, opens = [], 0, True
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= BATCH_CHARACTERS:
            yield PassageBatch(batch, opens)
            batch, characters, opens = [], 0, passage.ends_document
    if batch:
        yield PassageBatch(batch, opens)


def write_indexed(blocks: Iterable[TokenBlock], prefix: Path, dtype: str) -> TokenCounts:
    """Writes the blocks as `prefix`.bin and .idx, and syncs both."""
    code, width = {name: code for code, name in TYPES.items()}[dtype], np.dtype(dtype).itemsize
    documents = sequences = size = 0
    with ExitStack() as stack:
        data, index = (stack.enter_context(Path(f"{prefix}.{end}").open("wb")) for end in ("bin", "idx"))
        columns = [stack.enter_context(TemporaryFile(dir=prefix.parent)) for _ in range(3)]
        lengths, pointers, boundaries = columns
        boundaries.write(np.int64(0).tobytes())
        for block in blocks:
            sizes = block.sequence_lengths.astype(np.int64) * width
            lengths.write(block.sequence_lengths.tobytes())
            pointers.write((size + sizes.cumsum() - sizes).tobytes())
            boundaries.write((sequences + block.document_lengths.cumsum()).tobytes())
            size += data.write(block.tokens)
            sequences += len(block.sequence_lengths)
            documents += len(block.document_lengths)
        index.write(HEADER.pack(MAGIC, 1, code, sequences, documents + 1))
        for column in columns:
            column.seek(0)
            shutil.copyfileobj(column, index)
    for end in ("bin", "idx"):
        atomic.sync(Path(f"{prefix}.{end}"))
    return TokenCounts(documents, sequences, size // width)


def token_type(tokenizer: TextTokenizer) -> TokenType:
    """The narrowest type that the tokenizer's ids are stored in."""
    return "uint16" if tokenizer.size <= 1 << 16 else "int32"


def without_extension(path: str) -> str:
    """The prefix of an indexed pair, from itself or the name of either file."""
    return path[:-4] if path.endswith((".bin", ".idx")) else path
