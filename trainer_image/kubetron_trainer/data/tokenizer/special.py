"""Keeps text that spells a special token, such as HTML's `</s>`, from becoming that token.

The library's own switch, `encode_special_tokens`, only passes over the list of added tokens. A Unigram or
WordLevel vocabulary holds the special tokens too, and BPE may merge its way to one. So text is encoded by a
copy of the rules in which each special token has an alias that no text holds, under the same id.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from hashlib import sha256

import numpy as np
import tokenizers

from kubetron.recipe.base import Json

MARK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use
_OWN_MARK = f"{MARK}\ufdd1"  # how one that a text itself holds is escaped
_PRINTED_MARK = repr(MARK)[1:-1]  # as a template writes it that prints a list, and does not use `tojson`

type SpannedIds = tuple[list[int], list[tuple[int, int]]]


class SpecialTokens:
    """The special tokens of a tokenizer, and the two ways to encode text around them."""

    def __init__(self, backend: tokenizers.Tokenizer, named: Iterable[str]) -> None:
        """`named` are those with a role, such as the end of a sequence, which some files fail to flag."""
        self._backend, roles = backend, set(named)
        ids = {
            token.content: number
            for number, token in backend.get_added_tokens_decoder().items()
            if (token.special or token.content in roles)
            and len(token.content) > 1  # a single character has no other way to be written
        }
        self.ids = frozenset(ids.values())
        self._aliases = {token: sha256(f"alias of {token}".encode()).hexdigest()[:32] for token in ids}
        spellings = "|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)"
        self._spelling = re.compile(spellings)
        self._first_character = re.compile(f"(?={spellings}).", re.DOTALL)
        printed = {token[0] + _PRINTED_MARK + token[1:]: token for token in ids}
        self._replacements = {_OWN_MARK: MARK, MARK: "", **printed, **self._aliases}
        self._rewritten = re.compile("|".join([_OWN_MARK, MARK, *map(re.escape, printed), spellings]))

    @cached_property
    def plain(self) -> tokenizers.Tokenizer:
        """The tokenizer that knows the special tokens only by their aliases."""
        if not self._aliases:
            return self._backend
        rules = json.loads(self._backend.to_str())
        for token in rules["added_tokens"]:
            if token["content"] in self._aliases:
                token |= {"content": self._aliases[token["content"]], "normalized": False}
        _rename(rules["model"], self._aliases)
        return backend_from(json.dumps(rules | {"post_processor": None}))

    def escape(self, text: str) -> str:
        text = text.replace(MARK, _OWN_MARK)
        return self._first_character.sub(rf"\g<0>{MARK}", text) if self._spelling.search(text) else text

    def encode_rendered(self, texts: list[str]) -> list[SpannedIds]:
        found = []
        encoded = self._backend.encode_batch(texts, add_special_tokens=False)
        for text, each in zip(texts, encoded, strict=True):
            ids = each.ids
            found.append((ids, each.offsets) if self._is_right(text, ids) else self._encode_by_aliases(text))
        return found

    def rendered_ids(self, texts: list[str]) -> list[list[int]]:
        encoded = (each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False))
        return [
            ids if self._is_right(text, ids) else self._encode_by_aliases(text)[0]
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def _is_right(self, text: str, ids: list[int]) -> bool:
        return not (MARK in text or _PRINTED_MARK in text or self._normalized_into_special(text, ids))

    def _normalized_into_special(self, text: str, ids: list[int]) -> bool:
        """Whether the normalizer may have made a special token of other text, as by lowering its case."""
        if self._backend.normalizer is None:
            return False
        return sum(map(self.ids.__contains__, ids)) > len(self._spelling.findall(text))

    def _encode_by_aliases(self, text: str) -> SpannedIds:
        replacements = self._replacements
        before, after = [0], [0]  # the places in `text` and in what is encoded that correspond
        for match in self._rewritten.finditer(text):
            start = after[-1] + match.start() - before[-1]
            before += match.span()
            after += start, start + len(replacements[match[0]])
        rewritten = self._rewritten.sub(lambda match: replacements[match[0]], text)
        encoded = self.plain.encode(rewritten, add_special_tokens=False)
        spans = np.interp(
            np.reshape(encoded.offsets, (-1, 2)), [*after, len(rewritten)], [*before, len(text)]
        )
        return encoded.ids, [(start, stop) for start, stop in spans.astype(int).tolist()]


def backend_from(rules: str) -> tokenizers.Tokenizer:
    """The tokenizer of this JSON, exactly.

    The library's parser may miss a number's last bit, and Unigram's scores would then break ties otherwise.
    """
    backend = tokenizers.Tokenizer.from_str(rules)
    if isinstance(backend.model, tokenizers.models.Unigram):
        model = json.loads(rules)["model"]
        pieces = [(piece, score) for piece, score in model["vocab"]]
        backend.model = tokenizers.models.Unigram(pieces, model["unk_id"], model["byte_fallback"])
    return backend


def _rename(model: Json, aliases: dict[str, str]) -> None:
    """Renames tokens in the `model` of a tokenizer.json, and drops the merges that make or use them."""
    if isinstance(model["vocab"], list):
        model["vocab"] = [[aliases.get(token, token), score] for token, score in model["vocab"]]
    else:
        model["vocab"] = {aliases.get(token, token): number for token, number in model["vocab"].items()}
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        prefix = len(model["continuing_subword_prefix"] or "")
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if not (left in aliases or right in aliases or left + right[prefix:] in aliases)
        ]
