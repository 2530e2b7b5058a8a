import pytest

from kubetron_trainer.data.readers import DataRecord
from kubetron_trainer.data.sft.chat import ChatTemplate
from kubetron_trainer.errors import TrainingError

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{{ '\n' }}{% endfor %}"
)
FORGETFUL = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
# The system's message moves into the user's last one, and only while that is the last of all.
WANDERING = PLAIN.replace(
    "{{ m.content }}", "{{ 'Be brief. ' * (loop.last and m.role == 'user') }}{{ m.content }}"
)


def conversation(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def examples(fields, source=PLAIN):
    template = ChatTemplate(source + PROMPT, {"bos_token": "^", "eos_token": "$"}, ("$", "<end>"))
    found = template.render_examples(DataRecord("a.jsonl, line 7", fields))
    return [(each.text, [each.text[slice(*span)] for span in each.answers]) for each in found]


def test_each_of_the_assistants_turns_is_learned_to_its_end():
    assert examples({"messages": conversation("a", "b", "c", "d", "unanswered")}) == [
        ("^<user>a$\n<assistant>b$\n<user>c$\n<assistant>d$", ["b$", "d$"])
    ]


def test_a_prompt_and_a_completion_are_a_conversation():
    assert examples({"prompt": "a", "completion": "b"}) == examples({"messages": conversation("a", "b")})


def test_turns_in_a_prompt_or_with_no_weight_are_not_learned():
    *prompt, completion = conversation("a", "b", "c", "d")
    ((_, learned),) = examples({"prompt": prompt, "completion": [completion]})
    prompt[1] |= {"weight": 0}
    assert examples({"messages": [*prompt, completion]})[0][1] == learned == ["d$"]


def test_a_turn_that_the_template_later_rewrites_ends_an_example():
    assert examples({"messages": conversation("a", "hm</think>b", "c", "d")}, FORGETFUL) == [
        ("^<user>a$\n<assistant>hm</think>b$", ["hm</think>b$"]),
        ("^<user>a$\n<assistant>b$\n<user>c$\n<assistant>d$", ["d$"]),
    ]


def test_an_answer_follows_the_prompt_that_it_would_be_served_with():
    assert examples({"prompt": "a", "completion": "yes"}, WANDERING) == [
        ("^<user>Be brief. a$\n<assistant>yes$", ["yes$"])
    ]


def test_a_short_answer_is_not_mistaken_for_part_of_what_closes_it():
    ((_, learned),) = examples(
        {"prompt": "a", "completion": "d"}, WANDERING.replace("{{ eos_token }}", "<end>")
    )
    assert learned == ["d<end>"]


def test_where_a_template_closes_no_turn_each_answer_learns_the_end_of_a_document():
    assert examples({"messages": conversation("a", "b", "c", "d")}, PLAIN.replace("{{ eos_token }}", "")) == [
        ("^<user>a\n<assistant>b$", ["b$"]),
        ("^<user>a\n<assistant>b\n<user>c\n<assistant>d$", ["d$"]),
    ]


def test_a_null_is_no_key():
    messages = [message | {"tool_calls": None} for message in conversation("a", "b")]
    assert examples({"messages": messages}, PLAIN.replace("m.content", "'tool_calls' in m"))[0][1] == [
        "False$"
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"text": "a"}, ": the record has no 'messages' (its keys: text)"),
        ({"prompt": "a"}, ": the record has no 'completion'"),
        ({"messages": conversation("a")}, ": it has no assistant's answer"),
        ({"messages": ["a"]}, ', messages[0]: "a" is not an object'),
        ({"messages": [{"role": "gpt", "content": "a"}]}, ', messages[0]: "gpt" is not a role'),
        ({"messages": conversation("a", None)}, ", messages[1]: 'content' is null, not a string"),
    ],
)
def test_a_bad_conversation_is_named_by_its_place(fields, words):
    with pytest.raises(TrainingError) as raised:
        examples(fields)
    assert str(raised.value).startswith(f"a.jsonl, line 7{words}")


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(TrainingError, match=r"line 7: the chat template refuses it \(no users\)"):
        examples({"prompt": "a", "completion": "b"}, "{{ raise_exception('no users') }}")
