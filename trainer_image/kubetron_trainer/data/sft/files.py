"""A source's tokenized examples, as a folder of arrays with a record of what they hold and what was left out.

A run's cache and `kubetron data prepare` write the same kind of folder. Nothing here imports torch.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.counts import LeftOut, SourceCounts
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.parallel import map_in_order
from kubetron_trainer.data.readers import DataRecord, SourceReader
from kubetron_trainer.data.sft.example import TokenizedExample, fit
from kubetron_trainer.storage.records import RecordError, read_record

SUMMARY = "examples.json"
ARRAYS = {"ids": np.int32, "learned": np.bool_, "ends": np.int64}
TOO_LONG = "too-long"  # the numbers of the examples that were left out for their length, if there are any
RECORDS_AT_ONCE = 256
BYTES_FOR_A_WORKER = 1 << 22  # with less to do, a process takes longer to start than it saves


class ExampleEncoder(Protocol):
    """Turns a format's records into examples. Each worker process gets a copy."""

    @property
    def settings(self) -> str:
        """A digest of all but the tokenizer that decides the tokens."""

    def __call__(
        self, records: Iterable[DataRecord], left_out: Counter[LeftOut]
    ) -> Iterator[TokenizedExample]:
        """The examples, at their whole length. It counts the records that give none."""


class ExampleSummary(SourceCounts):
    """The counts of a folder of examples, and how its tokens were made."""

    digest: str
    """Of the tokens, and of which are learned."""
    vocabulary: str
    settings: str
    """Those of the `ExampleEncoder`."""
    stops: list[int]
    """The tokens that end its answers."""


@dataclass(frozen=True)
class ExampleFile:
    """A source's tokenized examples. It opens nothing until it is read, so it can be sent to other ranks."""

    folder: Path
    summary: ExampleSummary

    @classmethod
    def open(cls, folder: Path, fix: str) -> Self:
        """`fix` says what to do about a folder that is damaged."""
        try:
            summary = read_record(ExampleSummary, folder / SUMMARY)
            sizes = {name: (folder / name).stat().st_size for name in ARRAYS}
        except (OSError, RecordError) as error:
            raise bad_data(f"cannot read the examples in {folder} ({error}); {fix}") from None
        if sizes != {"ids": 4 * summary.tokens, "learned": summary.tokens, "ends": 8 * summary.examples + 8}:
            raise bad_data(f"the files in {folder} are not of the sizes that {SUMMARY} gives; {fix}")
        return cls(folder, summary)

    def lengths(self) -> NDArray[np.int64]:
        """The length of each example as the model reads it: its last token is only a label."""
        return np.diff(self._arrays["ends"]) - 1

    def numbers(self) -> NDArray[np.int64]:
        """Each example's number among all of its source's, which is the same at any sequence length."""
        return np.delete(np.arange(self.numbered), self._too_long())

    @property
    def numbered(self) -> int:
        return self.summary.examples + len(self._too_long())

    def _too_long(self) -> NDArray[np.int64]:
        path = self.folder / TOO_LONG
        return np.fromfile(path, np.int64) if path.exists() else np.empty(0, np.int64)

    def read(self, example: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """An example's tokens, and which of them are learned."""
        part = slice(*self._arrays["ends"][example : example + 2])
        return self._arrays["ids"][part], self._arrays["learned"][part]

    def write_fitted(self, folder: Path, limit: int) -> None:
        """Writes a copy in which no example has more than `limit` tokens."""

        def examples(numbers: Iterable[int]) -> Iterator[TokenizedExample]:
            for ids, is_learned in map(self.read, numbers):
                edges = np.flatnonzero(np.diff(is_learned, prepend=False, append=False)).tolist()
                yield TokenizedExample(ids, list(zip(edges[::2], edges[1::2], strict=True)))

        batches = batched(range(self.summary.examples), RECORDS_AT_ONCE)
        counts = _write((_block(examples(each), limit, Counter()) for each in batches), folder)
        counts["left_out"] += self.summary.left_out
        _save(self.summary.model_copy(update=counts), folder)

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.memmap(self.folder / name, dtype, "r") for name, dtype in ARRAYS.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}


def holds_examples(path: Path) -> bool:
    """Whether `path` is a folder of tokenized examples, and not of records."""
    return (path / SUMMARY).is_file() and any((path / name).is_file() for name in ARRAYS)


class ExampleBlock(NamedTuple):
    """The examples of some records, ready to be written."""

    ids: NDArray[np.int32]
    is_learned: NDArray[np.bool_]
    lengths: list[int]
    stops: Counter[int]
    """How many answers end in each token."""
    left_out: Counter[LeftOut]
    too_long: list[int]
    """The places in the block of the examples that it lacks."""


