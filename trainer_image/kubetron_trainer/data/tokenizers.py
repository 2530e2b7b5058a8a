"""Turns text into tokens."""

import json
import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from kubetron.recipe.schema import data
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause
from kubetron_trainer.contract import TrainingError
from kubetron_trainer.data.tokenizer_files import (
    is_local,
    naming_faults,
    require,
    settings_of,
    special_tokens,
    text_beside,
)

BERT_TOKENS = ("[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class Tokenizer:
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


def tokenizer_for(recipe: Recipe) -> Tokenizer | None:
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


def load_tokenizer(chosen: data.Tokenizer) -> Tokenizer:
    if chosen.type == "bytes":
        return Tokenizer()
    path = chosen.path or ""
    with naming_faults(path, chosen.type):
        if chosen.type == "wordpiece":
            rules, end = _wordpiece(path, chosen.lowercase)
        else:
            rules, end = _gpt2(path) if chosen.type == "gpt2" else _hugging_face(path)
        opening = _opening(rules, path) if chosen.type == "huggingface" else ()
    return Tokenizer(rules, max(rules.get_vocab().values()) + 1, end, opening)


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
