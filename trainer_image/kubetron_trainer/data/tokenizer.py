"""Finds a tokenizer's files, in a folder or on the hub, loads them, and turns text into tokens."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256
from http import HTTPStatus
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from kubetron.huggingface.hub import is_local, wrap_hub_errors
from kubetron.recipe.base import Json
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer import hub
from kubetron_trainer.data.errors import RECIPE_FIELDS, SettingNames
from kubetron_trainer.errors import TrainingError

BERT_TOKENS = ("[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class TextTokenizer:
    """Turns text into ids, with a loaded tokenizer or byte by byte."""

    backend: tokenizers.Tokenizer | None = None
    """The tokenizers library's own object. None for bytes."""
    size: int = data.BYTES_VOCAB_SIZE
    end_of_document: int = data.BYTES_VOCAB_SIZE - 1
    opening: tuple[int, ...] = ()
    """What transformers puts before a prompt."""

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self.backend is None:
            return [list(text.encode()) for text in texts]
        return [encoded.ids for encoded in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_spans(self, texts: list[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """The ids of each text, and the characters that each token came from."""
        if self.backend is None:
            return [
                (list(text.encode()), [(at, at + 1) for at, each in enumerate(text) for _ in each.encode()])
                for text in texts
            ]
        return [
            (each.ids, each.offsets) for each in self.backend.encode_batch(texts, add_special_tokens=False)
        ]

    def stops(self) -> tuple[str, ...]:
        """The text of the end of a document, and then of every token that was added to the vocabulary."""
        assert self.backend
        added = sorted(token.content for token in self.backend.get_added_tokens_decoder().values())
        return self.backend.id_to_token(self.end_of_document) or "", *added

    def fingerprint(self) -> str:
        """A digest of all that decides the ids of a text. It is part of the name of cached tokens."""
        return sha256(f"{self.end_of_document} {self.backend and self.backend.to_str()}".encode()).hexdigest()

    def vocabulary(self) -> str:
        """A digest of what each id stands for. Unlike `fingerprint`, no library release changes it."""
        words = sorted(self.backend.get_vocab().items()) if self.backend else None
        return sha256(json.dumps([words, self.end_of_document]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class TokenizerFiles:
    """The files of a tokenizer. `path` is a hub id, a folder, or the first of them."""

    path: str
    names: SettingNames = RECIPE_FIELDS

    def require(self, name: str) -> str:
        """The path of a file that the tokenizer must have. If `path` is itself a file, that is the one."""
        if (file := self.find(name)) is None:
            raise FileNotFoundError(f"there is no {name} there")
        return str(file)

    def read(self, name: str) -> str | None:
        """The text of a file that lies beside the first, if there is one."""
        path = Path(self.path)
        folder = replace(self, path=str(path.parent.absolute())) if path.is_file() else self
        file = folder.find(name)
        return file.read_text(encoding="utf-8-sig") if file else None

    def settings(self) -> Json:
        """The settings that transformers saved, where its newer file wins over its older one."""
        older, newer = (
            json.loads(self.read(name) or "{}")
            for name in ("special_tokens_map.json", "tokenizer_config.json")
        )
        return {**older, **{name: value for name, value in newer.items() if value is not None}}

    @contextmanager
    def wrap_errors(self, kind: str) -> Iterator[None]:
        """Reports any failure to load the files as an error in the tokenizer's settings."""
        try:
            yield
        except TrainingError:
            raise
        except Exception as error:  # which is all that the library raises for a bad file
            advice = self.names.beside_tokenizer_path if is_local(self.path) else "and the type"
            raise TrainingError(
                Cause.BAD_CONFIGURATION,
                f"{self.names.tokenizer_path}: cannot load {self.path} as type {kind} "
                f"({' '.join(str(error).split())[:400]}); check the path, {advice}",
            ) from error

    def find(self, name: str) -> Path | None:
        if is_local(self.path):
            file = Path(self.path, name) if Path(self.path).is_dir() else Path(self.path)
            return file if file.is_file() else None
        with hub.wrap_errors(self.names.tokenizer_path), wrap_hub_errors(self.path, self.names.hub_token):
            return _download(self.path, name)


def tokenizer_for(recipe: Recipe) -> TextTokenizer:
    """The recipe's tokenizer, if the model's vocabulary can hold it."""
    tokenizer = load_tokenizer(recipe.data.tokenizer)
    if tokenizer.size > recipe.model.vocab_size:
        raise TrainingError(
            Cause.BAD_CONFIGURATION,
            f"data.tokenizer has {tokenizer.size} tokens, and model.vocabSize is {recipe.model.vocab_size}; "
            f"raise model.vocabSize to {tokenizer.size}, or use the model's own tokenizer",
        )
    return tokenizer


def local_tokenizer_for(recipe: Recipe) -> TextTokenizer | None:
    """Like `tokenizer_for`, for a run that can do without: one on disk is checked, and none is downloaded."""
    path = recipe.data.tokenizer.path
    return tokenizer_for(recipe) if path and is_local(path) else None


def load_tokenizer(chosen: data.Tokenizer, names: SettingNames = RECIPE_FIELDS) -> TextTokenizer:
    if chosen.type == "bytes":
        return TextTokenizer()
    files = TokenizerFiles(chosen.path or "", names)
    with files.wrap_errors(chosen.type):
        if chosen.type == "wordpiece":
            backend, end = _wordpiece(files, chosen.lowercase)
        else:
            backend, end = _gpt2(files) if chosen.type == "gpt2" else _hugging_face(files)
        opening = _opening(backend, files) if chosen.type == "huggingface" else ()
    return TextTokenizer(backend, max(backend.get_vocab().values()) + 1, end, opening)


def special_tokens(settings: Json) -> dict[str, str]:
    """The special tokens of the settings, by their names in a chat template, such as `eos_token`."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {name: value["content"] if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _opening(backend: tokenizers.Tokenizer, files: TokenizerFiles) -> tuple[int, ...]:
    probe, settings = backend.encode("a"), files.settings()
    added = tuple(probe.ids[: probe.sequence_ids.index(0)]) if 0 in probe.sequence_ids else ()
    if not added and settings.get("add_bos_token") and (first := special_tokens(settings).get("bos_token")):
        return (_id_of(backend, first),)
    return added


def _hugging_face(files: TokenizerFiles) -> tuple[tokenizers.Tokenizer, int]:
    backend = tokenizers.Tokenizer.from_file(files.require("tokenizer.json"))
    backend.no_truncation()  # a saved tokenizer may have these on, and would silently cut every document
    backend.no_padding()
    for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
        settings = json.loads(files.read(name) or "{}")
        if end := settings.get("eos_token"):
            return backend, _id_of(backend, end["content"] if isinstance(end, dict) else end)
        if isinstance(settings.get("eos_token_id"), int):
            return backend, settings["eos_token_id"]
    raise ValueError("no token ends a document: set eos_token in its tokenizer_config.json")


def _gpt2(files: TokenizerFiles) -> tuple[tokenizers.Tokenizer, int]:
    vocabulary = files.require("vocab.json")
    path = Path(files.path)
    beside = path.absolute().with_name(path.name.removesuffix("vocab.json") + "merges.txt")
    merges = (replace(files, path=str(beside)) if path.is_file() else files).require("merges.txt")
    backend = tokenizers.Tokenizer(models.BPE.from_file(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return backend, _id_of(backend, "<|endoftext|>")


def _wordpiece(files: TokenizerFiles, lowercase: bool | None) -> tuple[tokenizers.Tokenizer, int]:
    lines = Path(files.require("vocab.txt")).read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
    words = {word: number for number, word in enumerate(lines)}
    if lowercase is None:
        lowercase = not any(re.fullmatch("[A-Z][a-z]*", word) for word in words)
    backend = tokenizers.Tokenizer(models.WordPiece(words, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend, {token: _id_of(backend, token) for token in BERT_TOKENS}["[SEP]"]


def _id_of(backend: tokenizers.Tokenizer, token: str) -> int:
    if (number := backend.token_to_id(token)) is None:
        raise ValueError(f"its vocabulary has no {token}")
    return int(number)


def _download(path: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(path, name))
    except errors.LocalEntryNotFoundError as error:
        # A mirror's plain 404 comes this way too. An outage must not pass for a file that is absent.
        status = (
            error.__cause__.response.status_code if isinstance(error.__cause__, errors.HfHubHTTPError) else 0
        )
        if status != HTTPStatus.NOT_FOUND and try_to_load_from_cache(path, name) is None:
            raise
    except errors.EntryNotFoundError:
        pass
    return None
