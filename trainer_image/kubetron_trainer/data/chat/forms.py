"""Reads a record as a `Conversation`, from any of the forms in which people hold chat data.

Those are OpenAI's messages, TRL's prompt and completion, ShareGPT and Alpaca. Any list or object may also be
JSON in a string, as in a CSV file. A null or empty field counts as absent: exporters give every record and
message each key that any has, and templates test for the key alone.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kubetron.recipe.base import Json
from kubetron.recipe.problems import either
from kubetron.recipe.schema.data import CHAT_VARIABLES
from kubetron_trainer.data.chat.conversation import Conversation, Message, ToolCall
from kubetron_trainer.data.chat.guard import END_THINK, THINK
from kubetron_trainer.data.counts import LeftOut
from kubetron_trainer.data.readers import DataRecord
from kubetron_trainer.data.readers.records import as_record, lacks

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_ROLE_BY_NAME = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
_MESSAGE_LISTS = ("messages", "conversations", "conversation")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_RECORD_MARKS = ("label", "kto_tag", "weight")
_MESSAGE_MARKS = ("weight", "train", "training", "loss")
_READ = {"role", "from", "content", "value", "refusal", "tool_calls", "function_call", "tool_call_id"}
_READ |= {*_REASONING, *_MESSAGE_MARKS}
_EMPTY: tuple[object, ...] = (None, "", [], {})
_NOTHING = [Message("user"), Message("assistant")]
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_WORDS = re.compile(r"[^A-Za-z_-]")
# How pandas and `datasets` write a list of messages in a CSV file.
_PRINTED_MESSAGES = re.compile(r"""\[(\{'|'\{")(role|content|from)['"]:""")


def read_conversation(record: DataRecord) -> Conversation | LeftOut:
    """The record's conversation, or the reason to leave it out."""
    fields = record.fields
    if any(key in fields and _says_no(fields[key]) for key in _RECORD_MARKS):
        return LeftOut.MARKED_BAD
    messages = _messages(record)
    if system := _first(record, "system", "system_prompt"):
        messages = _with_system(messages, record.get(system, str), record)
    answers = [at for at, each in enumerate(messages) if at and each.role == "assistant"]
    if not answers:
        _refuse_a_preference(record)
        raise record.error("it has no assistant's answer to learn", "add one, or remove the record")
    if not (learned := [at for at in answers if messages[at].is_learned]):
        last = messages[answers[-1]]
        return LeftOut.MARKED_BAD if last.content.strip() or last.calls else LeftOut.EMPTY
    if not any(each.content.strip() for each in messages[: learned[0]]):
        return LeftOut.EMPTY
    if messages[0].is_learned:  # a greeting, which follows no prompt
        messages[0] = messages[0]._replace(is_learned=False)
    return Conversation(record.place, messages[: learned[-1] + 1], _tools(record), _arguments(record))


def _messages(record: DataRecord) -> list[Message]:
    fields = record.fields
    if key := _first(record, *_MESSAGE_LISTS):
        messages = _listed(record, key) or _NOTHING
        if _first(record, "completion") and messages[-1].role != "assistant":
            return [*_unlearned(messages), *_side(record, "completion", "assistant")]
        return messages
    if not (answer := _first(record, "completion", "output", "response")):
        _refuse_a_preference(record)
    if _first(record, "prompt") and (answer == "completion" or not _first(record, "instruction")):
        if answer in ("output", "response") and _first(record, "input"):
            raise record.error("it has both 'prompt' and 'input'", "rename 'prompt' to 'instruction'")
        return [*_unlearned(_side(record, "prompt", "user")), *_side(record, answer, "assistant")]
    if _first(record, "instruction", "input"):
        return [*_alpaca_prompt(record), *_side(record, answer, "assistant")]
    if fields.keys() & {*_MESSAGE_LISTS, "prompt", "completion", "instruction", "output"}:
        return _NOTHING
    raise record.error(
        lacks("messages", fields),
        "give messages, conversations, prompt and completion, or instruction and output",
    )


def _refuse_a_preference(record: DataRecord) -> None:
    if _first(record, "chosen") and _first(record, "rejected"):
        raise record.error(
            "it is a preference pair, and chat data has one answer to learn",
            "to learn 'chosen' alone, rename it to 'completion'",
        )


def _alpaca_prompt(record: DataRecord) -> list[Message]:
    messages = []
    for pair in _decoded(record, "history", list) if _first(record, "history") else []:
        if not (isinstance(pair, list) and list(map(type, pair)) == [str, str]):
            raise record.error("'history' is not a list of pairs of an instruction and its output")
        messages += [Message("user", pair[0]), _answer(pair[1])]
    asked = [record.get(key, str) for key in ("instruction", "input", "context") if _first(record, key)]
    return [*messages, Message("user", "\n\n".join(asked))]


def _side(record: DataRecord, key: str | None, role: str) -> list[Message]:
    """A prompt or a completion, which is a text or messages."""
    if key is None:
        return [Message(role)]
    value = record.fields[key]
    if isinstance(value, list) or _is_json_of_messages(value):
        return _listed(record, key)
    text = _text(record, key)
    if role != "assistant":
        return [Message(role, text)]
    # A column of that name may also hold a setting, such as true or "high".
    reasons = any(_WORDS.search(each) for each in map(record.fields.get, _REASONING) if isinstance(each, str))
    return [_answer(text)._replace(reasoning=_reasoning(record, text) if reasons else "")]


def _reasoning(item: DataRecord, content: str) -> str:
    """That in a field of its own, unless the content has it too, as exports of a server's answers do."""
    reasoning = item.get(key, str) if (key := _first(item, *_REASONING)) else ""
    thought, tag, _ = content.partition(END_THINK)
    is_repeated = tag and thought.strip().removeprefix(THINK).strip() == reasoning.strip()
    return "" if is_repeated or reasoning.isspace() else reasoning


def _is_json_of_messages(value: object) -> bool:
    if isinstance(value, str) and value.startswith("["):
        if _PRINTED_MESSAGES.match(value):  # to be refused, and not learned as text
            return True
        with suppress(ValueError, TypeError, AttributeError):
            items = json.loads(value)
            return bool(items) and all(each.keys() >= {"role", "content"} for each in items)
    return False


def _answer(text: str) -> Message:
    return Message("assistant", text, is_learned=bool(text.strip()))


def _unlearned(messages: list[Message]) -> list[Message]:
    return [each._replace(is_learned=False) if each.is_learned else each for each in messages]


def _with_system(messages: list[Message], system: str, record: DataRecord) -> list[Message]:
    if messages[0].role not in ("system", "developer"):
        return [Message("system", system), *messages]
    if messages[0].content.strip() not in ("", system.strip()):
        raise record.error("its 'system' differs from its system message", "keep one of them")
    return [messages[0]._replace(content=system), *messages[1:]]


def _listed(record: DataRecord, key: str) -> list[Message]:
    items = _decoded(record, key, list)
    messages = []
    for at, item in enumerate(items):
        # Most are a role and a text, and need none of the other checks.
        is_pair = type(item) is dict and len(item) == 2
        if is_pair and type(content := item.get("content")) is str and (role := item.get("role")) in ROLES:
            messages.append(_answer(content) if role == "assistant" else Message(role, content))
        else:
            messages.append(_message(_object(record, f"{key}[{at}]", item), record))
    return messages


def _message(item: DataRecord, record: DataRecord) -> Message:
    name = item.get(_first(item, "role", "from") or "role", str)
    if (role := _ROLE_BY_NAME.get(name.strip().lower())) is None:  # a template would pass over it in silence
        raise item.error(f"{json.dumps(name)} is not a role", f"use {either(ROLES)}")
    fields, key = item.fields, _first(item, "content", "value", "refusal")
    others = {name: value for name, value in fields.items() if name not in _READ and value not in _EMPTY}
    if name.strip().lower() == "function_call":  # ShareGPT's role, whose text is the call
        content, reasoning, calls = "", "", _calls(item, key or "value", record)
    else:
        content, reasoning = _content(item, key, role) if key else ("", "")
        calls = _calls(item, found, record) if (found := _first(item, "tool_calls", "function_call")) else ()
    reasoning = _reasoning(item, content) or (reasoning if reasoning.strip() else "")
    if not (content or reasoning or calls or fields.keys() & {"content", "value"}) and others:
        raise item.error(lacks("content", fields))
    if role != "assistant" and (reasoning or calls):
        raise item.error(f"it has reasoning or a call, and its role is {role}, not assistant")
    is_learned = (
        role == "assistant"
        and bool(content.strip() or calls or reasoning)
        and not any(_says_no(fields.get(mark)) for mark in _MESSAGE_MARKS)
    )
    return Message(role, content, reasoning, calls, str(fields.get("tool_call_id") or ""), is_learned, others)


def _content(item: DataRecord, key: str, role: str) -> tuple[str, str]:
    """A message's text, and the reasoning among its parts."""
    value = item.fields[key]
    if role in ("tool", "ipython") and not isinstance(value, str) and not _is_parts(value):
        return json.dumps(value, ensure_ascii=False, default=str), ""  # as a server gets a tool's result
    if not isinstance(value, list):
        return _text(item, key), ""
    texts, thoughts = [], []
    for at, each in enumerate(value):
        part = _object(item, f"{key}[{at}]", {"type": "text", "text": each} if type(each) is str else each)
        if (kind := part.get("type", str)) in _TEXT_PARTS:
            texts.append(_text(part, _first(part, "text", "refusal", "content") or "text"))
        elif kind in _REASONING:
            thoughts.append(_content(part, _first(part, kind, "text") or kind, role)[0])
        else:
            raise part.error(f"it is of type {json.dumps(kind)}, and only text is trained on", "remove it")
    return "".join(texts), "".join(thoughts)


def _is_parts(value: object) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return isinstance(value, list) and all(type(each) is dict and each.get("type") in kinds for each in value)


def _calls(item: DataRecord, key: str, record: DataRecord) -> tuple[ToolCall, ...]:
    calls = []
    for call in _each(item, key):
        function = _object(call, "function", call.fields["function"]) if _first(call, "function") else call
        arguments, text = {}, ""
        if found := _first(function, "arguments", "parameters"):
            arguments = _decoded(function, found, dict)
            if not isinstance(given := function.fields[found], str):
                arguments = _without_nulls(arguments) if _is_padded(record) else arguments
            elif given.lstrip().startswith("{"):
                text = given
        calls.append(ToolCall(function.get("name", str), arguments, text, str(call.fields.get("id") or "")))
    return tuple(calls)


def _is_padded(record: DataRecord) -> bool:
    """Whether an exporter gave it null fields, so that a null among a call's arguments is another call's.

    The sign is a user's message with null calls, which nothing else writes.
    """
    lists = (record.fields.get(key) for key in (*_MESSAGE_LISTS, "prompt"))
    first = next((each[0] for each in lists if isinstance(each, list) and each), None)
    return isinstance(first, dict) and any(
        first.get(key, "") is None for key in ("tool_calls", "function_call")
    )


def _tools(record: DataRecord) -> list[Json]:
    """The tools, each in the form in which a server takes it."""
    tools = []
    for tool in _each(record, key) if (key := _first(record, "tools", "functions")) else ():
        if _first(tool, "function"):
            outer, function = tool.fields, _object(tool, "function", tool.fields["function"])
        else:
            outer = {"type": "function"}
            function = DataRecord(
                tool.place, {key: each for key, each in tool.fields.items() if key != "type"}
            )
        function.get("name", str)
        inner = dict(function.fields)
        if isinstance(inner.get("parameters"), str):
            inner["parameters"] = _decoded(function, "parameters", dict) if inner["parameters"] else None
        tools.append(_without_nulls(outer | {"function": inner}, is_schema=True))
    return tools


def _without_nulls(value: Any, *, is_schema: bool = False) -> Any:
    """Drops null fields at any depth. A schema keeps a null default where its type allows one."""
    if isinstance(value, list):
        return [_without_nulls(each, is_schema=is_schema) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_nulls(each, is_schema=is_schema)
        for key, each in value.items()
        if each is not None or (is_schema and key == "default" and _allows_null(value))
    }


def _allows_null(schema: Json) -> bool:
    return schema.get("nullable") is True or "'null'" in repr([schema.get("type"), schema.get("anyOf")])


def _arguments(record: DataRecord) -> Json:
    arguments = {}
    if _first(record, "chat_template_kwargs"):
        arguments = _without_nulls(_decoded(record, "chat_template_kwargs", dict))
        if taken := arguments.keys() & set(CHAT_VARIABLES):
            raise record.error(f"its chat_template_kwargs set {min(taken)}", "remove that")
    if _first(record, "documents"):
        arguments["documents"] = [_without_nulls(each.fields) for each in _each(record, "documents")]
    return arguments


def _says_no(mark: object) -> bool:
    """Whether a label or a weight is false or zero, in JSON or as the text of a table's cell."""
    return mark is not None and str(mark).strip().lower() in ("false", "0", "0.0", "-1", "bad", "rejected")


def _first(record: DataRecord, *keys: str) -> str | None:
    """The first of the keys under which the record has something."""
    fields = record.fields
    for key in keys:
        if key in fields and fields[key] not in _EMPTY:
            return key
    return None


def _text(record: DataRecord, key: str) -> str:
    if type(value := record.fields.get(key)) is int:  # which `datasets` and pandas make of "4"
        return str(value)
    return "" if value is None else record.get(key, str)


def _decoded[T](record: DataRecord, key: str, kind: type[T]) -> T:
    """The list or object under `key`, which may be JSON in a string."""
    if isinstance(value := record.fields[key], kind):
        return value
    return DataRecord(record.place, {key: _from_json(record, key, value)}).get(key, kind)


def _each(record: DataRecord, key: str) -> Iterator[DataRecord]:
    """The objects under `key`: a list of them or a single one."""
    value = _from_json(record, key, record.fields.get(key))
    if not isinstance(value, list):
        return iter([_object(record, key, value)] if value is not None else [])
    return (_object(record, f"{key}[{at}]", each) for at, each in enumerate(value))


def _object(parent: DataRecord, name: str, value: object) -> DataRecord:
    place = f"{parent.place}, {name}"
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _from_json(parent, name, value)
    return as_record(value, place)


def _from_json(record: DataRecord, key: str, value: object) -> object:
    """Decodes a string, as often as it was encoded."""
    try:
        while isinstance(value, str):
            value = json.loads(value)
    except json.JSONDecodeError as error:
        what = f"{key!r} is text, and not JSON ({error.msg}, at character {error.pos})"
        if _PRINTED_MESSAGES.match(error.doc):
            fix = "`to_csv` writes lists as Python prints them, so save the table as JSON Lines or Parquet"
            raise record.error(what, fix) from None
        raise record.error(what) from None
    return value
