"""The place of a source of examples: which of them its epoch has had.

That is kept for each example, since an edit changes the pool that it is shuffled in, and the sequence that it
is packed into. Examples are numbered with those that are too long, so the numbers hold at any length.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kubetron_trainer import seeds
from kubetron_trainer.data.sft.dataset import ExampleRange, SftDataset, decode_numbers, encode_numbers
from kubetron_trainer.data.sft.files import ExampleFile
from kubetron_trainer.storage.data_state import SourcePlace, TrainedSource


def unread_examples(dataset: SftDataset, source: TrainedSource) -> SftDataset:
    """What is left of one source's epoch, packed and shuffled afresh."""
    ((file, examples),) = dataset.ranges
    is_read = np.isin(file.numbers()[: examples.stop], decode_numbers(source.place.examples))
    seed = seeds.derive(source.cut.seed, "unread", source.seed)
    return replace(dataset, only=encode_numbers(np.flatnonzero(~is_read)), seed=seed)


def examples_before(file: ExampleFile, share: float) -> int:
    """How many examples lie in that share of a source, which counts those that are too long."""
    return int(np.searchsorted(file.numbers(), round(share * file.numbered)))


def share_before(file: ExampleFile, example: int) -> float:
    return int(file.numbers()[example]) / file.numbered if example < file.summary.examples else 1


def with_examples_read(
    pool: list[TrainedSource], files: list[ExampleFile], cache: Path
) -> list[TrainedSource]:
    """Sources that were read as one dataset, each with its own examples in place of the pool's count."""
    first = pool[0]
    ranges = [
        ExampleRange(file, range(examples_before(file, source.cut.share)))
        for file, source in zip(files, pool, strict=True)
    ]
    numbers = [file.numbers()[: examples.stop] for file, examples in ranges]
    dataset = SftDataset(ranges, cache, first.seed, first.cut.length if first.cut.is_packed else None)
    if first.place.examples:  # only of a pool of one
        read = unread_examples(dataset, first).examples_read(0, first.place.samples)
    else:
        read = dataset.examples_read(first.place.epoch, first.place.samples)
    found, start = [], 0
    for source, own in zip(pool, numbers, strict=True):
        mine = own[read[(start <= read) & (read < start + len(own))] - start]
        examples = encode_numbers(np.union1d(mine, decode_numbers(source.place.examples)))
        found.append(
            source.model_copy(update={"place": SourcePlace(epoch=first.place.epoch, examples=examples)})
        )
        start += len(own)
    return found
