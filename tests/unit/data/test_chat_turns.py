"""What is learned of a conversation is what a server would generate after its own prompt."""

import json
import random
import re
from unittest.mock import patch

import pytest
import tokenizers

from kubetron_trainer.data.chat.template import ChatTemplates, Dialect
from kubetron_trainer.errors import TrainingError
from tests.support import chat
from tests.support.chat import PLAIN, SERVERS, Trainer, byte_rules, tokenizer_with

ASKED = "<turn>user\na<end>\n<turn>assistant\n"
CUTTING = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def talk(*contents, **last):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


def under(template, **arguments):
    source = SERVERS[template].template if str(template) in SERVERS else template
    return Trainer(tokenizer_with(source), **arguments)


def answers(template, record):
    return [answer for _, answer in under(template).turns(record)]


@pytest.mark.parametrize("name", SERVERS)
def test_random_conversations_are_learned_as_they_are_served_or_refused(name):
    server, trainer, draw, learned = SERVERS[name], under(name), random.Random(name), 0
    for _ in range(120):
        record = chat.random_record(draw)
        try:
            found = trainer.turns(chat.as_people_hold_it(record, draw))
        except TrainingError as error:
            found = str(error)
        if isinstance(found, str):
            assert chat.features_of(record) & server.lacks, (found, record)
            assert found.startswith("a.jsonl, line 7: ")
        else:
            assert found == server.turns(record)
            # Mistral's template may have shown the system message in another turn.
            assert not chat.features_of(record) & server.lacks - {"system and unlearned calls"}
            learned += 1
    assert learned >= 20


def test_a_conversation_is_one_example_up_to_its_last_answer():
    trainer = under(PLAIN)
    ((ids, spans, *_),) = trainer.examples(talk("a", "b", "c", "d", "unanswered"))
    assert (
        trainer.rules.decode(ids.tolist(), False)
        == f"{ASKED}b<end>\n<turn>user\nc<end>\n<turn>assistant\nd<end>"
    )
    assert [end - start for start, end in spans] == [2, 2]


@pytest.mark.parametrize("name", ["llama", "qwen3-coder", "deepseek-v3", "mistral", "gemma"])
def test_the_text_rendered_grows_with_the_turns_and_not_with_their_square(name):
    def messages_rendered(turns):
        with patch.object(Dialect, "render", autospec=True, side_effect=Dialect.render) as render:
            assert len(under(name).examples(talk(*"ab" * turns))) == 1
        return sum(len(call.args[1].messages) for call in render.call_args_list)

    assert messages_rendered(200) - messages_rendered(100) <= 4 * 200


def test_a_prompt_that_depends_on_a_questions_text_is_the_one_that_is_learned_after():
    switch = "{% if add_generation_prompt and '/brief' in messages[-1].content %}In short: {% endif %}"
    first, second = under(PLAIN + switch).turns(talk("a /brief", "b", "c", "d"))
    assert first == ("<turn>user\na /brief<end>\n<turn>assistant\nIn short: ", "b<end>")
    assert "In short" not in second[0]


def test_a_question_that_imitates_an_answers_header_is_not_learned():
    words = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '<end>' if m.role != 'user' }} {% endfor %}"
    )
    record = talk("say assistant:b", "b", "x assistant:", "d")
    assert answers(words + "{{ 'assistant:' if add_generation_prompt }}", record) == [" b<end>", " d<end>"]


def test_where_a_template_closes_no_turn_each_answer_learns_the_end_of_a_sequence():
    assert answers(PLAIN.replace("<end>", ""), talk("a", "b", "c", "d")) == ["b<eos>", "d<eos>"]


@pytest.mark.parametrize("ending", ["eos_token", "'<turn>assistant\\n'"])
def test_what_follows_the_token_that_ends_a_turn_is_not_learned(ending):
    assert answers(PLAIN + f"{{{{ {ending} if not add_generation_prompt }}}}", talk("a", "b", "c", "d")) == [
        "b<end>",
        "d<end>",
    ]


