"""A loaded tokenizer, as plain data that can be sent to other processes."""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from hashlib import sha256
from itertools import compress
from typing import Any

import numpy as np
import tokenizers

from kubetron.recipe.schema.data import BYTES_VOCAB_SIZE
from kubetron_trainer.data.tokenizer.special import SpannedIds, SpecialTokens, backend_from


@dataclass(frozen=True)
class TextTokenizer:
    """Turns text into ids, with the tokenizers library or byte by byte.

    Text that spells a special token stays text. Only what a template rendered gives special tokens.
    """

    backend: tokenizers.Tokenizer | None = None
    """The library's own object, which takes any spelling of a special token for it. None for bytes."""
    size: int = BYTES_VOCAB_SIZE
    end_of_sequence: int = BYTES_VOCAB_SIZE - 1
    """The token at which a server stops. In an instruct model it may be the end of a turn."""
    opening: tuple[int, ...] = ()
    """What goes before a prompt that has no chat template."""
    closing: int = BYTES_VOCAB_SIZE - 1
    """What ends the answer to such a prompt."""
    start_of_document: tuple[int, ...] = ()
    end_of_document: int | None = BYTES_VOCAB_SIZE - 1
    special_tokens: dict[str, str] = field(default_factory=dict)
    """By their names in a chat template, such as `eos_token`."""
    chat_templates: dict[str, str] = field(default_factory=dict)
    """By name, such as `default` and `tool_use`. A template that has no name is `default`."""

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self.backend is None:
            return [list(text.encode()) for text in texts]
        return [each.ids for each in self._special.plain.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_spans(self, texts: list[str]) -> list[SpannedIds]:
        """The ids of each text, and the characters that each token came from."""
        if self.backend is None:
            return [
                (list(text.encode()), [(at, at + 1) for at, each in enumerate(text) for _ in each.encode()])
                for text in texts
            ]
        encoded = self._special.plain.encode_batch(texts, add_special_tokens=False)
        return [(each.ids, each.offsets) for each in encoded]

    def escape(self, text: str) -> str:
        """A user's text for a chat template, with a mark inside each spelling of a special token.

        Other text comes back as it is. No search for a special token finds one in the result.
        """
        return self._special.escape(text)

    def encode_rendered(self, texts: list[str]) -> list[SpannedIds]:
        """Like `encode_with_spans`, for what a chat template made of `escape`d text.

        The template's special tokens get their ids. The marks give no token, though the spans count them.
        """
        return self._special.encode_rendered(texts)

    def rendered_ids(self, texts: list[str]) -> list[list[int]]:
        """The ids of `encode_rendered` alone, which is faster."""
        return self._special.rendered_ids(texts)

    def plain_rules(self) -> str:
        """The JSON of the rules that `encode` follows, for another library."""
        return self._special.plain.to_str()

    def documents(self) -> dict[str, str]:
        """The tokens that open and end a document, as the fields of `data.tokenizer` would name them."""

        def spelled(number: int | None) -> str:
            if number is None:
                return "none"
            return str(self.backend.id_to_token(number)) if self.backend else "eos"

        found = {"documentEnd": spelled(self.end_of_document)}
        if len(self.start_of_document) <= 1:  # several cannot be named, and are only ever the default
            found["documentStart"] = spelled(next(iter(self.start_of_document), None))
        return found

    def size_of_text(self) -> int:
        """Like `size`, less the special tokens at the end that only a chat template can give."""
        size, used = self.size, {*self.opening, self.closing, *self.start_of_document, self.end_of_document}
        while self.backend and size - 1 in self._special.ids and size - 1 not in used:
            size -= 1
        return size

    def fingerprint(self) -> str:
        """A digest of the rules and of the end of a sequence. It is part of the name of cached tokens."""
        return sha256(f"{self.end_of_sequence} {self.backend and self.backend.to_str()}".encode()).hexdigest()

    def vocabulary(self) -> str:
        """A digest of what each id stands for. Unlike `fingerprint`, no library release changes it."""
        words = sorted(self.backend.get_vocab().items()) if self.backend else None
        return sha256(json.dumps([words, self.end_of_sequence]).encode()).hexdigest()[:16]

    def covers(self, vocabulary: str) -> bool:
        """Whether every id of the tokenizer whose `vocabulary()` that was stands for the same here.

        This one may have another end of sequence, and more added tokens, as an instruct model has. A digest
        cannot be read, so each smaller vocabulary is tried with each end.
        """
        if self.backend is None:
            return vocabulary == self.vocabulary()
        words, added = sorted(self.backend.get_vocab().items()), self.backend.get_added_tokens_decoder()
        entries, numbers = [json.dumps(word) for word in words], np.array([number for _, number in words])
        for size in range(self.size, 0, -1):
            start = sha256(f"[[{', '.join(compress(entries, (numbers < size).tolist()))}], ".encode())
            for end in (self.end_of_sequence, *added):
                digest = start.copy()
                digest.update(b"%d]" % end)
                if digest.hexdigest()[:16] == vocabulary:
                    return True
            if size - 1 not in added:
                break
        return False

    @cached_property
    def _special(self) -> SpecialTokens:
        assert self.backend
        return SpecialTokens(self.backend, self.special_tokens.values())

    def __getstate__(self) -> dict[str, Any]:
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        return state | {"backend": self.backend and self.backend.to_str()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, backend=state["backend"] and backend_from(state["backend"]))
