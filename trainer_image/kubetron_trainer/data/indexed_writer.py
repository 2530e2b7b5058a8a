"""Tokenizes text into Megatron's .bin and .idx files, for `format: text` and `kubetron data prepare`.

It takes constant memory, where Megatron's own builder keeps a list of every sequence. It imports no torch.
"""

import re
import shutil
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.parallel import map_in_order
from kubetron_trainer.data.readers import Passage
from kubetron_trainer.data.readers.records import LONGEST_TEXT
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.data.tokenizer.bulk import BulkEncoder, DisagreementError, FlatIds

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


class PassageEncoder:
    """Tokenizes batches of passages. Each worker process gets a copy."""

    def __init__(self, tokenizer: TextTokenizer, sentences: bool) -> None:
        """With `sentences`, a document is a sequence for each sentence and nothing else, as BERT reads it."""
        self.tokenizer, self.sentences, self.bulk = tokenizer, sentences, BulkEncoder(tokenizer)

    def identity(self) -> list[object]:
        """All that decides which tokens a text gives. It is part of the name of cached tokens."""
        return [self.tokenizer.fingerprint(), self.sentences, self.tokenizer.documents()]

    def __call__(self, batch: PassageBatch) -> TokenBlock:
        dtype = token_type(self.tokenizer)
        if not self.sentences:
            ids, lengths = self.by_passage(batch)
            lengths = lengths[lengths > 0]
            return TokenBlock(ids.astype(dtype).tobytes(), lengths.astype(np.int32), np.ones_like(lengths))
        documents = self._by_sentence(batch.passages)
        sequences = list(chain.from_iterable(documents))
        return TokenBlock(
            np.fromiter(chain.from_iterable(sequences), dtype).tobytes(),
            np.array([len(sequence) for sequence in sequences], np.int32),
            np.array([len(document) for document in documents if document], np.int64),
        )

    def by_passage(self, batch: PassageBatch) -> FlatIds:
        """The ids of the passages, with those that open and end a document."""
        start, end = list(self.tokenizer.start_of_document), self.tokenizer.end_of_document
        ids, lengths = self._as_whole_documents(batch)
        places: list[int] = []
        tokens: list[int] = []
        added, first, opens = [], 0, batch.opens_document
        for passage, length in zip(batch.passages, lengths.tolist(), strict=True):
            before = start if opens else []
            after = [end] if passage.ends_document and end is not None else []
            places += [first] * len(before) + [first + length] * len(after)
            tokens += before + after
            added.append(len(before) + len(after))
            first, opens = first + length, passage.ends_document
        return FlatIds(np.insert(ids, places, tokens), lengths + added)

    def _as_whole_documents(self, batch: PassageBatch) -> FlatIds:
        """The ids of the passages. A cut changes none in a document that a record would give whole."""
        texts = [passage.text for passage in batch.passages]
        ids, lengths = self.bulk.encode(texts)
        stops = [at + 1 for at, passage in enumerate(batch.passages) if passage.ends_document]
        for start, stop in pairwise([0, *stops] if batch.opens_document else stops):
            if stop - start > 1 and len(text := "".join(texts[start:stop])) <= LONGEST_TEXT:
                whole = self.bulk.encode([text]).ids
                first, ends = lengths[:start].sum(), lengths[start:stop].cumsum()
                ids = np.concatenate([ids[:first], whole, ids[first + ends[-1] :]])
                lengths[start:stop] = np.diff(ends[:-1].clip(max=len(whole)), prepend=0, append=len(whole))
        return FlatIds(ids, lengths)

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
    read: Callable[[], Iterable[Passage]], encoder: PassageEncoder, prefix: Path, workers: int = 1
) -> TokenCounts:
    """Writes `prefix`.bin and .idx in the order of the text, so the files do not depend on `workers`.

    It calls `read` a second time if the text has to be tokenized again.
    """

    def write() -> TokenCounts:
        batches = in_batches(read())
        first = list(islice(batches, workers))  # no more processes are started than there is work for
        with closing(map_in_order(encoder, chain(first, batches), max(1, len(first)))) as blocks:
            return write_indexed(blocks, prefix, token_type(encoder.tokenizer))

    try:
        return write()
    except DisagreementError:
        print(
            "fastokens differs from the tokenizers library on this text; starting again without it",
            file=sys.stderr,
        )
    encoder.bulk.distrust()
    return write()


def in_batches(passages: Iterable[Passage]) -> Iterator[PassageBatch]:
    """Groups passages into batches of about `BATCH_CHARACTERS`. Only a very long document spans several."""
    batch, characters, opens, begun = [], 0, True, 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        begun = 0 if passage.ends_document else begun + len(passage.text)
        if characters >= BATCH_CHARACTERS and not 0 < begun <= LONGEST_TEXT:
            yield PassageBatch(batch, opens)
            batch, characters, opens = [], 0, passage.ends_document
    if batch:
        yield PassageBatch(batch, opens)


def write_indexed(blocks: Iterable[TokenBlock], prefix: Path, dtype: str) -> TokenCounts:
    """Writes the blocks as `prefix`.bin and .idx. They are synced when they are published."""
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
    return TokenCounts(documents, sequences, size // width)


def token_type(tokenizer: TextTokenizer) -> TokenType:
    """The narrowest type that the tokenizer's ids are stored in."""
    return "uint16" if tokenizer.size <= 1 << 16 else "int32"


def without_extension(path: str) -> str:
    """The prefix of an indexed pair, from itself or the name of either file."""
    return path[:-4] if path.endswith((".bin", ".idx")) else path