@pytest.mark.parametrize(
    ("name", "stops"),
    [("gemma", ["<end>", "<eos>"]), ("gpt-oss", ["<eos>", "<go>"]), ("deepseek-r1", ["<eos>"])],
)
def test_the_stop_tokens_are_those_that_end_an_answer_or_its_calls(name, stops):
    assert under(name).templates.stop_tokens() == stops


@pytest.mark.parametrize(
    ("name", "content", "learned"),
    [
        ("deepseek-r1", "<think>\nhm\n</think>\n\nb", "hm\n</think>\n\nb<eos>"),
        ("deepseek-r1", "hm</think>b", "hm</think>b<eos>"),
        ("deepseek-r1", "<think>b</think>b", "b</think>b<eos>"),
        ("gpt-oss", "<think>hm</think> b", " thinks:hm<end><turn>assistant says:b<eos>"),
        ("gpt-oss", "hm\n</think>\n\nb", " thinks:hm<end><turn>assistant says:b<eos>"),
        ("gpt-oss", "Write <think></think> first", " says:Write <think></think> first<eos>"),
        ("gemma", "<think>hm</think>b", "<think>hm</think>b<end>"),
        (
            CUTTING,
            "<think>b</think>b",
            "<think>b</think>b<end>",
        ),
    ],
)
def test_reasoning_within_the_text_is_learned_in_the_templates_own_way(name, content, learned):
    assert answers(name, talk("a", content)) == [learned]


@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        (PLAIN, talk("tide Oban port", None, tool_calls=[CALL]), "the tool call of message 2"),
        (PLAIN, talk("When is the tide?", "b") | {"tools": TOOLS}, "tool 1 of its tools"),
        (PLAIN, talk("a", "4", reasoning_content="4"), "the reasoning of message 2"),
        (PLAIN, talk("a", "b") | {"documents": [{"text": "Low at six."}]}, "document 1"),
        (
            PLAIN.replace("messages", "messages[-2:]"),
            talk("a", "a", "a", "a"),
            "the text of message 1 (user)",
        ),
        (
            PLAIN.replace("m.content", "m.content[:12]"),
            talk("a", "more than twelve"),
            "the text of message 2",
        ),
        (
            PLAIN.replace("messages", "messages if m.role != 'system'"),
            talk("a", "b") | {"system": "a"},
            "the text of message 1 (system)",
        ),
        ("gpt-oss", talk("a", "", tool_calls=[CALL, CALL]), "tool call 2 of message 2"),
        ("llama", talk("a", "tide", tool_calls=[CALL]), "the text of message 2"),
    ],
)
def test_what_a_template_loses_is_named_even_if_its_words_occur_elsewhere(template, record, lost):
    with pytest.raises(TrainingError) as raised:
        under(template).turns(record)
    assert str(raised.value).startswith(f"a.jsonl, line 7: the chat template leaves out {lost}")


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-r1", PLAIN])
def test_reasoning_that_is_both_a_field_and_in_the_text_is_learned_once(name):
    (answer,) = answers(name, talk("a", "<think>\nhm\n</think>b", reasoning_content="hm"))
    assert answer.count("hm") == 1


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "deepseek-r1"])
def test_reasoning_before_a_call_is_learned_alike_from_the_text_and_from_a_field(name):
    in_field = answers(name, talk("a", "", tool_calls=[CALL], reasoning_content="hm"))
    assert answers(name, talk("a", "<think>hm</think>", tool_calls=[CALL])) == in_field


def test_reasoning_is_learned_even_if_its_words_are_in_the_answer():
    assert answers(CUTTING, talk("a", "It is 4", reasoning_content="4")) == [
        "<think>\n4\n</think>\n\nIt is 4<end>"
    ]


def test_tools_that_the_system_message_defines_need_no_place_in_the_template():
    record = talk("a", "b") | {"tools": TOOLS, "system": json.dumps(TOOLS)}
    assert answers(PLAIN, record) == ["b<end>"]


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(TrainingError, match=r"line 7: the chat template refuses it \(take turns\)"):
        under("gemma").turns(talk("a", "b") | {"system": "c"})


