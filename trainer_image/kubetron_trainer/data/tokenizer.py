"""Finds a tokenizer's files, loads them, and turns text into tokens.

Turns text into tokens.

Finds a tokenizer's files, in a folder or on the hub.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from http import HTTPStatus
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from kubetron.huggingface.hub import asking_for, is_local
from kubetron.recipe.base import Json
from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.hub import wrap_errors

BERT_TOKENS = ("[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class TextTokenizer:
    rules: tokenizers.Tokenizer | None = None
    """None for bytes."""
    size: int = data.BYTES_VOCAB_SIZE
    end_of_document: int = data.BYTES_VOCAB_SIZE - 1
    opening: tuple[int, ...] = ()
    """What transformers puts before a prompt."""

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self.rules is None:
            return [list(text.encode()) for text in texts]
        return [encoded.ids for encoded in self.rules.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_spans(self, texts: list[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Also the characters that each token came from."""
        if self.rules is None:
            return [
                (list(text.encode()), [(at, at + 1) for at, each in enumerate(text) for _ in each.encode()])
                for text in texts
            ]
        return [(each.ids, each.offsets) for each in self.rules.encode_batch(texts, add_special_tokens=False)]

    def stops(self) -> tuple[str, ...]:
        """The text of the end of a document, and then of every token that was added to the vocabulary."""
        assert self.rules
        added = sorted(token.content for token in self.rules.get_added_tokens_decoder().values())
        return self.rules.id_to_token(self.end_of_document) or "", *added

    def fingerprint(self) -> str:
        return sha256(f"{self.end_of_document} {self.rules and self.rules.to_str()}".encode()).hexdigest()

    def vocabulary(self) -> str:
        """Of what each id stands for. Unlike `fingerprint`, no release of the library changes it."""
        words = sorted(self.rules.get_vocab().items()) if self.rules else None
        return sha256(json.dumps([words, self.end_of_document]).encode()).hexdigest()[:16]


def tokenizer_for(recipe: Recipe) -> TextTokenizer | None:
    """None if the run can do without. One that is at hand is checked anyway, but not downloaded for that."""
    chosen, kind = recipe.data.tokenizer, recipe.data.format
    reads_ids = recipe.model.family == "bert" or recipe.megatron.dataset.get("eod_mask_loss")
    is_needed = kind not in ("mock", "indexed") or (kind == "indexed" and reads_ids)
    if not (is_needed or (chosen.path and is_local(chosen.path))):
        return None
    tokenizer = load_tokenizer(chosen)
    if tokenizer.size > recipe.model.vocab_size:
        raise TrainingError(
            Cause.BAD_CONFIGURATION,
            f"data.tokenizer has {tokenizer.size} tokens, and model.vocabSize is {recipe.model.vocab_size}; "
            f"raise model.vocabSize to {tokenizer.size}, or use the model's own tokenizer",
        )
    return tokenizer


def load_tokenizer(chosen: data.Tokenizer) -> TextTokenizer:
    if chosen.type == "bytes":
        return TextTokenizer()
    path = chosen.path or ""
    with naming_faults(path, chosen.type):
        if chosen.type == "wordpiece":
            rules, end = _wordpiece(path, chosen.lowercase)
        else:
            rules, end = _gpt2(path) if chosen.type == "gpt2" else _hugging_face(path)
        opening = _opening(rules, path) if chosen.type == "huggingface" else ()
    return TextTokenizer(rules, max(rules.get_vocab().values()) + 1, end, opening)


def _opening(rules: tokenizers.Tokenizer, path: str) -> tuple[int, ...]:
    probe, settings = rules.encode("a"), settings_of(path)
    added = tuple(probe.ids[: probe.sequence_ids.index(0)]) if 0 in probe.sequence_ids else ()
    if not added and settings.get("add_bos_token") and (first := special_tokens(settings).get("bos_token")):
        return (_id_of(rules, first),)
    return added


def _hugging_face(path: str) -> tuple[tokenizers.Tokenizer, int]:
    rules = tokenizers.Tokenizer.from_file(require(path, "tokenizer.json"))
    rules.no_truncation()  # a saved tokenizer may have these on, and would silently cut every document
    rules.no_padding()
    for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
        settings = json.loads(text_beside(path, name) or "{}")
        if end := settings.get("eos_token"):
            return rules, _id_of(rules, end["content"] if isinstance(end, dict) else end)
        if isinstance(settings.get("eos_token_id"), int):
            return rules, settings["eos_token_id"]
    raise ValueError("no token ends a document: set eos_token in its tokenizer_config.json")


def _gpt2(path: str) -> tuple[tokenizers.Tokenizer, int]:
    vocabulary = require(path, "vocab.json")
    beside = Path(path).absolute().with_name(Path(path).name.removesuffix("vocab.json") + "merges.txt")
    merges = require(str(beside) if Path(path).is_file() else path, "merges.txt")
    rules = tokenizers.Tokenizer(models.BPE.from_file(vocabulary, merges))
    rules.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return rules, _id_of(rules, "<|endoftext|>")


def _wordpiece(path: str, lowercase: bool | None) -> tuple[tokenizers.Tokenizer, int]:
    lines = Path(require(path, "vocab.txt")).read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
    words = {word: number for number, word in enumerate(lines)}
    if lowercase is None:
        lowercase = not any(re.fullmatch("[A-Z][a-z]*", word) for word in words)
    rules = tokenizers.Tokenizer(models.WordPiece(words, unk_token="[UNK]"))
    rules.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    rules.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return rules, {token: _id_of(rules, token) for token in BERT_TOKENS}["[SEP]"]


def _id_of(rules: tokenizers.Tokenizer, token: str) -> int:
    if (number := rules.token_to_id(token)) is None:
        raise ValueError(f"its vocabulary has no {token}")
    return int(number)


@contextmanager
def naming_faults(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:  # which is all that the library raises for a bad file
        advice = "the type, and `volumes`" if is_local(path) else "and the type"
        raise TrainingError(
            Cause.BAD_CONFIGURATION,
            f"data.tokenizer.path: cannot load {path} as type {kind} "
            f"({' '.join(str(error).split())[:400]}); check the path, {advice}",
        ) from error


def text_beside(path: str, name: str) -> str | None:
    file = _find(str(Path(path).parent.absolute()) if Path(path).is_file() else path, name)
    return file.read_text(encoding="utf-8-sig") if file else None


def settings_of(path: str) -> Json:
    older, newer = (
        json.loads(text_beside(path, name) or "{}")
        for name in ("special_tokens_map.json", "tokenizer_config.json")
    )
    return {**older, **{name: value for name, value in newer.items() if value is not None}}


def special_tokens(settings: Json) -> dict[str, str]:
    """By their names in a chat template, such as `eos_token`."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {name: value["content"] if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def require(path: str, name: str) -> str:
    if (file := _find(path, name)) is None:
        raise FileNotFoundError(f"there is no {name} there")
    return str(file)


def _find(path: str, name: str) -> Path | None:
    if is_local(path):
        file = Path(path, name) if Path(path).is_dir() else Path(path)
        return file if file.is_file() else None
    with wrap_errors("data.tokenizer.path"), asking_for(path):
        return _download(path, name)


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
