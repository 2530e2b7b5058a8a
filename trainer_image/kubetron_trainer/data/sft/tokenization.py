"""Tokenizes chat and SQuAD records, once for each source, into arrays in the run's folder."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.data.readers import DataRecord, read_records
from kubetron_trainer.data.sft.example import SftExample, TokenizedExample, label_and_truncate
from kubetron_trainer.data.sources import SourceEntry, stamped_files
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.storage import atomic

FORMAT_VERSION = 1  # part of each key: raise it when the same records would give other files
EXAMPLES_AT_ONCE = 1024
ARRAYS = {"ids": np.int32, "learned": np.bool_, "ends": np.int64}


class RecordRenderer(NamedTuple):
    """How a format writes its records as the text of examples."""

    examples: Callable[[DataRecord], Iterator[SftExample]]
    delimiters: tuple[list[int], list[int]] = ([], [])
    """The ids that go before and after an example's text."""
    settings: object = None
    """Whatever else the text depends on. Its `repr` is hashed into the name of the cached tokens."""
    writes_special_tokens: bool = False


@dataclass(frozen=True)
class ExampleFile:
    """A source's tokenized examples. It opens nothing until it is read, so it can be sent to other ranks."""

    folder: Path
    digest: str
    examples: int
    lost_prompts: int
    lost_answers: int
    """With `lost_prompts`, how many examples were truncated, and where. These are keys of summary.json."""

    def lengths(self) -> NDArray[np.int64]:
        """The length of each example as the model reads it: its last token is only a label."""
        return np.diff(self._arrays["ends"]) - 1

    def read(self, example: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """An example's tokens, and which of them are learned."""
        part = slice(*self._arrays["ends"][example : example + 2])
        return self._arrays["ids"][part], self._arrays["learned"][part]

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.memmap(self.folder / name, dtype, "r") for name, dtype in ARRAYS.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}


class RecordTokenizer:
    """Turns the records of sources into files of tokenized examples."""

    def __init__(self, renderer: RecordRenderer, tokenizer: TextTokenizer, sequence_length: int) -> None:
        self._renderer, self._tokenizer = renderer, tokenizer
        self._most_tokens = sequence_length + 1  # the last is only a label

    def tokenize_sources(self, entries: list[SourceEntry], cache: Path) -> list[ExampleFile]:
        """The examples of each source, which are tokenized if `cache` does not have them."""
        # All are found first, so that a misspelled last path is not found after the rest are tokenized.
        found = [stamped_files(entry) for entry in entries]
        settings = [
            FORMAT_VERSION,
            self._tokenizer.fingerprint(),
            self._renderer.delimiters,
            self._most_tokens,
            repr(self._renderer.settings),
        ]
        files = []
        with atomic.writing(cache):
            for paths, stamps in found:
                folder = cache / sha256(json.dumps([*settings, stamps]).encode()).hexdigest()[:24]
                if not folder.exists():
                    with atomic.drafting(folder) as draft:
                        _write(self.tokenize_records(paths), draft)
                files.append(ExampleFile(folder, **json.loads((folder / "summary.json").read_bytes())))
        return files

    def tokenize_records(self, paths: list[Path]) -> Iterator[TokenizedExample]:
        """Reads, renders and tokenizes the records of these files."""
        examples = (example for path in paths for example in self._examples_in(path))
        tokenizer = self._tokenizer
        encode = (
            tokenizer.encode_rendered if self._renderer.writes_special_tokens else tokenizer.encode_with_spans
        )
        for some in batched(examples, EXAMPLES_AT_ONCE):
            encoded = encode([example.text for example in some])
            for example, (ids, spans) in zip(some, encoded, strict=True):
                yield label_and_truncate(example, ids, spans, self._renderer.delimiters, self._most_tokens)

    def _examples_in(self, path: Path) -> Iterator[SftExample]:
        examples = (example for record in read_records(path) for example in self._renderer.examples(record))
        if (first := next(examples, None)) is None:
            raise bad_data(f"{path} has no examples; remove it from the data's sources, or from its folder")
        yield first
        yield from examples


def _write(examples: Iterable[TokenizedExample], folder: Path) -> None:
    folder.mkdir(parents=True)
    digest, ends = sha256(), [0]
    counts: Counter[str] = Counter()
    with (folder / "ids").open("wb") as ids, (folder / "learned").open("wb") as learned:
        for tokens in examples:
            ids.write(tokens.ids.tobytes())
            learned.write(tokens.is_learned.tobytes())
            digest.update(tokens.ids.tobytes() + tokens.is_learned.tobytes())
            ends.append(ends[-1] + len(tokens.ids))
            counts.update(
                examples=1,
                lost_prompts=int(tokens.prompt_truncated),
                lost_answers=int(tokens.answer_truncated),
            )
    (folder / "ends").write_bytes(np.array(ends, ARRAYS["ends"]).tobytes())
    summary = {"digest": digest.hexdigest()[:16], **counts}
    (folder / "summary.json").write_text(json.dumps(summary), encoding="ascii")
