"""How records become a run's folders of examples."""

from collections import Counter
from collections.abc import Generator, Iterable
from itertools import batched
from pathlib import Path

import numpy as np

from kubetron_trainer.data.counts import LeftOut
from kubetron_trainer.data.parts.tokens import Arrays, PartEncoder
from kubetron_trainer.data.readers import DataRecord, SourceReader
from kubetron_trainer.data.readers.streams import Advance
from kubetron_trainer.data.sft.files import RECORDS_AT_ONCE, ExampleBlock, ExampleWriter
from kubetron_trainer.data.tokenizer import TextTokenizer

CACHE_VERSION = 3  # part of each key: raise it when the same records would give other files


class ExampleParts(PartEncoder[tuple[DataRecord, ...]]):
    """Tokenizes records into examples that fit a sequence."""

    bytes_a_second = 1.5e6

    def __init__(self, writer: ExampleWriter, tokenizer: TextTokenizer, length: int) -> None:
        self.tokenizer, self._writer = tokenizer, writer
        self._settings = [CACHE_VERSION, tokenizer.fingerprint(), writer.encoder.settings, length]

    def settings(self) -> list[object]:
        return self._settings

    def batches(self, reader: SourceReader, advance: Advance) -> Generator[tuple[DataRecord, ...]]:
        yield from batched(reader.records(advance), RECORDS_AT_ONCE)

    def encode(self, batch: tuple[DataRecord, ...]) -> Arrays:
        block = self._writer.encode(batch)
        listed = (
            block.lengths,
            list(block.stops.elements()),
            list(block.left_out.elements()),
            block.too_long,
        )
        return [block.ids, block.is_learned, *map(np.array, listed)]

    def write(self, blocks: Iterable[Arrays], source: SourceReader, folder: Path) -> None:
        self._writer.write_blocks(map(_as_block, blocks), [source], folder)


def _as_block(arrays: Arrays) -> ExampleBlock:
    lengths, stops, left_out, too_long = (each.tolist() for each in arrays[2:])
    return ExampleBlock(
        arrays[0], arrays[1], lengths, Counter(stops), Counter(map(LeftOut, left_out)), too_long
    )
