"""Tokenizes each source of examples once, into the run's folder."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import batched
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from kubetron.recipe.schema.spec import Recipe
from kubetron_trainer.data.blend_file import Entry
from kubetron_trainer.data.chat import ChatTemplate
from kubetron_trainer.data.corpus import stamped_files
from kubetron_trainer.data.example import Example, Tokens, tokens_of
from kubetron_trainer.data.records import Record, read_records
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.data.squad import squad_examples
from kubetron_trainer.data.tokenizers import Tokenizer
from kubetron_trainer.storage import atomic

FORMAT_VERSION = 1  # part of each key: raise it when the same records would give other files
EXAMPLES_AT_ONCE = 1024
ARRAYS = {"ids": np.int32, "learned": np.bool_, "ends": np.int64}


@dataclass(frozen=True)
class ExampleFile:
    """It opens nothing until it is read, so that it can be sent to the other ranks."""

    folder: Path
    digest: str
    examples: int
    lost_prompts: int
    lost_answers: int

    def lengths(self) -> NDArray[np.int64]:
        """As the model reads them: an example's last token is only a label."""
        return np.diff(self._arrays["ends"]) - 1

    def read(self, example: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Its tokens, and which of them are learned."""
        part = slice(*self._arrays["ends"][example : example + 2])
        return self._arrays["ids"][part], self._arrays["learned"][part]

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: np.memmap(self.folder / name, dtype, "r") for name, dtype in ARRAYS.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}


class ExampleTokenizer:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, cache: Path) -> None:
        self._tokenizer, self._cache, self._room = tokenizer, cache, recipe.training.sequence_length + 1
        self._examples_in: Callable[[Record], Iterator[Example]] = squad_examples
        self._ends = (list(tokenizer.opening), [tokenizer.end_of_document])
        template = None
        if recipe.data.format == "chat":  # whose template writes the special tokens itself
            template = ChatTemplate.of(recipe.data.tokenizer.path or "", tokenizer.stops())
            self._examples_in, self._ends = template.examples, ([], [])
        self._rules = [FORMAT_VERSION, tokenizer.fingerprint(), self._ends, self._room, repr(template)]

    def files_of(self, entries: list[Entry]) -> list[ExampleFile]:
        # All are found first, so that a misspelled last path is not found after the rest are tokenized.
        found = [stamped_files(entry) for entry in entries]
        with atomic.writing(self._cache):
            return [self._file(paths, stamps) for paths, stamps in found]

    def _file(self, paths: list[Path], stamps: object) -> ExampleFile:
        folder = self._cache / sha256(json.dumps([*self._rules, stamps]).encode()).hexdigest()[:24]
        if not folder.exists():
            _write(self._tokenize(example for path in paths for example in self._read(path)), folder)
        return ExampleFile(folder, **json.loads((folder / "summary.json").read_bytes()))

    def _read(self, path: Path) -> Iterator[Example]:
        examples = (example for record in read_records(path) for example in self._examples_in(record))
        if (first := next(examples, None)) is None:
            raise bad_data(f"{path} has no examples; remove it from the data's sources, or from its folder")
        yield first
        yield from examples

    def _tokenize(self, examples: Iterable[Example]) -> Iterator[Tokens]:
        for some in batched(examples, EXAMPLES_AT_ONCE):
            encoded = self._tokenizer.encode_with_spans([example.text for example in some])
            for example, (ids, spans) in zip(some, encoded, strict=True):
                yield tokens_of(example, ids, spans, self._ends, self._room)


def _write(examples: Iterable[Tokens], folder: Path) -> None:
    draft = folder.with_name(f".draft-{uuid4().hex}")
    draft.mkdir(parents=True)
    digest, ends = sha256(), [0]
    counts: Counter[str] = Counter()
    with (draft / "ids").open("wb") as ids, (draft / "learned").open("wb") as learned:
        for tokens in examples:
            ids.write(tokens.ids.tobytes())
            learned.write(tokens.is_learned.tobytes())
            digest.update(tokens.ids.tobytes() + tokens.is_learned.tobytes())
            ends.append(ends[-1] + len(tokens.ids))
            counts.update(examples=1, lost_prompts=+tokens.lost_prompt, lost_answers=+tokens.lost_answer)
    (draft / "ends").write_bytes(np.array(ends, ARRAYS["ends"]).tobytes())
    for name in ARRAYS:
        atomic.sync(draft / name)
    atomic.write_atomically(draft / "summary.json", json.dumps({"digest": digest.hexdigest()[:16], **counts}))
    draft.rename(folder)
    atomic.sync(folder.parent)
