"""Turns chat records into tokens: it reads each, keeps its text from spelling special tokens, and renders it.

A server tokenizes its prompt alone, and the model's tokens follow. So the text is tokenized in pieces, cut
where an answer begins, and no token holds both the end of a prompt and the start of its answer.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from hashlib import sha256
from itertools import batched, pairwise
from typing import Any

import numpy as np

from kubetron_trainer.data.chat.conversation import Conversation, Message, ToolCall
from kubetron_trainer.data.chat.forms import read_conversation
from kubetron_trainer.data.chat.guard import END_THINK, THINK
from kubetron_trainer.data.chat.template import TODAY, ChatTemplates, Dialect, any_of
from kubetron_trainer.data.chat.turns import TurnRenderer
from kubetron_trainer.data.counts import LeftOut
from kubetron_trainer.data.readers import DataRecord, has_surrogate
from kubetron_trainer.data.sft.example import SftExample, TokenizedExample, locate
from kubetron_trainer.data.tokenizer import TextTokenizer

EXAMPLES_AT_ONCE = 256
PIECES_AT_ONCE = 128  # the library is slower on more, whose results outgrow the CPU's cache
RENDERERS_KEPT = 64


class ChatEncoder:
    """The `ExampleEncoder` of `format: chat`."""

    def __init__(self, tokenizer: TextTokenizer, templates: ChatTemplates) -> None:
        self._tokenizer, self._templates = tokenizer, templates
        self._renderers: dict[tuple[str, str], TurnRenderer] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tokenizer, self._templates)

    @property
    def settings(self) -> str:
        written = [self._templates.sources, self._templates.named_tokens, str(TODAY)]
        return sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()[:16]

    def __call__(
        self, records: Iterable[DataRecord], left_out: Counter[LeftOut]
    ) -> Iterator[TokenizedExample]:
        examples = (each for record in records for each in self.render(record, left_out))
        for some in batched(examples, EXAMPLES_AT_ONCE):
            yield from self._in_pieces(some) if self._encodes_pieces else self._whole(some)

    def render(self, record: DataRecord, left_out: Counter[LeftOut]) -> Iterator[SftExample]:
        """The record's examples, as text in which its own spellings of special tokens are escaped."""
        conversation = read_conversation(record)
        if isinstance(conversation, LeftOut):
            left_out[conversation] += 1
            return
        conversation = self._escaped(conversation)
        for example in self._renderer_for(conversation).examples(conversation):
            if has_surrogate(example.text):
                raise record.error("it holds half of a surrogate pair")
            yield example

    def _renderer_for(self, conversation: Conversation) -> TurnRenderer:
        name = self._templates.name_for(conversation)
        arguments = {key: value for key, value in conversation.arguments.items() if key != "documents"}
        if (key := (name, repr(arguments))) not in self._renderers:
            if len(self._renderers) >= RENDERERS_KEPT:
                self._renderers.clear()
            self._renderers[key] = TurnRenderer(Dialect(self._templates, name, arguments))
        return self._renderers[key]

    def _escaped(self, conversation: Conversation) -> Conversation:
        place, messages, tools, arguments = conversation
        messages = list(map(self._escaped_message, messages))
        return Conversation(
            place, messages, tools and self._escape(tools), arguments and self._escape(arguments)
        )

    def _escaped_message(self, message: Message) -> Message:
        escape = self._tokenizer.escape
        content = escape(message.content)
        if content == message.content and not (message.reasoning or message.calls or message.others):
            return message
        if message.role == "assistant":  # whose tags of reasoning are meant, even where they are special
            content = content.replace(escape(THINK), THINK).replace(escape(END_THINK), END_THINK)
        return message._replace(
            content=content,
            reasoning=escape(message.reasoning),
            calls=tuple(ToolCall(*map(self._escape, call)) for call in message.calls),
            call_id=escape(message.call_id),
            others=self._escape(message.others),
        )

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(each) for key, each in value.items()}
        return list(map(self._escape, value)) if isinstance(value, list) else value

    def _in_pieces(self, examples: tuple[SftExample, ...]) -> Iterator[TokenizedExample]:
        pieces = list(map(self._pieces, examples))
        texts = list(dict.fromkeys(piece for prompt, rest in pieces for piece in (*prompt, *rest)))
        encoded: dict[str, list[int]] = {}
        for some in map(list, batched(texts, PIECES_AT_ONCE)):
            encoded.update(zip(some, self._tokenizer.rendered_ids(some), strict=True))
        for prompt, rest in pieces:
            ids: list[int] = []
            for piece in prompt:
                ids += encoded[piece]
            cuts = [len(ids)]
            for piece in rest:
                ids += encoded[piece][1:]
                cuts.append(len(ids))
            yield TokenizedExample(np.array(ids, np.int32), list(zip(cuts[::2], cuts[1::2], strict=True)))

    def _pieces(self, example: SftExample) -> tuple[list[str], list[str]]:
        """The first prompt, and then each answer and each text between two, after a token to be dropped.

        The prompt is cut into its turns, since examples share their system message, tools and history.
        """
        text, cuts = example.text, [at for answer in example.answers for at in answer]
        turns = [0, *(match.start() for match in self._stop.finditer(text, 0, cuts[0])), cuts[0]]
        lead = self._templates.end_of_sequence
        return [text[a:b] for a, b in pairwise(turns)], [lead + text[a:b] for a, b in pairwise(cuts)]

    @cached_property
    def _stop(self) -> re.Pattern[str]:
        return any_of(self._templates.stop_tokens())

    def _whole(self, examples: tuple[SftExample, ...]) -> Iterator[TokenizedExample]:
        encoded = self._tokenizer.encode_rendered([example.text for example in examples])
        return (locate(example, *tokens) for example, tokens in zip(examples, encoded, strict=True))

    @cached_property
    def _encodes_pieces(self) -> bool:
        """Whether a piece after a special token has the tokens that it has within a text.

        That token keeps SentencePiece from putting a space first. Its older form puts one there all the same,
        and some tokens take the white space beside them.
        """
        assert self._tokenizer.backend
        added = self._tokenizer.backend.get_added_tokens_decoder()
        strips = any(
            each.rstrip or (each.lstrip and self._stop.match(each.content)) for each in added.values()
        )
        if strips or self._tokenizer.end_of_sequence not in added:
            return False
        whole, before, after = self._tokenizer.rendered_ids(
            ["a\nb", "a\n", f"{self._templates.end_of_sequence}b"]
        )
        return whole == before + after[1:]
