"""How documents become the indexed files of `format: text`."""

from collections.abc import Generator, Iterable, Iterator
from hashlib import sha256
from pathlib import Path

import numpy as np

from kubetron_trainer.data.counts import SourceCounts
from kubetron_trainer.data.indexed_writer import (
    PassageBatch,
    PassageEncoder,
    TokenBlock,
    in_batches,
    token_type,
    write_indexed,
)
from kubetron_trainer.data.parts.tokens import Arrays, PartEncoder
from kubetron_trainer.data.readers import Passage, SourceReader
from kubetron_trainer.data.readers.streams import Advance

FORMAT_VERSION = 3  # part of each key: raise it when the same text would give other files
PREFIX, DIGEST_FILE = "tokens", "tokens.sha256"


class TextParts(PartEncoder[PassageBatch]):
    """Tokenizes documents into a .bin and .idx pair, with its digest and its source's counts."""

    bytes_a_second = 1e7

    def __init__(self, encoder: PassageEncoder, text_field: str) -> None:
        self.tokenizer, self._encoder, self._text_field = encoder.tokenizer, encoder, text_field

    def settings(self) -> list[object]:
        return [FORMAT_VERSION, *self._encoder.identity(), self._text_field]

    def batches(self, reader: SourceReader, advance: Advance) -> Generator[PassageBatch]:
        yield from in_batches(reader.any_passages(self._text_field, advance))

    def encode(self, batch: PassageBatch) -> Arrays:
        block = self._encoder(batch)
        return [np.frombuffer(block.tokens, np.uint8), block.sequence_lengths, block.document_lengths]

    def write(self, blocks: Iterable[Arrays], source: SourceReader, folder: Path) -> None:
        source.ensure_text()
        digest = sha256()

        def digested() -> Iterator[TokenBlock]:
            for tokens, *lengths in blocks:
                digest.update(content := tokens.tobytes())
                yield TokenBlock(content, *lengths)

        folder.mkdir()
        write_indexed(digested(), folder / PREFIX, token_type(self.tokenizer))
        source.save_counts(folder)
        (folder / DIGEST_FILE).write_text(digest.hexdigest(), encoding="ascii")

    def distrust(self) -> None:
        self._encoder.bulk.distrust()


class PydocReader(SourceReader):
    """`sample: pydoc`: Python's language reference, with a document for each topic."""

    def __init__(self) -> None:
        from pydoc_data.topics import topics

        self._passages = [Passage(topics[name]) for name in sorted(topics)]
        self.files, self.stamps, self.counts = [], [], SourceCounts(files=0, records=len(topics))

    @property
    def identity(self) -> object:
        return self._passages

    def any_passages(self, text_field: str, advance: Advance) -> Generator[Passage]:
        self.has_text, self.counts.records = True, len(self._passages)
        yield from self._passages
