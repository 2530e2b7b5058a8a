"""A model's chat templates, and a `Dialect` of one: how to give it a conversation, and how its turns end.

Templates disagree on how a call is given, and say so nowhere. One adds the arguments to a string, the next
applies `tojson` to them, and a third shows calls only where `content` is none. So a dialect is found by
rendering a few trial conversations, in each form until one comes out whole.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from itertools import product
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple, Self

from jinja2 import TemplateSyntaxError

from kubetron.recipe.base import Json
from kubetron.report import Cause
from kubetron_trainer.compat.chat_templates import compile_chat_template
from kubetron_trainer.data.chat.conversation import Conversation, Message, ToolCall, marker
from kubetron_trainer.data.errors import RECIPE_FIELDS, SettingNames
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.errors import TrainingError

TODAY = datetime(2025, 1, 1)  # for `strftime_now`: the real day would change the tokens at a restart

_SYSTEM, _QUESTION, _ANSWER, _THOUGHT, _NAME, _KEY, _VALUE, _ID, _RESULT = map(marker, range(9))
_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}
# The texts that a template looks for in a message, as in `'</think>' in content`.
_SOUGHT = re.compile(
    r"""(["'])((?:(?!\1).)+)\1\s+(?:not\s+)?in\b"""
    r"""|(?:startswith|endswith|split|partition|replace|find)\(\s*(["'])(.+?)\3"""
)
# How vocabularies spell a token that ends a turn. A tag such as `</answer>` is text in any of them.
_END_TOKEN = re.compile(r"<[^<>\s]+[|\uff5c]>|\[\|\w+\|\]|</s>|<(?:eo[a-z]|end_?of\w+)>", re.IGNORECASE)


@dataclass(frozen=True)
class ChatTemplates:
    """The Jinja templates of a run by their names, with the tokens that they write."""

    sources: dict[str, str]
    """Each has the recipe's arguments as its defaults, so that an export needs only this text."""
    named_tokens: dict[str, str]
    """The special tokens by their variables, such as `eos_token`."""
    added_tokens: dict[str, bool]
    """Every token that was added to the vocabulary, and whether it is special."""
    end_of_sequence: str

    @classmethod
    def of(cls, tokenizer: TextTokenizer, sources: dict[str, str] | None = None) -> Self:
        """The templates in `sources`, or else the tokenizer's own."""
        assert tokenizer.backend
        named = set(tokenizer.special_tokens.values())
        added = tokenizer.backend.get_added_tokens_decoder().values()
        return cls(
            sources or tokenizer.chat_templates,
            tokenizer.special_tokens,
            {token.content: token.special or token.content in named for token in added},
            tokenizer.backend.id_to_token(tokenizer.end_of_sequence) or "",
        )

    @classmethod
    def chosen(
        cls, tokenizer: TextTokenizer, path: str | None, arguments: Json, names: SettingNames = RECIPE_FIELDS
    ) -> Self:
        """The template in the file at `path`, or else the tokenizer's, with these arguments."""
        sources = {"default": _read(path, names)} if path else tokenizer.chat_templates
        if not any(sources.values()):
            raise _bad_setting(
                f"{names.tokenizer_path}: the tokenizer has no chat template, as is usual for a base model; "
                f"start from its instruct model, or give one as {names.chat_template}"
            )
        for name in arguments:
            if not any(re.search(rf"\b{re.escape(name)}\b", source) for source in sources.values()):
                raise _bad_setting(
                    f"{names.chat_template_arguments}: the chat template does not read {name}; "
                    "check its spelling, or remove it"
                )
        for name, source in sources.items():
            try:
                compile_chat_template(source)
            except TemplateSyntaxError as error:
                where = f"{names.chat_template}: {path}" if path else f"the tokenizer's chat template {name}"
                raise _bad_setting(f"{where}, line {error.lineno}: {error.message}; repair it") from None
        chosen = cls.of(tokenizer, {name: _defaults(arguments) + source for name, source in sources.items()})
        for token in Dialect(chosen, "default", {}).ends_as_text(chosen) if path else ():
            # A model whose own template writes it has learned it as text.
            if not any(token in own for own in tokenizer.chat_templates.values()):
                raise _bad_setting(
                    f"{names.chat_template}: {path} ends an answer with {token}, which is no token of this "
                    "tokenizer, so the model would learn to spell it out; give a template for this "
                    "vocabulary, or write {{ eos_token }} in its place"
                )
        return chosen

    def name_for(self, conversation: Conversation) -> str:
        """The template that transformers would choose."""
        if conversation.tools and "tool_use" in self.sources:
            return "tool_use"
        if "default" not in self.sources:
            raise conversation.error(
                f"the tokenizer's chat templates are {', '.join(self.sources)}, and none is the default",
                "give the one to use as data.chatTemplate",
            )
        return "default"

    def stop_tokens(self) -> list[str]:
        """The tokens at which a server must stop."""
        used = [name for name in ("default", "tool_use") if name in self.sources]
        return list(dict.fromkeys(stop for name in used for stop in Dialect(self, name, {}).stops))


class CallForm(NamedTuple):
    """How a template takes a message with calls. The defaults are transformers' convention."""

    arguments_as_text: bool = False
    no_content: Json = {"content": ""}  # noqa: RUF012
    is_flat: bool = False
    """Whether the name and the arguments are the call's own fields, and not those of its `function`."""
    id_length: int | None = None
    """None if a call needs no id, and 0 if any will do."""


_NO_CONTENT: tuple[Json, ...] = ({"content": ""}, {"content": None}, {})
_CALL_FORMS = [
    CallForm(as_text, no_content, is_flat, id_length)
    for is_flat, id_length, no_content, as_text in product(
        (False, True), (None, 0, 9), _NO_CONTENT, (False, True)
    )
]


class Dialect:
    """One template with one set of arguments, and what trials have shown of it."""

    def __init__(self, templates: ChatTemplates, name: str, arguments: Json) -> None:
        self._source = source = templates.sources[name]
        self._render = compile_chat_template(source)
        self._variables = {"documents": None, "strftime_now": TODAY.strftime, **templates.named_tokens}
        self._call_form, self._roles, self._fills_tools = CallForm(), {}, False
        self._trial = self._first_trial_that_works(arguments)

        self.has_think_tags = "think>" in source
        self.reads_reasoning = _THOUGHT in self._try(Message("assistant", _ANSWER, _THOUGHT))
        self.sought = _texts_sought_by(source)
        """Texts that make the template treat a message in another way."""
        self._call_form = next(filter(self._shows_a_call, _CALL_FORMS), CallForm())
        self._roles = dict(self._other_names_of_roles())
        self._fills_tools = not self._shows_a_bare_tool()
        self.stops = self._find_stops(templates)
        """The tokens that end a turn. A turn that the template ends with none of them gets the first."""

    def reads(self, field: str) -> bool:
        """Whether the template may read a field of this name."""
        return field in self._source

    def ends_as_text(self, templates: ChatTemplates) -> list[str]:
        """Tokens of another vocabulary that it writes after an answer, where they would be learned."""
        closing = self._try(Message("assistant", _ANSWER)).partition(_ANSWER)[2]
        learned = any_of(list(self.stops)).split(closing)[0]
        found = _END_TOKEN.findall(learned)
        return [each for each in found if each not in templates.added_tokens and "assistant" not in each]

    def render(self, conversation: Conversation, *, as_prompt: bool = False) -> str:
        """The text, as `apply_chat_template` gives it. A prompt ends where the model begins to write."""
        messages, tools = conversation.messages, conversation.tools
        if self._call_form.id_length is not None:
            messages = list(_with_ids(messages, self._call_form.id_length))
        if self._fills_tools:
            tools = [tool | {"function": _filled(tool["function"])} for tool in tools]
        try:
            return self._render(
                self._variables | conversation.arguments,
                messages=[self._fields_of(each) for each in messages],
                tools=tools or None,
                add_generation_prompt=as_prompt,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise conversation.error(
                f"the chat template refuses it ({error})", "repair the record, or set data.chatTemplate"
            ) from None

    def _fields_of(self, message: Message) -> Json:
        fields: Json = {"role": self._roles.get(message.role, message.role), "content": message.content}
        if message.others:
            fields |= message.others
        if message.reasoning:
            fields |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning)
        if message.call_id:
            fields["tool_call_id"] = message.call_id
        if message.calls:
            fields["tool_calls"] = [self._fields_of_call(call) for call in message.calls]
            if not message.content.strip():
                del fields["content"]
                fields |= self._call_form.no_content
        return fields

    def _fields_of_call(self, call: ToolCall) -> Json:
        function: Json = {"name": call.name, "arguments": call.arguments}
        if self._call_form.arguments_as_text:
            function["arguments"] = call.arguments_text or json.dumps(call.arguments, ensure_ascii=False)
        fields = function if self._call_form.is_flat else {"type": "function", "function": function}
        return {"id": call.id, **fields} if call.id else fields

    def _first_trial_that_works(self, arguments: Json) -> Conversation:
        """A question, with a system message and a tool if the template takes them. Some need them."""
        tool = {"type": "function", "function": {"name": _NAME, **_BLANK_FUNCTION}}
        for tools, system in product(([tool], []), ([Message("system", _SYSTEM)], [])):
            self._trial = Conversation("", [*system, Message("user", _QUESTION)], tools, arguments)
            if _ANSWER in self._try(Message("assistant", _ANSWER)):
                break
        return self._trial

    def _try(self, *messages: Message, trial: Conversation | None = None) -> str:
        """The text of the trial with these messages after it, or nothing if the template raises."""
        trial = trial or self._trial
        try:
            return self.render(trial._replace(messages=[*trial.messages, *messages]))
        except TrainingError:
            return ""

    def _shows_a_call(self, form: CallForm) -> bool:
        self._call_form = form
        for call_id in ("", f"call_{_ID}"):
            call = ToolCall(_NAME, {_KEY: _VALUE}, id=call_id)
            turn = self._try(Message("assistant", calls=(call,))).partition(_QUESTION)[2]
            misprints = (repr(call.arguments), f'\\"{_KEY}', "None")
            if not all(each in turn for each in (_NAME, _KEY, _VALUE)) or any(map(turn.count, misprints)):
                return False
        return True

    def _other_names_of_roles(self) -> Iterator[tuple[str, str]]:
        """The roles that the template knows only by their usual names."""
        question = self._trial.messages[-1]
        developer = self._trial._replace(messages=[Message("developer", _SYSTEM), question])
        if not self.reads("developer") or _SYSTEM not in self._try(trial=developer):
            yield "developer", "system"
        if not self.reads("ipython"):
            yield "ipython", "tool"

    def _shows_a_bare_tool(self) -> bool:
        """Whether a tool needs no description and no parameters."""
        bare = [{"type": "function", "function": {"name": _NAME}}]
        return bool(self._try(trial=self._trial._replace(tools=bare)))

    def _find_stops(self, templates: ChatTemplates) -> tuple[str, ...]:
        added, end = templates.added_tokens, templates.end_of_sequence
        tokens = any_of([token for token in added if token.strip()])
        answer = Message("assistant", _ANSWER)
        closing = self._try(answer).partition(_ANSWER)[2]
        # What closes only the last turn, after a token that closes every turn, is the end of the document.
        always = shared_start(closing, self._try(answer, Message("user", _RESULT)).partition(_ANSWER)[2])
        found = tokens.findall(always) or tokens.findall(closing)
        special = [token for token in found if added[token]]
        goes_on = "assistant" in closing  # it writes the next prompt even where none is asked for
        stops = [end if end in found else (special or found or [end])[0 if goes_on else -1], end]

        call = ToolCall(_NAME, {_KEY: _VALUE})
        one, two = (self._try(Message("assistant", calls=(call,) * count)) for count in (1, 2))
        found = tokens.findall(one.partition(_VALUE)[2])
        # A token that also stands between two calls ends a call, and not the turn.
        is_last = found and two.partition(_VALUE)[2].count(found[-1]) <= 1
        if is_last and added[found[-1]] and not set(found).intersection(stops):
            stops.append(found[-1])
        return tuple(dict.fromkeys(stops))


def _read(path: str, names: SettingNames) -> str:
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise _bad_setting(
            f"{names.chat_template}: cannot read {path[:200]} ({reason}); give the path of a Jinja file"
        ) from None
    if "messages" not in source or source.lstrip().startswith('{"') or path.endswith(".json"):
        raise _bad_setting(f"{names.chat_template}: {path} is no Jinja template of `messages`; give one")
    return source


def _defaults(arguments: Json) -> str:
    """Jinja that sets each variable which a request has not. Python's literals are Jinja's too."""
    return "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in sorted(arguments.items())
    )


