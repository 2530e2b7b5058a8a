"""A conversation, in the one form that every record is read into."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any, NamedTuple

from kubetron.recipe.base import Json
from kubetron_trainer.data.errors import bad_data
from kubetron_trainer.errors import TrainingError

MARKER = r"Zq\d{5,}Qz"


def marker(number: int) -> str:
    """A word that is in no template, and that none changes. It has the nine characters of Mistral's ids."""
    return f"Zq{number:05}Qz"


class ToolCall(NamedTuple):
    """An assistant's call of a tool."""

    name: str
    arguments: Json
    arguments_text: str = ""
    """The JSON that they were decoded from, if the record has them as text."""
    id: str = ""


class Message(NamedTuple):
    """One message. What it lacks is empty, and never None."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """Of the call that a tool's message answers."""
    is_learned: bool = False
    others: Json = {}  # noqa: RUF012
    """Its other fields, such as `name`, which go to the template as they are."""


class Conversation(NamedTuple):
    """A record's messages, up to the last that is learned, and all else that it gives a template."""

    place: str
    messages: list[Message]
    tools: list[Json] = []  # noqa: RUF012
    """Each is a function's name, description and parameters, under the key `function`."""
    arguments: Json = {}  # noqa: RUF012
    """Variables of the template."""

    def through(self, turn: int) -> "Conversation":
        """The conversation that ends with message `turn`."""
        return Conversation(self.place, self.messages[: turn + 1], self.tools, self.arguments)

    def with_message(self, turn: int, **changes: Any) -> "Conversation":
        messages = self.messages.copy()
        messages[turn] = messages[turn]._replace(**changes)
        return self._replace(messages=messages)

    def error(self, what: str, fix: str = "repair the record") -> TrainingError:
        return bad_data(f"{self.place}: {what}; {fix}")

    def shape(self, reads: Callable[[str], bool]) -> Hashable:
        """What conversations with the same `stand_in` share. `reads` says if a template knows a field."""
        messages = [
            (
                each.role,
                each.is_learned,
                not each.content,
                not each.reasoning,
                not each.call_id,
                tuple((not call.arguments, not call.id) for call in each.calls) if each.calls else (),
                repr([item for item in each.others.items() if reads(item[0])]) if each.others else "",
            )
            for each in self.messages
        ]
        return *messages, len(self.tools), self.describes_tools(), repr(self.arguments)

    def stand_in(self) -> "Conversation":
        """The conversation with a marker of its own in place of each text.

        A real text may occur in a rendering by chance, as a tool's name does in a question. A marker cannot.
        """
        numbers = count()
        ids: dict[str, str] = {"": ""}

        def word(text: object = True) -> str:
            return marker(next(numbers)) if text else ""

        def call(real: ToolCall) -> ToolCall:
            arguments = {word(): word()} if real.arguments else {}
            return ToolCall(word(), arguments, id=ids.setdefault(real.id, word()))

        tools = [tool | {"function": tool["function"] | {"name": word()}} for tool in self.tools]
        messages = [
            each._replace(
                content=word(each.content),
                reasoning=word(each.reasoning),
                calls=tuple(map(call, each.calls)),
                call_id=ids.setdefault(each.call_id, word()),
            )
            for each in self.messages
        ]
        if self.describes_tools():
            names = [repr(tool["function"]["name"]) for tool in tools]
            messages[0] = messages[0]._replace(content=" ".join([messages[0].content, *names]))
        return self._replace(messages=messages, tools=tools)

    def describes_tools(self) -> bool:
        """Whether its system message defines the tools itself, as data for templates without tools does."""
        if not self.tools or (first := self.messages[0]).role != "system":
            return False
        names = [tool["function"]["name"] for tool in self.tools]
        return all(any(quote + name + quote in first.content for quote in "\"'") for name in names)