@dataclass(frozen=True)
class ExampleWriter:
    """Tokenizes sources into folders of examples."""

    encoder: ExampleEncoder
    vocabulary: str
    limit: int | None
    """The most tokens of an example. With None, all are left whole."""

    def write(
        self, sources: list[SourceReader], folder: Path, workers: int, advance: Callable[[int], None]
    ) -> ExampleSummary:
        """Writes the examples in the order of the records, so the files do not depend on `workers`."""
        workers = max(1, min(workers, sum(source.size for source in sources) // BYTES_FOR_A_WORKER))
        records = (record for source in sources for record in source.records(advance))
        with closing(map_in_order(self.encode, batched(records, RECORDS_AT_ONCE), workers)) as blocks:
            return self.write_blocks(blocks, sources, folder)

    def write_blocks(
        self, blocks: Iterable[ExampleBlock], sources: list[SourceReader], folder: Path
    ) -> ExampleSummary:
        """Writes all that the sources gave. They must have their counts once the blocks have ended."""
        counts = _write(blocks, folder)
        counts["left_out"] += sum((source.counts.left_out for source in sources), Counter())
        summary = ExampleSummary(
            vocabulary=self.vocabulary,
            settings=self.encoder.settings,
            files=sum(len(source.files) for source in sources),
            passed_over={
                f"{source.path}/{name}" if sources[1:] else name: why
                for source in sources
                for name, why in source.counts.passed_over.items()
            },
            records=sum(source.counts.records for source in sources),
            **counts,
        )
        if not summary.examples and not summary.left_out[LeftOut.LONG_ANSWER]:
            raise _no_examples(sources[0], summary)
        _save(summary, folder)
        return summary

    def encode(self, records: Iterable[DataRecord]) -> ExampleBlock:
        left_out: Counter[LeftOut] = Counter()
        return _block(self.encoder(records, left_out), self.limit, left_out)


def _no_examples(source: SourceReader, summary: ExampleSummary) -> Exception:
    reasons = list(summary.describe_left_out())
    if first := next(source.records(), None):
        reasons.append(f"the keys of the first are {', '.join(list(first.fields)[:10])}")
    why = f" ({'; '.join(reasons)})" if reasons else ""
    return bad_data(f"{source.path} has no examples{why}; repair it, or remove it from the sources")


def _block(
    examples: Iterable[TokenizedExample], limit: int | None, left_out: Counter[LeftOut]
) -> ExampleBlock:
    fitted = [each if limit is None else fit(each, limit, left_out) for each in examples]
    examples, too_long = list(filter(None, fitted)), [at for at, each in enumerate(fitted) if each is None]
    ids = np.concatenate([np.empty(0, np.int32), *(each.ids for each in examples)])
    is_learned, lengths = np.zeros(len(ids), np.bool_), [len(each.ids) for each in examples]
    offset, lasts = 0, []
    for example, length in zip(examples, lengths, strict=True):
        for start, end in example.answers:
            is_learned[offset + start : offset + end] = True
            lasts.append(offset + end - 1)
        offset += length
    return ExampleBlock(ids, is_learned, lengths, Counter(ids[lasts].tolist()), left_out, too_long)


def _write(blocks: Iterable[ExampleBlock], folder: Path) -> dict[str, Any]:
    """Writes the arrays, and returns the fields of their summary."""
    folder.mkdir(parents=True)
    digest, examples, tokens, learned_tokens = sha256(), 0, 0, 0
    stops: Counter[int] = Counter()
    left_out: Counter[LeftOut] = Counter()
    too_long: list[int] = []
    with ExitStack() as stack:
        ids, learned, ends = (stack.enter_context((folder / name).open("wb")) for name in ARRAYS)
        ends.write(np.int64(0).tobytes())
        for block in blocks:
            ids.write(block.ids.data)
            learned.write(block.is_learned.data)
            ends.write((tokens + np.cumsum(block.lengths, dtype=np.int64)).data)
            start = 0
            for length in block.lengths:  # an example at a time, as checkpoints have recorded it
                digest.update(block.ids.data[start : start + length])
                digest.update(block.is_learned.data[start : (start := start + length)])
            too_long += [examples + len(too_long) + at for at in block.too_long]
            examples, tokens = examples + len(block.lengths), tokens + len(block.ids)
            learned_tokens += int(block.is_learned.sum())
            stops, left_out = stops + block.stops, left_out + block.left_out
    if too_long:
        np.array(too_long, np.int64).tofile(folder / TOO_LONG)
    return {
        "digest": digest.hexdigest()[:16],
        "examples": examples,
        "answers": stops.total(),
        "tokens": tokens,
        "learned_tokens": learned_tokens,
        "left_out": left_out,
        "stops": sorted(stops),
    }


def _save(summary: ExampleSummary, folder: Path) -> None:
    (folder / SUMMARY).write_text(summary.model_dump_json(indent=1), encoding="utf-8")
