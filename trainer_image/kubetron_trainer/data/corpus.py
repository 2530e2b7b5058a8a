"""Tokenizes each text source once, into Megatron's indexed files in the run's folder."""

import json
from collections.abc import Iterable
from dataclasses import replace
from hashlib import file_digest, sha256
from pathlib import Path
from uuid import uuid4

from kubetron_trainer.data.blend_file import Entry
from kubetron_trainer.data.readers import Passage, list_files, read_passages
from kubetron_trainer.data.samples import bad_data
from kubetron_trainer.data.token_files import TokenFile, inspect
from kubetron_trainer.data.tokenizing import Encoder, tokenize
from kubetron_trainer.storage import atomic

FORMAT_VERSION = 3  # part of each key: raise it when the same text would give other files


def tokenize_sources(entries: list[Entry], encoder: Encoder, text_field: str, cache: Path) -> list[TokenFile]:
    # All are opened first, so that a misspelled last path is not found after hours of tokenizing.
    opened = [_open(entry, text_field) for entry in entries]
    rules = [FORMAT_VERSION, encoder.tokenizer.fingerprint(), encoder.sentences]
    found = []
    with atomic.writing(cache):
        for entry, (description, passages) in zip(entries, opened, strict=True):
            folder = cache / sha256(json.dumps([*rules, description]).encode()).hexdigest()[:24]
            if not folder.exists():
                _write(passages, encoder, folder)
            file = inspect(str(folder / "tokens"), entry.field, encoder.tokenizer.size)
            found.append(replace(file, digest=(folder / "tokens.sha256").read_text(encoding="ascii")[:16]))
    return found


def _open(entry: Entry, text_field: str) -> tuple[object, Iterable[Passage]]:
    """What tells this text from any other, and the text, not yet read."""
    if entry.source.path is None:
        from pydoc_data.topics import topics

        passages = [Passage(topics[name]) for name in sorted(topics)]
        return passages, passages
    found, stamps = stamped_files(entry)
    return (text_field, stamps), (passage for file in found for passage in read_passages(file, text_field))


def stamped_files(entry: Entry) -> tuple[list[Path], list[tuple[str, int, int]]]:
    """A source's files, and what tells them from any others without a read."""
    try:
        found = {file: file.stat() for file in list_files(Path(entry.source.path or ""))}
    except OSError as error:
        raise bad_data(
            f"{entry.field}: cannot read {error.filename} ({error.strerror}); "
            "check the path, that `volumes` mounts it, and data.format"
        ) from error
    if not found:
        raise bad_data(f"{entry.field}: the folder {entry.source.path} has no files; check the path")
    return list(found), [(str(file), status.st_size, status.st_mtime_ns) for file, status in found.items()]


def _write(passages: Iterable[Passage], encoder: Encoder, folder: Path) -> None:
    draft = folder.with_name(f".draft-{uuid4().hex}")
    draft.mkdir(parents=True)
    tokenize(passages, encoder, draft / "tokens")  # in one process, with a thread on each core
    with (draft / "tokens.bin").open("rb") as written:
        atomic.write_atomically(draft / "tokens.sha256", file_digest(written, sha256).hexdigest())
    draft.rename(folder)
    atomic.sync(folder.parent)