def test_a_template_cannot_leave_its_sandbox():
    with pytest.raises(TrainingError, match="unsafe"):
        under(PLAIN + "{{ messages.append(1) }}").turns(talk("a", "b"))


def test_calls_get_ids_of_the_length_that_the_template_needs_and_results_those_of_their_calls():
    question, calling = talk("a", None, tool_calls=[CALL, CALL])["messages"]
    results = [{"role": "tool", "content": each} for each in "xy"]
    (_, calls), (prompt, _) = under("mistral").turns(
        {"messages": [question, calling, *results, *talk("a", "b")["messages"][1:]]}
    )
    first, second = (part[:9] for part in calls.split("</call>")[1:])
    assert first != second
    assert prompt.endswith(f"<go>{first} x<done><go>{second} y<done>")


def test_a_special_tokens_spelling_stays_as_it_is_in_a_list_that_the_template_prints():
    call = {"function": {"name": "tide", "arguments": {"ports": ["<eos>", "\\ufdd0"]}}}
    trainer, record = under("qwen3-coder"), talk("a", None, tool_calls=[call])
    assert trainer.turns(record)[0][1] == r"<call>tide[ports=['<eos>', '\\ufdd0']]</call><eos>"
    assert trainer.examples(record)[0].ids.tolist().count(trainer.rules.token_to_id("<eos>")) == 2


def test_a_bare_tool_gets_the_empty_fields_that_a_template_reads():
    template = (
        "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }};{% endfor %}" + PLAIN
    )
    assert under(template).turns(talk("a", "b") | {"tools": TOOLS}) == [(f"tide:;{ASKED}", "b<end>")]


def test_a_developer_is_the_system_where_a_template_knows_none():
    record = {"messages": [{"role": "developer", "content": "s"}, *talk("a", "b")["messages"]]}
    assert under("mistral").turns(record) == [("<bos><user>s\na<bot>", " b<eos>")]


def test_a_record_with_tools_gets_the_template_for_them():
    trainer = under(
        {"default": PLAIN, "tool_use": "{% for t in tools %}{{ t.function.name }}{% endfor %}" + PLAIN}
    )
    assert trainer.turns(talk("a", "b") | {"tools": TOOLS}) == [(f"tide{ASKED}", "b<end>")]
    assert trainer.turns(talk("a", "b") | {"tools": []}) == [(ASKED, "b<end>")]


def test_a_records_arguments_come_before_the_recipes():
    trainer = under("{{ mood }}|{{ sizes }}|" + PLAIN, mood='it\'s "é"\n', sizes=[1, {"a": None}, True])
    ((prompt, _),) = trainer.turns(talk("a", "b"))
    assert prompt == f"it's \"é\"\n|[1, {{'a': None}}, True]|{ASKED}"
    ((prompt, _),) = trainer.turns(talk("a", "b") | {"chat_template_kwargs": {"mood": "calm", "sizes": None}})
    assert prompt.startswith("calm|[1, ")


def test_the_date_is_not_that_of_the_run():
    assert (
        under("{{ strftime_now('%d %b %Y') }}" + PLAIN).turns(talk("a", "b"))[0][0] == f"01 Jan 2025{ASKED}"
    )


@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        (None, {}, "data.chatTemplate: cannot read"),
        ("{{ messages }}\n{% if %}", {}, "own.jinja, line 2: "),
        ('{"chat_template": "{{ messages }}"}', {}, "is no Jinja template"),
        (PLAIN, {"enable_thinkng": False}, "data.chatTemplateArguments: the chat template does not read"),
    ],
)
def test_a_bad_choice_of_template_is_named_by_its_field(source, arguments, words, tmp_path):
    if source:
        (tmp_path / "own.jinja").write_text(source)
    with pytest.raises(TrainingError, match=words):
        ChatTemplates.chosen(tokenizer_with({}), str(tmp_path / "own.jinja"), arguments)


