"""Every form of a chat record gives the conversation that was meant."""

import json

import pyarrow
import pytest
from pyarrow.parquet import write_table

from kubetron_trainer.data.chat.conversation import Message, ToolCall
from kubetron_trainer.data.chat.forms import read_conversation
from kubetron_trainer.data.counts import LeftOut
from kubetron_trainer.data.readers import DataRecord, SourceReader
from kubetron_trainer.errors import TrainingError

USER, ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
ASKED, ANSWERED = Message("user", "a"), Message("assistant", "b", is_learned=True)


def read(fields):
    return read_conversation(DataRecord("a.jsonl, line 7", fields))


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [USER, ANSWER], "label": True, "system": "", "tools": None},
        {"messages": json.dumps([USER, ANSWER])},
        {
            "messages": [
                USER | {"role": "User"},
                ANSWER | {"role": "ASSISTANT", "tool_calls": [], "name": None},
            ]
        },
        {"messages": [USER | {"content": parts("", "a")}, ANSWER | {"content": parts("b")}]},
        {"messages": [USER, {"role": "assistant", "content": None, "refusal": "b"}]},
        {"messages": [USER], "completion": "b"},
        {"messages": [USER, ANSWER], "chosen": [USER, ANSWER], "rejected": [USER]},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"prompt": "a", "completion": "b", "messages": None, "instruction": "of another use"},
        {"prompt": [USER], "completion": json.dumps([ANSWER])},
        {"instruction": "a", "input": "", "output": "b"},
        {"instruction": "a", "response": "b"},
    ],
)
def test_each_form_gives_the_same_conversation(fields):
    assert read(fields)[1:] == ([ASKED, ANSWERED], [], {})


def test_alpaca_has_its_input_its_history_and_its_system_message():
    fields = {"instruction": "c", "input": "d", "output": "b", "history": [["a", "b"]], "system": "s"}
    assert read(fields).messages == [
        Message("system", "s"),
        ASKED,
        ANSWERED,
        Message("user", "c\n\nd"),
        ANSWERED,
    ]


@pytest.mark.parametrize(
    ("column", "reasoning"),
    [
        ({"reasoning_content": "Add them."}, "Add them."),
        ({"reasoning": "相加"}, "相加"),
        ({"reasoning": "high"}, ""),
        ({"thinking": True}, ""),
    ],
)
def test_a_column_of_reasoning_is_the_answers_unless_it_is_a_setting(column, reasoning):
    for fields in ({"prompt": "a", "completion": "b"}, {"instruction": "a", "output": "b"}):
        assert read(fields | column).messages[1] == ANSWERED._replace(reasoning=reasoning)


def test_a_whole_number_is_its_digits():
    for fields in ({"prompt": "a", "completion": 0}, {"messages": [USER, ANSWER | {"content": 0}]}):
        assert read(fields).messages[1] == ANSWERED._replace(content="0")


def test_pandas_null_is_an_absent_field(tmp_path):
    (tmp_path / "a.json").write_text('[{"instruction": "a", "input": NaN, "output": "b"}]')
    (record,) = SourceReader(tmp_path / "a.json").records()
    assert read_conversation(record).messages == [ASKED, ANSWERED]


def test_an_answer_that_is_json_stays_text():
    assert read({"prompt": "a", "completion": '[{"role": 1}]'}).messages[1].content == '[{"role": 1}]'


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": None}}}]},
        {"role": "assistant", "tool_calls": json.dumps([{"name": "f", "arguments": {"x": None}}])},
        {"role": "assistant", "content": "", "function_call": {"name": "f", "arguments": '{"x": null}'}},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": null}}'},
    ],
)
def test_each_form_of_a_call_gives_the_same_one(message):
    _, calling = read({"messages": [USER, message]}).messages
    assert (calling.content, [call[:2] for call in calling.calls]) == ("", [("f", {"x": None})])