def _bad_setting(message: str) -> TrainingError:
    return TrainingError(Cause.BAD_CONFIGURATION, message)


def shared_start(one: str, other: str) -> str:
    return commonprefix([one, other])  # noqa: RUF071  # they are no paths


def any_of(texts: list[str]) -> re.Pattern[str]:
    """A pattern for any of the texts, which prefers the longest. With none, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or r"\A(?!)")


def _texts_sought_by(source: str) -> list[str]:
    found = {(match[2] or match[4]).replace("\\n", "\n") for match in _SOUGHT.finditer(source)}
    return sorted(text for text in found if not text.isidentifier())  # which is the name of a field


def _filled(function: Json) -> Json:
    return function | {key: value for key, value in _BLANK_FUNCTION.items() if key not in function}


def _with_ids(messages: list[Message], length: int) -> Iterator[Message]:
    """Gives each call an id that the template takes, and each result that of its call."""

    def fitted(given: str) -> str:
        return given if length in (0, len(given)) else sha256(given.encode()).hexdigest()[:length]

    unanswered: deque[str] = deque()
    for turn, message in enumerate(messages):
        if message.calls:
            ids = [fitted(call.id or f"call_{turn}_{at}") for at, call in enumerate(message.calls)]
            unanswered = deque(ids)
            calls = (call._replace(id=each) for call, each in zip(message.calls, ids, strict=True))
            yield message._replace(calls=tuple(calls))
        elif message.role in ("tool", "ipython") and (message.call_id or unanswered):
            yield message._replace(call_id=fitted(message.call_id or unanswered.popleft()))
        else:
            yield message
