"""The check that a rendering has lost nothing of a conversation.

A template passes in silence over whatever it does not know. So after rendering, each message, call and tool
must be in the text, and all of a learned turn in its answer. Only what a server also leaves out of a prompt
may be missing: the reasoning of earlier turns.
"""

import json
from collections.abc import Iterator
from typing import Any

from kubetron_trainer.data.chat.conversation import Conversation, Message
from kubetron_trainer.data.chat.template import any_of
from kubetron_trainer.errors import TrainingError

THINK, END_THINK = "<think>", "</think>"

type Part = tuple[str, str]
"""What an error calls a part of a message, and its text."""


class Guard:
    """Finds what one template has lost. `sought` are the texts that it may act on and remove."""

    def __init__(self, sought: list[str]) -> None:
        self._removable = any_of([*sought, THINK, END_THINK])

    def lost_from_answer(self, message: Message, answer: str) -> str | None:
        """The first part of a learned message that its answer lacks."""
        if not (message.reasoning or message.calls) and message.content in answer:
            return None
        thought, tag, content = message.content.rpartition(END_THINK)
        if tag and END_THINK not in answer and thought.replace(THINK, "").strip():
            return "the reasoning"
        parts = [("the reasoning", message.reasoning), ("the reasoning", thought), ("the text", content)]
        return next((name for name, text in [*parts, *_calls(message)] if self._find(text, answer) < 0), None)

    def lost_from_prompt(self, conversation: Conversation, text: str) -> str | None:
        """The first part of the tools, or of the messages before the last, that the text lacks."""
        for at, tool in enumerate(conversation.tools):
            if self._find(tool["function"]["name"], text) < 0:
                return f"tool {at + 1} of its tools"
        for at, document in enumerate(conversation.arguments.get("documents") or []):
            if self._find(max(_texts_in(document), key=len, default=""), text) < 0:
                return f"document {at + 1} of its documents"
        return self._lost_from_messages(conversation.messages[:-1], text)

    def _lost_from_messages(self, messages: list[Message], text: str) -> str | None:
        cursor = 0  # each is first sought after the one before, which keeps the search linear
        for turn, message in enumerate(messages):
            if not message.calls and (at := text.find(message.content, cursor)) >= 0:
                cursor = cursor if message.role == "system" else at  # which some write last
                continue
            content = message.content
            if message.role == "assistant":
                # Some keep the text beside a call only as long as they keep reasoning.
                content = "" if message.calls and message.is_learned else content.rpartition(END_THINK)[2]
            for name, part in [("the text", content), *_calls(message)]:
                if (at := self._find(part, text, cursor)) >= 0:
                    cursor = cursor if message.role == "system" else at
                elif self._find(part, text) < 0:
                    return f"{name} of message {turn + 1} ({message.role})"
        return None

    def _find(self, part: str, text: str, start: int = 0) -> int:
        """Where the part is, or -1. A template may trim it, change its white space, or write it as JSON."""
        for spelling in _spellings(part.strip()):
            if (at := text.find(spelling, start)) >= 0:
                return at
        for word in self._removable.sub(" ", part).split():
            ends = (at + len(each) for each in _spellings(word) if (at := text.find(each, start)) >= 0)
            if (start := next(ends, -1)) < 0:
                break
        return start


def refusal(conversation: Conversation, lost: str) -> TrainingError:
    """The error for a conversation of which the template has lost a part."""
    return conversation.error(
        f"the chat template leaves out {lost}, so the model would not be trained on it",
        "set data.chatTemplate to a template that writes it, or remove it from the record",
    )


def _calls(message: Message) -> Iterator[Part]:
    for at, call in enumerate(message.calls):
        name = f"tool call {at + 1}" if len(message.calls) > 1 else "the tool call"
        yield name, call.name
        yield from ((f"the arguments of {name}", text) for text in _texts_in(call.arguments))


def _texts_in(value: Any) -> Iterator[str]:
    """The keys and the strings in some JSON. Each template has its own way to write the other values."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_in(each)


def _spellings(text: str) -> Iterator[str]:
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]