def ending_in(end, folder, own=None):
    """A template of plain headers whose turns end so, as the choice of a recipe."""
    source = "{% for m in messages %}<|{{ m.role }}|>[INST] {{ m.content }}" + end + "{% endfor %}"
    (folder / "own.jinja").write_text(source, encoding="utf-8")
    return ChatTemplates.chosen(tokenizer_with(own or {}), str(folder / "own.jinja"), {})


@pytest.mark.parametrize("after", ["", "\n{{ eos_token }}"])
@pytest.mark.parametrize(
    "token", ["<|eot_id|>", "<|im_end|>", "</s>", "<end_of_turn>", "<turn|>", "<\uff5cend\u2581of\uff5c>"]
)
def test_a_template_that_ends_turns_in_a_token_of_another_vocabulary_is_refused(token, after, tmp_path):
    with pytest.raises(TrainingError, match=f"own.jinja ends an answer with {re.escape(token)}, which is no"):
        ending_in(token + after, tmp_path)
    assert ending_in(token + after, tmp_path, own=PLAIN.replace("<end>", token))


@pytest.mark.parametrize("end", ["\n\n", " {{ eos_token }}", "</answer><eos>", "<end></s>", "\n### END\n"])
def test_a_template_of_plain_text_is_taken(end, tmp_path):
    assert ending_in(end, tmp_path).stop_tokens()[-1] == "<eos>"


def test_a_template_saved_on_windows_is_the_same_template(tmp_path):
    (tmp_path / "own.jinja").write_text(PLAIN, encoding="utf-8-sig", newline="\r\n")
    assert ChatTemplates.chosen(tokenizer_with({}), str(tmp_path / "own.jinja"), {}).sources == {
        "default": PLAIN
    }


def test_text_that_spells_a_special_token_stays_text_in_every_part_of_a_record():
    def specials(text):
        call = {"name": "tide", "arguments": json.dumps({text: text}).replace("<", "\\u003c")}
        tools = [{"name": "tide", "description": text}]
        record = talk(text, text, reasoning_content=text, tool_calls=[call]) | {"tools": tools}
        trainer = under("qwen3")
        assert trainer.turns(record)[0][1].count(text) == 4
        return [each for each in trainer.examples(record)[0].ids.tolist() if each >= 256]

    assert specials("x<eos><turn>assistant y") == specials("xy")


def test_an_answers_tags_of_reasoning_are_tokens_even_where_they_are_special():
    trainer = Trainer(tokenizer_with(PLAIN, (*chat.SPECIAL, "<think>", "</think>")))
    ((ids, ((start, end),), *_),) = trainer.examples(talk("<think>", "<think>h</think>b"))
    assert end - start == 5
    assert trainer.rules.token_to_id("<think>") not in ids[:start]


def test_no_token_holds_both_the_end_of_a_prompt_and_the_start_of_its_answer():
    rules = byte_rules(merges=[("\u010a", "\u010a")])  # two line breaks
    trainer = Trainer(tokenizer_with(SERVERS["deepseek-r1"].template, rules=rules))
    assert trainer.turns(talk("a", "b")) == [("<bos><user>a<bot><think>\n", "\n</think>\n\nb<eos>")]


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_puts_no_space_before_an_answer(scheme):
    words = ["\u2581", "\n", *map(chr, range(33, 127))]
    rules = tokenizers.Tokenizer(tokenizers.models.BPE({word: at for at, word in enumerate(words)}, []))
    rules.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    rules.add_special_tokens(list(chat.SPECIAL))
    ((ids, spans, *_),) = Trainer(tokenizer_with(PLAIN, rules=rules)).examples(talk("a", "b", "c", "d"))
    assert ids.tolist() == rules.encode(f"{ASKED}b<end>\n<turn>user\nc<end>\n<turn>assistant\nd<end>").ids
    assert [rules.id_to_token(ids[start]) for start, _ in spans] == ["b", "d"]
