"""Renders a conversation as examples, in which each answer follows just the prompt that a server would give.

An answer is what the model must generate after that prompt, up to the first token at which a server stops.
`_turn` defines it, with two renderings for each answer. Where the template only ever appends to its text,
`_at_once` gets the same from one rendering for the whole conversation.

Whether a template only appends, and whether it loses anything, is first tried on the conversation's stand-in,
once for all conversations of that shape.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from kubetron_trainer.data.chat.conversation import MARKER, Conversation, Message, marker
from kubetron_trainer.data.chat.guard import END_THINK, THINK, Guard, refusal
from kubetron_trainer.data.chat.template import Dialect, any_of, shared_start
from kubetron_trainer.data.sft.example import SftExample, Span
from kubetron_trainer.errors import TrainingError

TURNS_TRIED = 8  # of a stand-in's first; after them, only each new kind of turn, and the last
SHAPES_KEPT = 1024

_BEFORE, _CONTENT = marker(99998), marker(99999)
_NO_THOUGHT = re.compile(rf"\s*(?:{THINK})?\s*{END_THINK}\s*")


class Turn(NamedTuple):
    """A server's prompt, and what the model is to generate after it."""

    prompt: str
    answer: str
    is_restored: bool
    """Whether the template did not write the answer's reasoning itself."""


