"""The format `chat`: conversations, as the tokenizer's chat template writes them.

The template renders a record as text, in which the assistant's turns are marked to be learned.
`tokenization.RecordTokenizer` then tokenizes that text.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from kubetron.recipe.problems import either
from kubetron.report import Cause
from kubetron_trainer.data.readers import UNDECODED, DataRecord
from kubetron_trainer.data.sft.builder import SftSplitBuilder
from kubetron_trainer.data.sft.example import SftExample, Span
from kubetron_trainer.data.sft.tokenization import RecordRenderer
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.errors import TrainingError

MARK = "\ue000"  # of Unicode's private use, so in no template
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

type Message = dict[str, Any]


class ChatSplitBuilder(SftSplitBuilder):
    """Reads `format: chat`."""

    def renderer(self, tokenizer: TextTokenizer) -> RecordRenderer:
        template = ChatTemplate.of(self.recipe.data.tokenizer.path or "", tokenizer)
        return RecordRenderer(template.render_examples, settings=template, writes_special_tokens=True)


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's Jinja template, which renders a conversation as the model is served it.

    Its `repr` is hashed into the name of the cached tokens. With another name for the class or a field,
    running jobs would tokenize their data again.
    """

    source: str
    special_tokens: dict[str, str]
    stops: tuple[str, ...]
    """The tokens that can end a turn. A turn that the template ends with none of them gets the first."""

    @classmethod
    def of(cls, path: str, tokenizer: TextTokenizer) -> Self:
        """The template of the Hugging Face tokenizer at `path`."""
        source = tokenizer.chat_templates.get("default")
        if not source:
            raise TrainingError(
                Cause.BAD_CONFIGURATION,
                f"data.tokenizer.path: {path} has no chat template, as is usual for a base model; start "
                "from its instruct model, or give a copy of the tokenizer with a chat_template.jinja added",
            )
        return cls(source, tokenizer.special_tokens, tokenizer.stops())

    def render_examples(self, record: DataRecord) -> Iterator[SftExample]:
        """Renders a record as one example, or as several if the template rewrites earlier turns.

        Templates that drop old reasoning do that. Each such turn then ends an example, so that every answer
        follows just what it would when served.
        """
        messages, learned = _conversation(record)
        text = ""
        answers: list[Span] = []
        for turn in learned:
            longer, start = self._render_through(messages[: turn + 1], record)
            if not longer[:start].startswith(text):
                yield SftExample(text, answers)
                answers = []
            text, answers = longer, [*answers, (start, len(longer))]
        yield SftExample(text, answers)

    def _render_through(self, messages: list[Message], record: DataRecord) -> tuple[str, int]:
        """The text to the end of the last message, and where the model would begin to write it."""
        prompt = self._render(messages[:-1], record, add_generation_prompt=True)
        whole = self._render(messages, record, add_generation_prompt=False).rstrip()
        if not whole.startswith(prompt):
            whole = prompt + self._last_turn(whole, messages, record)
        if not prompt or len(whole) <= len(prompt):
            raise record.error(
                f"the chat template does not show where message {len(messages)} begins",
                "check the template, or remove the record",
            )
        if UNDECODED.search(whole):
            raise record.error("it holds half of a surrogate pair")
        return whole if whole.endswith(self.stops) else whole + self.stops[0], len(prompt)

    def _last_turn(self, whole: str, messages: list[Message], record: DataRecord) -> str:
        """The text of the last message, from its content on.

        What closes a turn is set aside for the search, since a short answer may occur there too.
        """
        marked = [*messages[:-1], messages[-1] | {"content": MARK}]
        _, is_shown, closing = self._render(marked, record, add_generation_prompt=False).rpartition(MARK)
        content = messages[-1]["content"].strip()
        start = whole.removesuffix(closing.rstrip()).rfind(content)
        return whole[start:] if is_shown and start >= 0 else ""

    def _render(self, messages: list[Message], record: DataRecord, *, add_generation_prompt: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # in Jinja's sandbox

        try:
            (text,), _ = render_jinja_template(
                [messages],
                tools=record.fields.get("tools"),
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                **self.special_tokens,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise record.error(f"the chat template refuses it ({error})") from None
        return str(text)


def _conversation(record: DataRecord) -> tuple[list[Message], list[int]]:
    """The messages, and which of them to learn."""
    if "messages" not in record.fields and record.fields.keys() & {"prompt", "completion"}:
        prompt = _messages(record, "prompt", "user")
        messages, first = [*prompt, *_messages(record, "completion", "assistant")], len(prompt)
    else:
        messages, first = list(map(_checked_message, record.each("messages"))), 0
    learned = [
        turn
        for turn in range(max(1, first), len(messages))
        if messages[turn]["role"] == "assistant" and messages[turn].get("weight") != 0
    ]
    if not learned:
        raise record.error("it has no assistant's answer to learn", "add one, or remove the record")
    return messages, learned


def _messages(record: DataRecord, key: str, role: str) -> list[Message]:
    if isinstance(record.fields.get(key), list):
        return list(map(_checked_message, record.each(key)))
    return [{"role": role, "content": record.get(key, str)}]


def _checked_message(message: DataRecord) -> Message:
    """The message, if its role is known. A template passes in silence over one that is not."""
    if (role := message.get("role", str)) not in ROLES:
        raise message.error(f"{json.dumps(role)} is not a role", f"use {either(ROLES)}")
    # Exports write a null for each key that any message has, and templates test for the key alone.
    fields = {key: value for key, value in message.fields.items() if value is not None}
    only_calls = fields.get("tool_calls") and "content" not in fields
    return fields | {"content": "" if only_calls else message.get("content", str)}