def test_the_nulls_of_an_exporter_are_dropped_from_tools_and_calls_in_every_format(tmp_path):
    def record(name, key):
        schema = {"type": "object", "properties": {key: {"type": "string"}, "n": {"type": "integer"}}}
        schema["properties"]["n"] |= {"default": 1} if name == "f" else {}
        calling = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {key: "v"}}}]}
        tool = {"type": "function", "function": {"name": name, "parameters": schema}}
        return {"messages": [USER, calling], "tools": [tool]}

    records = [record("f", "x"), record("g", "y")]
    table = pyarrow.Table.from_pylist(records)
    write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(table.to_pylist()))
    for name in ("a.parquet", "a.json"):
        found = [read_conversation(each) for each in SourceReader(tmp_path / name).records()]
        assert [each.tools for each in found] == [each["tools"] for each in records]
        assert found[1].messages[1].calls == (ToolCall("g", {"y": "v"}),)


def test_a_null_default_that_a_tool_allows_is_kept():
    function = {
        "name": "f",
        "parameters": {"properties": {"x": {"type": ["string", "null"], "default": None}}},
    }
    assert read({"messages": [USER, ANSWER], "functions": [function]}).tools == [
        {"type": "function", "function": function}
    ]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": "false"}, {"content": " "}])
def test_a_turn_that_is_marked_or_empty_is_read_and_not_learned(mark):
    messages = read({"messages": [USER, ANSWER | mark, USER, ANSWER]}).messages
    assert [each.is_learned for each in messages] == [False, False, False, True]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        *(
            ({"prompt": "a", "completion": "b", "label": no}, LeftOut.MARKED_BAD)
            for no in (False, 0, "False")
        ),
        ({"messages": [USER, ANSWER], "kto_tag": False}, LeftOut.MARKED_BAD),
        ({"messages": [USER, ANSWER | {"weight": 0}]}, LeftOut.MARKED_BAD),
        ({"messages": [USER, ANSWER | {"content": None}]}, LeftOut.EMPTY),
        ({"prompt": [USER, ANSWER, USER], "completion": ""}, LeftOut.EMPTY),
        ({"prompt": "", "completion": "b"}, LeftOut.EMPTY),
        ({"messages": []}, LeftOut.EMPTY),
    ],
)
def test_a_record_with_nothing_to_learn_is_left_out_for_its_reason(fields, why):
    assert read(fields) is why


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"text": "a"}, ": the record has no 'messages' (its keys: text)"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, ": it is a preference pair"),
        ({"prompt": "a", "input": "c", "output": "b"}, ": it has both 'prompt' and 'input'"),
        ({"messages": [USER]}, ": it has no assistant's answer"),
        ({"messages": ["a"]}, ', messages[0]: "a" is not an object'),
        ({"messages": "[{'role': 'user'}]"}, ": 'messages' is text, and not JSON"),
        ({"prompt": str([USER]), "completion": str([ANSWER])}, ": 'prompt' is text, and not JSON"),
        ({"prompt": "a", "completion": str([json.dumps(ANSWER)])}, ": 'completion' is text, and not JSON"),
        ({"prompt": "a", "input": "c", "response": "b"}, ": it has both 'prompt' and 'input'"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, ', messages[0]: "narrator" is not a role'),
        ({"messages": [USER, {"role": "gpt", "text": "b"}]}, ", messages[1]: the record has no 'content'"),
        ({"messages": [USER | {"content": [{"type": "image"}]}]}, ", messages[0], content[0]: it is of type"),
        (
            {"messages": [USER, ANSWER | {"function_call": {"name": "f", "arguments": "{"}}]},
            ", messages[1], function_call: 'arguments' is text, and not JSON",
        ),
        ({"system": "s", "messages": [{"role": "system", "content": "t"}, USER, ANSWER]}, ": its 'system'"),
        ({"messages": [USER, ANSWER], "chat_template_kwargs": {"tools": 1}}, ": its chat_template_kwargs"),
    ],
)
def test_a_bad_record_is_named_by_its_place(fields, words):
    with pytest.raises(TrainingError) as raised:
        read(fields)
    assert str(raised.value).startswith(f"a.jsonl, line 7{words}")
