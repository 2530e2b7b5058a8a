"""Tokenizes each source once, into Megatron's indexed files in the run's folder."""

import json
import shutil
from collections.abc import Iterable, Iterator
from hashlib import file_digest, sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from kubetron.recipe.data import Source
from kubetron.report import Cause
from kubetron_trainer import files, generations, storage
from kubetron_trainer.assignment import Assignment, TrainingError
from kubetron_trainer.data.readers import Passage, list_files, read_passages
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.data.tokenizers import Tokenizer, load_tokenizer

FOLDER = "data"
FORMAT_VERSION = 1  # part of each key: raise it when the same text would give other files
BATCH_CHARACTERS = 1 << 21


class Corpus(NamedTuple):
    dataset: IndexedDataset
    digest: str
    """Of the tokens. Unlike the key, it stays the same when the files are only touched or moved."""


def tokenize_sources(assignment: Assignment) -> list[str]:
    """The key of each source's tokens. Only one rank may call it."""
    data, cache = assignment.recipe.data, assignment.folder / FOLDER
    tokenizer = load_tokenizer(assignment.recipe)
    # All are opened first, so that a misspelled last path is not found after hours of tokenizing.
    opened = [_open(source, index, data.text_field) for index, source in enumerate(data.sources)]
    keys = []
    with storage.writing(cache):
        generations.ensure_newest(assignment.folder, assignment.generation)
        for abandoned in cache.glob(".draft-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        for description, passages in opened:
            identity = json.dumps([FORMAT_VERSION, tokenizer.fingerprint, description])
            keys.append(sha256(identity.encode()).hexdigest()[:24])
            if not (cache / keys[-1]).exists():
                draft = cache / f".draft-{assignment.generation}"
                _write(passages, tokenizer, draft)
                draft.rename(cache / keys[-1])
                files.sync(cache)
    return keys


def open_corpus(run_folder: Path, key: str) -> Corpus:
    folder = run_folder / FOLDER / key
    try:
        digest = (folder / "tokens.sha256").read_text(encoding="ascii")
        return Corpus(IndexedDataset(str(folder / "tokens")), digest)
    except (OSError, AssertionError, ValueError) as error:
        raise TrainingError(
            Cause.STORAGE_ERROR,
            f"cannot read the tokens in {folder} ({error}); check that all nodes share `storage`, "
            "or delete that folder to have it made again",
        ) from error


def _open(source: Source, index: int, text_field: str) -> tuple[object, Iterable[Passage]]:
    """What tells this text from any other, and the text, not yet read."""
    if source.path is None:
        from pydoc_data.topics import topics

        passages = [Passage(topics[name]) for name in sorted(topics)]
        return passages, passages
    try:
        found = {file: file.stat() for file in list_files(Path(source.path))}
    except OSError as error:
        raise bad_data(
            f"data.sources[{index}].path: cannot read {error.filename} ({error.strerror}); "
            "check the path, and that `volumes` mounts it"
        ) from error
    if not found:
        raise bad_data(f"data.sources[{index}].path: the folder {source.path} has no files; check the path")
    stamps = [(str(file), status.st_size, status.st_mtime_ns) for file, status in found.items()]
    return (text_field, stamps), (passage for file in found for passage in read_passages(file, text_field))


def _write(passages: Iterable[Passage], tokenizer: Tokenizer, folder: Path) -> None:
    folder.mkdir(parents=True)
    dtype = np.uint16 if tokenizer.size <= 1 << 16 else np.int32
    builder = IndexedDatasetBuilder(str(folder / "tokens.bin"), dtype)
    for batch in _batches(passages):
        for passage, tokens in zip(batch, tokenizer.encode([passage.text for passage in batch]), strict=True):
            ended = [*tokens, tokenizer.end_of_document] if passage.ends_document else tokens
            builder.add_document(ended, [len(ended)])
    builder.finalize(str(folder / "tokens.idx"))
    with (folder / "tokens.bin").open("rb") as written:
        (folder / "tokens.sha256").write_text(file_digest(written, sha256).hexdigest(), encoding="ascii")
    for path in (*folder.iterdir(), folder):
        files.sync(path)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, characters = [], 0
    for passage in passages:
        batch.append(passage)
        characters += len(passage.text)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
