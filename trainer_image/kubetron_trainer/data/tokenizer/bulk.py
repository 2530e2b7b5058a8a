"""Encodes a large corpus with fastokens, for as long as it agrees with the tokenizers library.

fastokens is many times as fast, but it knows only BPE, and its regular expressions are PCRE2's and not
Oniguruma's, which read `$`, `\\h` and `{1,3}+` otherwise. So the library stays the judge. The two are
compared on a probe of many scripts, around each character that is new, and on a share of all texts.
"""

import random
import sys
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import fastokens
import numpy as np
from numpy.typing import NDArray
from tokenizers import models

from kubetron_trainer.data.tokenizer.text import TextTokenizer

SMALL_CORPUS = 1 << 20  # characters, which the library encodes in about the time that fastokens takes to load
COMPARED_SHARE = 1 / 128
_CONTEXT = 16  # characters on each side of a new one

# fmt: off
_PROBE_PIECES = (
    *map(chr, range(128)), *" " * 12, *"\n" * 4, "  ", "    ", "\r\n", "\n\n", " \n", "\t\t",
    *"\x85\xa0\u1680\u180e\u2003\u200b\u200d\u2028\u202f\u3000\ufeff\ufffd\u2581\ue000\U0010ffff",
    "the", "The", "HTTPServer", "snake_case", "'s", "'LL", "'\u017f", "\u2019t", "...", "://", "</", "=>",
    "7", "42", "2026", "1234567", "3.14", "\u0663\u0664", "\u0967\u0968", "\uff15", "\xbd", "\xb2", "\u2167",
    "Straße", "caf\xe9", "cafe\u0301", "\u0323\u0301", "\u0130\u0131", "\u01c5", "\ufb01", "\u212b", "Việt",
    "Привет", "ΟΔΟΣ", "λόγος", "Հայ", "ქართ", "שָׁלוֹם", "مَرْحَبًا", "ሰላም", "हिन्दी", "বাংলা", "தமிழ்",
    "ภาษาไทย", "ខ្មែរ", "မြန်မာ", "བོད་", "中文", "。", "ひらがな", "カタカナー", "ｶﾞ", "한국어",
    "\u1112\u1161\u11ab", "\U00020bb7", "\U0001d400", "😀", "👩🏽\u200d💻", "🇯🇵", "❤\ufe0f", "€", "∑",
)
# fmt: on


class FlatIds(NamedTuple):
    """The ids of several texts, one after the other."""

    ids: NDArray[np.uint32]
    lengths: NDArray[np.int64]


class DisagreementError(Exception):
    """fastokens gave other ids than the library, so none of its earlier ones can be trusted."""


class BulkEncoder:
    """Gives the ids of `TextTokenizer.encode`, as arrays. Each process that uses it compares for itself."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer, self._is_trusted = tokenizer, True
        self._characters = self._compared = 0
        self._is_new = np.arange(sys.maxunicode + 1) > 127

    def __reduce__(self) -> tuple[object, ...]:
        return BulkEncoder, (self._tokenizer,), {"_is_trusted": self._is_trusted}

    def distrust(self) -> None:
        """Leaves all further text to the library."""
        self._is_trusted = False

    def encode(self, texts: list[str]) -> FlatIds:
        """Raises DisagreementError, after which the caller must `distrust` it and begin again."""
        self._characters += sum(map(len, texts))
        if not self._is_trusted or self._characters < SMALL_CORPUS or self._fast is None:
            return self._by_library(texts)
        found = self._by_fastokens(self._fast, texts)
        ends = found.lengths.cumsum()
        for at in self._share_of(texts):
            (right,) = self._tokenizer.encode([texts[at]])
            if found.ids[ends[at] - found.lengths[at] : ends[at]].tolist() != right:
                raise DisagreementError
        if not self._agrees(self._fast, self._around_new_characters(texts)):
            raise DisagreementError
        return found

    @cached_property
    def _fast(self) -> fastokens.Tokenizer | None:
        """The same rules in fastokens, if it can read them and passes the probe."""
        backend = self._tokenizer.backend
        if backend is None or not isinstance(backend.model, models.BPE):
            return None
        try:
            fast = fastokens.Tokenizer.from_json_str(self._tokenizer.plain_rules())
        except ValueError:
            return None
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        return fast if self._agrees(fast, _probe(added)) else None

    def _by_library(self, texts: list[str]) -> FlatIds:
        encoded = self._tokenizer.encode(texts)
        return FlatIds(
            np.fromiter(chain.from_iterable(encoded), np.uint32), np.fromiter(map(len, encoded), np.int64)
        )

    def _by_fastokens(self, fast: fastokens.Tokenizer, texts: list[str]) -> FlatIds:
        try:
            ids, offsets = fast.encode_batch_flat(texts)
        except ValueError:  # at a byte that has no token, which the library drops
            if len(texts) == 1:
                return self._by_library(texts)
            halves = [
                self._by_fastokens(fast, half)
                for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :])
            ]
            return FlatIds(*map(np.concatenate, zip(*halves, strict=True)))
        return FlatIds(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")))

    def _agrees(self, fast: fastokens.Tokenizer, texts: list[str]) -> bool:
        found, right = self._by_fastokens(fast, texts), self._by_library(texts)
        return np.array_equal(found.ids, right.ids) and np.array_equal(found.lengths, right.lengths)

    def _share_of(self, texts: list[str]) -> Iterator[int]:
        """Texts from all over the list, as many as keep the compared characters at their share."""
        due = self._characters * COMPARED_SHARE
        for at in random.Random(self._characters).sample(range(len(texts)), min(len(texts), 256)):
            if self._compared < due:
                self._compared += len(texts[at])
                yield at

    def _around_new_characters(self, texts: list[str]) -> list[str]:
        """Each character that was not seen before, where it stands and beside each class of others."""
        text = "".join(text for text in texts if not text.isascii())
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        places = np.flatnonzero(self._is_new.take(codes))
        new, first = np.unique(codes[places], return_index=True)
        self._is_new[new] = False
        return [
            text[max(0, at - _CONTEXT) : at + _CONTEXT] + text[at].join((" a", "B 1", "2 !", "'s  ", "\n"))
            for at in places[first].tolist()
        ]


def _probe(added: list[str]) -> list[str]:
    """Short mixes of many scripts, each added token among them, very long words, and one long text."""
    draw = random.Random(0).choices
    mixes = ["".join(draw(_PROBE_PIECES, k=1 + number % 12)) for number in range(1500)]
    around = ["".join((*draw(" \na_", k=2), token, *draw(" \na_", k=2), token)) for token in added]
    words = [piece * 1500 + "x" for piece in ("a", " ", "\n", " \n", "1", "=", "中", "\u0301")]
    return ["", *mixes, *around, *words, " ".join(mix for mix in mixes if mix.isprintable()) * 4]