class TurnRenderer:
    """Renders the conversations of one dialect."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._guard = dialect, Guard(dialect.sought)
        self._stop, self._sought = any_of(list(dialect.stops)), any_of(dialect.sought)
        self._by_shape: dict[Hashable, Any] = {}

    def examples(self, conversation: Conversation) -> Iterator[SftExample]:
        """One example, or several if the template rewrites earlier turns, as by dropping their reasoning."""
        conversation = self._with_reasoning_in_place(conversation)
        if not any(self._sought.search(each.content) for each in conversation.messages):
            headers = self._of_stand_in(self._headers, conversation)
            if headers and (example := self._at_once(conversation, headers)):
                return iter([example])
        return self.turn_by_turn(conversation)

    def turn_by_turn(self, conversation: Conversation) -> Iterator[SftExample]:
        text = ""
        answers: list[Span] = []
        for at, message in enumerate(conversation.messages):
            if message.is_learned:
                through = conversation.through(at)
                # Only the stand-in can tell: short reasoning may occur in the rest of the answer.
                restores = self._of_stand_in(self._turn, through).is_restored and bool(message.reasoning)
                prompt, answer, _ = self._turn(through, restores=restores)
                if not prompt.startswith(text):
                    yield SftExample(text, answers)
                    answers = []
                text = prompt + answer
                answers = [*answers, (len(prompt), len(text))]
        yield SftExample(text, answers)

    def _of_stand_in[T](self, find: Callable[[Conversation], T], conversation: Conversation) -> T:
        key = find.__name__, conversation.shape(self._dialect.reads)
        try:
            found: T = self._by_shape[key]
        except KeyError:
            if len(self._by_shape) >= SHAPES_KEPT:
                self._by_shape.clear()
            found = self._by_shape[key] = find(conversation.stand_in())
        return found

    def _with_reasoning_in_place(self, conversation: Conversation) -> Conversation:
        """Moves reasoning out of its tags in the text, where the template would take it for the answer.

        One with no such tags has its own way to write it. One with them may show calls only beside no text.
        """
        has_tags = self._dialect.has_think_tags
        if has_tags or self._dialect.reads_reasoning:
            for at, message in enumerate(conversation.messages):
                if message.role == "assistant" and not message.reasoning and (message.calls or not has_tags):
                    thought, tag, rest = message.content.partition(END_THINK)
                    thought = thought.lstrip().removeprefix(THINK).strip()
                    if tag and THINK not in thought:  # or the text only speaks of the tags
                        conversation = conversation.with_message(at, reasoning=thought, content=rest.lstrip())
        return conversation

    def _headers(self, stand_in: Conversation) -> re.Pattern[str] | None:
        """A pattern for what stands before each answer, if `_at_once` is right for this shape."""
        messages, kinds = stand_in.messages, set()
        turns: dict[int, Turn] = {}
        with suppress(TrainingError):  # for `turn_by_turn` to report, if it is of a turn that is learned
            for count, at in enumerate(_answers_in(stand_in)):
                kind = _kind(messages[at - 1]), _kind(messages[at])
                if count < TURNS_TRIED or kind not in kinds or at == len(messages) - 1:
                    turns[at] = self._of_stand_in(self._turn, stand_in.through(at))
                kinds.add(kind)
            texts = {re.split(MARKER, turn.prompt)[-1] for turn in turns.values()}
            headers = any_of([text for text in texts if text.strip()])
            if example := self._at_once(stand_in, headers):
                learned = [at for at, each in enumerate(messages) if each.is_learned]
                if all(
                    turns[at][:2] == (example.text[:start], example.text[start:end])
                    for at, (start, end) in zip(learned, example.answers, strict=True)
                    if at in turns
                ):
                    return headers
        return None

    def _at_once(self, conversation: Conversation, headers: re.Pattern[str]) -> SftExample | None:
        """The conversation as one example, or None unless each answer is found whole after a header."""
        text, turns = self._dialect.render(conversation), _answers_in(conversation)
        starts = [match.end() for match in headers.finditer(text)]
        if len(starts) != len(turns):
            return None
        answers = []
        for at, start in zip(turns, starts, strict=True):
            if (message := conversation.messages[at]).is_learned:
                stop = self._stop.search(text, start)
                if not stop or self._guard.lost_from_answer(message, text[start : stop.end()]):
                    return None
                answers.append((start, stop.end()))
        if self._guard.lost_from_prompt(conversation, text[: answers[-1][0]]):
            return None
        return SftExample(text[: answers[-1][1]], answers)

    def _turn(self, conversation: Conversation, *, restores: bool = False) -> Turn:
        """The turn of the last message. It refuses a conversation of which the turn lacks a part."""
        last, number = conversation.messages[-1], len(conversation.messages)
        prompt = self._dialect.render(conversation.through(number - 2), as_prompt=True)
        if lost := self._guard.lost_from_prompt(_owed_to_prompt(conversation), prompt):
            raise refusal(conversation, lost)
        answer, is_restored = None if restores else self._continuation(conversation, prompt), False
        if (
            answer is None
            or self._guard.lost_from_answer(last, answer)
            or (_is_thinking(prompt) and END_THINK not in answer)
        ):
            answer, is_restored = self._with_reasoning_restored(conversation, prompt), True
        stop = self._stop.search(answer)
        answer = answer[: stop.end()] if stop else answer.rstrip() + self._dialect.stops[0]
        if lost := self._guard.lost_from_answer(last, answer):
            raise refusal(conversation, f"{lost} of message {number} (assistant)")
        return Turn(prompt, answer, is_restored)

    def _continuation(self, conversation: Conversation, prompt: str) -> str | None:
        """What the template writes for the last message after the prompt, if it writes the prompt's end."""
        whole = self._dialect.render(conversation)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # It has rewritten something earlier, as Mistral's moves the system message.
        header, turn = self._after_previous(conversation, as_prompt=True), self._after_previous(conversation)
        return turn[len(header) :] if turn and turn.startswith(header) else None

    def _after_previous(self, conversation: Conversation, *, as_prompt: bool = False) -> str:
        """The text from the end of the message before the last: through the last, or through its prompt."""
        marked = conversation.with_message(-2, content=conversation.messages[-2].content + _BEFORE)
        shown = marked.through(len(marked.messages) - 2) if as_prompt else marked
        return self._dialect.render(shown, as_prompt=as_prompt).partition(_BEFORE)[2]

    def _with_reasoning_restored(self, conversation: Conversation, prompt: str) -> str:
        """The answer, where the template shows a turn only as a later prompt has it.

        DeepSeek-R1's does: it opens the reasoning in the prompt, and cuts it from every turn.
        """
        last, number = conversation.messages[-1], len(conversation.messages)
        thought, tag, content = last.content.rpartition(END_THINK)
        if tag:
            thought, content = last.content.removesuffix(content.lstrip()), content.lstrip()
        elif last.reasoning and self._dialect.has_think_tags:
            thought = f"{THINK}\n{last.reasoning.strip()}\n{END_THINK}\n\n"
        if _is_thinking(prompt):
            thought = (thought or f"{THINK}\n\n{END_THINK}\n\n").lstrip().removeprefix(THINK)
            thought = thought.removeprefix(prompt[len(prompt.rstrip()) :])
        elif prompt.rstrip().endswith(END_THINK):
            if not _NO_THOUGHT.fullmatch(thought or END_THINK):
                raise conversation.error(
                    f"message {number} has reasoning, and the chat template's prompt turns reasoning off",
                    "turn it on in data.chatTemplateArguments or chat_template_kwargs, or remove it",
                )
            thought = ""
        return thought + self._bare_turn(conversation.with_message(-1, content=content, reasoning=""), prompt)

    def _bare_turn(self, conversation: Conversation, prompt: str) -> str:
        """The text of a last message that has no reasoning, from where its content would begin."""
        if (answer := self._continuation(conversation, prompt)) is None:
            plain = self._after_previous(conversation.with_message(-1, content=_CONTENT, calls=()))
            header, is_shown, _ = plain.partition(_CONTENT)
            turn = self._after_previous(conversation)
            shared = shared_start(header, turn)
            if not is_shown or not (shared == header or _ends_prompt(shared, prompt)):
                raise conversation.error(
                    f"the chat template does not write message {len(conversation.messages)} (assistant) "
                    "after the prompt that it gives for it",
                    "set data.chatTemplate to a template that does, or remove the record",
                )
            is_spaced = header.endswith(" ") and not prompt[-1:].isspace()
            answer = turn[len(header) - is_spaced :] if shared == header else turn[len(shared.rstrip("<")) :]
        return answer[empty.end() :] if (empty := _NO_THOUGHT.match(answer)) else answer


def _owed_to_prompt(conversation: Conversation) -> Conversation:
    """Without the system message after a tool's result, if an earlier turn is learned with it.

    Mistral's template writes it only while a question is the last message, and is served so.
    """
    messages = conversation.messages
    if messages[0].role in ("system", "developer") and messages[-2].role in ("tool", "ipython"):
        asked = (one.role == "user" and following.is_learned for one, following in pairwise(messages))
        if any(asked):
            return conversation.with_message(0, content="")
    return conversation


def _ends_prompt(shared: str, prompt: str) -> bool:
    """Whether a turn with calls has left the header of a plain turn only after the prompt's own."""
    header = shared.rstrip("<").strip()
    return bool(header) and prompt.rstrip().removesuffix(THINK).rstrip().endswith(header)


def _is_thinking(prompt: str) -> bool:
    """Whether the prompt ends within the model's reasoning."""
    return prompt[-64:].rstrip().endswith(THINK)


def _answers_in(conversation: Conversation) -> list[int]:
    return [at for at, each in enumerate(conversation.messages) if each.role == "assistant" and at]


def _kind(message: Message) -> Hashable:
    return message.role, not message.content, not message.reasoning, len(message.calls), tuple(message.others)
