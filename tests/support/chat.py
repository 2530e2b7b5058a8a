"""Chat templates in the shapes of the vendors', each with a model of the server that would use it.

A `Server` says by its own code what it prompts with and what a model must then generate, so it is a reference
that shares nothing with the trainer.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from kubetron_trainer.data.chat.encoder import ChatEncoder
from kubetron_trainer.data.chat.template import ChatTemplates
from kubetron_trainer.data.readers import DataRecord
from kubetron_trainer.data.tokenizer import TextTokenizer

SPECIAL = ("<eos>", "<bos>", "<turn>", "<end>", "<user>", "<bot>", "<call>", "</call>", "<done>", "<go>")
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{{ '\n' }}{% endfor %}" + PROMPT


def byte_rules(special=SPECIAL, merges=()):
    """A token for each byte, and for each of `merges`."""
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    rules = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: at for at, word in enumerate(words)}, [*merges])
    )
    rules.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    rules.decoder = tokenizers.decoders.ByteLevel()
    rules.add_special_tokens(list(special))
    return rules


def tokenizer_with(templates, special=SPECIAL, rules=None):
    """Its first special token ends a sequence, and its second begins one."""
    rules = rules or byte_rules(special)
    return TextTokenizer(
        rules,
        rules.get_vocab_size(),
        end_of_sequence=rules.token_to_id(special[0]),
        special_tokens={"eos_token": special[0], "bos_token": special[1]},
        chat_templates=templates if isinstance(templates, dict) else {"default": templates},
    )


def write_tokenizer(folder, template=PLAIN):
    folder.mkdir(exist_ok=True)
    byte_rules().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return {"type": "huggingface", "path": str(folder)}


class Trainer:
    """What the trainer makes of records."""

    def __init__(self, tokenizer, **arguments):
        self.rules, self.left_out = tokenizer.backend, Counter()
        self.templates = ChatTemplates.chosen(tokenizer, None, arguments)
        self.encoder = ChatEncoder(tokenizer, self.templates)

    def examples(self, fields):
        return list(self.encoder([DataRecord("a.jsonl, line 7", fields)], self.left_out))

    def turns(self, fields):
        """Each learned answer, after all that the model reads before it."""
        return [
            tuple(self.rules.decode(part.tolist(), False) for part in (ids[:start], ids[start:end]))
            for ids, answers, *_ in self.examples(fields)
            for start, end in answers
        ]


@dataclass(frozen=True)
class Server:
    """A template, and how a server uses it."""

    template: str
    generates: Callable[[dict, dict], str]
    """From an assistant's message and the template's arguments."""
    lacks: set[str] = field(default_factory=set)
    """What it has no way to write, of `features_of`."""
    gives: Callable[[dict], dict] = dict
    """A message in the form that the template needs."""
    special: tuple[str, ...] = SPECIAL

    def turns(self, record):
        messages, arguments = record["messages"], record.get("chat_template_kwargs", {})
        return [
            (self._prompt(messages[:at], record.get("tools"), arguments), self.generates(each, arguments))
            for at, each in enumerate(messages)
            if each["role"] == "assistant" and each.get("weight") != 0
        ]

    def _prompt(self, messages, tools, arguments):
        (text,), _ = render_jinja_template(
            [list(map(self.gives, messages))],
            tools,
            chat_template=self.template,
            add_generation_prompt=True,
            **{"eos_token": self.special[0], "bos_token": self.special[1], **arguments},
        )
        return text


def features_of(record):
    """What a record asks of a template."""
    found = {"tools"} if record.get("tools") else set()
    is_off = record.get("chat_template_kwargs", {}).get("enable_thinking") is False
    for each in record["messages"]:
        calls, is_learned = each.get("tool_calls", []), each.get("weight") != 0
        reasons = "reasoning_content" in each and is_learned
        has = {
            "system": each["role"] == "system",
            "calls": calls,
            "unlearned calls": calls and not is_learned,
            "two calls": len(calls) > 1,
            "text with a call": calls and each["content"],
            "text and reasoning with a call": calls and each["content"] and "reasoning_content" in each,
            "unlearned text with a call": calls and each["content"] and not is_learned,
            "reasoning": reasons,
            "reasoning while off": reasons and is_off,
        }
        found |= {name for name, is_there in has.items() if is_there}
    return found | ({"system and unlearned calls"} if found >= {"system", "unlearned calls"} else set())


_TEXTS = ("Yes", "4", "tide", "assistant", "Où ? 🌊", 'A "quote" \\ here', "Two\n\nlines", "{{ x }}", "user")
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}
    for name in ("tide", "ferry")
    for parameters in [{"type": "object", "properties": {"port": {"type": "string"}}}]
]


def random_record(draw):
    """A conversation as transformers takes it. Its texts are short and repeat, to mislead any search."""
    rates = {name: draw.choice([0, 0, 0.5]) for name in ("calls", "reasoning", "unlearned", "two", "beside")}

    def happens(name):
        return draw.random() < rates[name]

    def text():
        return " ".join(draw.choices(_TEXTS, k=draw.randint(1, 2)))

    def assistant(**fields):
        reasoning = {"reasoning_content": text()} if happens("reasoning") else {}
        return {"role": "assistant", **fields, **reasoning, **({"weight": 0} if happens("unlearned") else {})}

    messages = [{"role": "system", "content": text()}] * draw.randint(0, 1)
    for _ in range(draw.choice([1, 1, 2, 3, 12])):
        messages.append({"role": "user", "content": text()})
        while happens("calls"):
            calls = [
                {
                    "id": f"id{len(messages):05}{at:02}",
                    "type": "function",
                    "function": {"name": draw.choice(["tide", "ferry"]), "arguments": {"port": text()}},
                }
                for at in range(1 + happens("two"))
            ]
            messages.append(assistant(content=text() if happens("beside") else "", tool_calls=calls))
            messages += [{"role": "tool", "content": text(), "tool_call_id": each["id"]} for each in calls]
        messages.append(assistant(content=text()))
    messages[-1].pop("weight", None)
    record = {"messages": messages, **({"tools": _TOOLS} if draw.random() < 0.3 else {})}
    return record | ({"chat_template_kwargs": {"enable_thinking": False}} if draw.random() < 0.2 else {})


def as_people_hold_it(record, draw):
    """The same record in another form: with JSON in strings, parts, an exporter's nulls or other names."""
    record = json.loads(json.dumps(record))
    for each in record["messages"]:
        if draw.random() < 0.3:
            each["role"] = each["role"].upper()
        if draw.random() < 0.3:
            each["content"] = [{"type": "text", "text": each["content"]}] if each["content"] else None
        if draw.random() < 0.3:
            each["thinking"] = each.pop("reasoning_content", None)
        for call in each.setdefault("tool_calls", draw.choice([None, []])) or []:
            if draw.random() < 0.5:
                call["function"]["arguments"] = dumps(call["function"]["arguments"])
    for tool in record.get("tools", []):
        tool["function"]["parameters"]["properties"]["of_another_tool"] = None
    return {key: json.dumps(value) if draw.random() < 0.2 else value for key, value in record.items()}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def calls_of(message, form, between=""):
    """Writes each call by `form`, which may name its `name`, `arguments`, `port` and `id`."""
    return between.join(
        form.format(name=name, arguments=dumps(arguments), id=each["id"], **arguments)
        for each in message.get("tool_calls", [])
        for name, arguments in [each["function"].values()]
    )


def thought_of(message):
    return f"{message.get('reasoning_content', '')}\n</think>\n\n"


def with_arguments_as_text(message, no_content=""):
    calls = [
        each | {"function": each["function"] | {"arguments": dumps(each["function"]["arguments"])}}
        for each in message.get("tool_calls", [])
    ]
    return message | ({"tool_calls": calls, "content": message["content"] or no_content} if calls else {})


def _jinja(source):
    """Without the line breaks and the indentation that make it readable. `\\n` stands for a real one."""
    return re.sub(r"\n *", "", source).replace("\\n", "{{ '\\n' }}")


_CALL = "<call>{name} {arguments}</call>"
_JINJA_CALL = "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"
_TEXT_CALL = "{{ '<call>' + c.function.name + ' ' + c.function.arguments + '</call>' }}"
_TOOL_LIST = "{% if tools %}<turn>tools\\n{{ tools | tojson }}<end>{% endif %}"

SERVERS = {
    # One call at most, known by its key, in place of the text. It trims, and quotes a tool's result.
    "llama": Server(
        _jinja(rf"""{{{{ bos_token }}}}{_TOOL_LIST}
        {{% for m in messages %}}<turn>{{{{ m.role }}}}\n
          {{% if 'tool_calls' in m %}}
            {{% if m.tool_calls | length != 1 %}}{{{{ raise_exception('one call only') }}}}{{% endif %}}
            {{% set c = m.tool_calls[0] %}}{{{{ c.function | tojson }}}}<go>
          {{% elif m.role == 'tool' %}}{{{{ m.content | tojson }}}}<eos>
          {{% else %}}{{{{ m.content | trim }}}}<eos>{{% endif %}}
        {{% endfor %}}""")
        + PROMPT,
        lambda m, _: (
            calls_of(m, '{{"name": "{name}", "arguments": {arguments}}}<go>') or m["content"] + "<eos>"
        ),
        {"two calls", "text with a call", "reasoning"},
    ),
    # Reasoning stays only after the last question. The last turn always has tags. A switch closes them.
    "qwen3": Server(
        _jinja(rf"""{_TOOL_LIST}{{% set asked = namespace(at=0) %}}
        {{% for m in messages %}}{{% if m.role == 'user' %}}{{% set asked.at = loop.index %}}{{% endif %}}
        {{% endfor %}}
        {{% for m in messages %}}<turn>{{{{ m.role }}}}\n
          {{% if m.role == 'assistant' and loop.index > asked.at and (loop.last or m.reasoning_content) %}}
            <think>\n{{{{ m.reasoning_content }}}}\n</think>\n\n
          {{% endif %}}
          {{{{ m.content }}}}{{% for c in m.tool_calls %}}{_JINJA_CALL}{{% endfor %}}<eos>\n
        {{% endfor %}}
        {{% if add_generation_prompt %}}<turn>assistant\n
          {{% if enable_thinking is false %}}<think>\n\n</think>\n\n{{% endif %}}
        {{% endif %}}"""),
        lambda m, switches: (
            ("" if switches else f"<think>\n{thought_of(m)}") + m["content"] + calls_of(m, _CALL) + "<eos>"
        ),
        {"reasoning while off"},
    ),
    # It walks the arguments, so they must be an object.
    "qwen3-coder": Server(
        _jinja(rf"""{_TOOL_LIST}
        {{% for m in messages %}}<turn>{{{{ m.role }}}}\n{{{{ m.content }}}}
          {{% for c in m.tool_calls %}}<call>{{{{ c.function.name }}}}
            {{% for k, v in c.function.arguments | items %}}[{{{{ k }}}}={{{{ v }}}}]{{% endfor %}}
          </call>{{% endfor %}}<eos>\n
        {{% endfor %}}""")
        + PROMPT,
        lambda m, _: m["content"] + calls_of(m, "<call>{name}[port={port}]</call>") + "<eos>",
        {"reasoning"},
    ),
    # The arguments must be text. The question brings the answer's header, and tools are not written.
    "deepseek-v3": Server(
        _jinja(rf"""{{{{ bos_token }}}}
        {{% for m in messages %}}
          {{% if m.role == 'user' %}}<user>{{{{ m.content }}}}<bot>
          {{% elif m.role == 'tool' %}}<go>{{{{ m.content }}}}<done>
          {{% elif m.role == 'system' %}}{{{{ m.content }}}}
          {{% else %}}{{{{ m.content }}}}{{% for c in m.tool_calls %}}{_TEXT_CALL}{{% endfor %}}<eos>
          {{% endif %}}
        {{% endfor %}}"""),
        lambda m, _: m["content"] + calls_of(m, _CALL) + "<eos>",
        {"tools", "reasoning"},
        with_arguments_as_text,
    ),
    # The prompt opens the reasoning, which every turn loses. Calls need a null text, and close no turn.
    "deepseek-r1": Server(
        _jinja(rf"""{{{{ bos_token }}}}
        {{% for m in messages %}}
          {{% if m.role != 'assistant' %}}<user>{{{{ m.content }}}}
          {{% elif m.content is none %}}<bot>{{% for c in m.tool_calls %}}{_TEXT_CALL}{{% endfor %}}
          {{% else %}}<bot>{{{{ m.content.split('</think>')[-1] }}}}<eos>{{% endif %}}
        {{% endfor %}}
        {{% if add_generation_prompt %}}<bot><think>\n{{% endif %}}"""),
        lambda m, _: thought_of(m) + m["content"] + calls_of(m, _CALL) + "<eos>",
        {"tools", "text with a call"},
        lambda m: with_arguments_as_text(m, None),
    ),
    # The tools move to the last question, and the system message too, while that is the last message of all.
    "mistral": Server(
        _jinja(rf"""{{{{ bos_token }}}}
        {{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}}
        {{% for m in messages if m.role != 'system' %}}
          {{% if m.role == 'user' %}}{{% if m is sameas last %}}{_TOOL_LIST}{{% endif %}}<user>
            {{% if loop.last and messages[0].role == 'system' %}}{{{{ messages[0].content }}}}\n{{% endif %}}
            {{{{ m.content }}}}<bot>
          {{% elif m.role == 'tool' %}}<go>{{{{ m.tool_call_id }}}} {{{{ m.content }}}}<done>
          {{% elif m.tool_calls is defined %}}
            {{% for c in m.tool_calls %}}
              {{% if c.id | length != 9 %}}{{{{ raise_exception('an id has 9 characters') }}}}{{% endif %}}
              {_JINJA_CALL}{{{{ c.id }}}}
            {{% endfor %}}{{{{ eos_token }}}}
          {{% else %}} {{{{ m.content }}}}{{{{ eos_token }}}}{{% endif %}}
        {{% endfor %}}"""),
        lambda m, _: (calls_of(m, _CALL + "{id}") or f" {m['content']}") + "<eos>",
        {"reasoning", "text with a call", "system and unlearned calls"},
    ),
    # It reads `thinking`, and drops it once a later turn is final. Each kind of turn has its own last token.
    "gpt-oss": Server(
        _jinja(rf"""{_TOOL_LIST}
        {{% for m in messages %}}
          {{% if m.role != 'assistant' %}}<turn>{{{{ m.role }}}}:{{{{ m.content }}}}<end>
          {{% elif m.tool_calls is defined %}}
            {{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}}
            {{% if (m.thinking or m.content) and not later | rejectattr('tool_calls') | list %}}
              <turn>assistant thinks:{{{{ m.thinking or m.content }}}}<end>
            {{% endif %}}
            {{% set c = m.tool_calls[0].function %}}
            <turn>assistant to {{{{ c.name }}}}:{{{{ c.arguments | tojson }}}}<go>
          {{% elif loop.last and not add_generation_prompt %}}
            {{% if m.thinking %}}<turn>assistant thinks:{{{{ m.thinking }}}}<end>{{% endif %}}
            <turn>assistant says:{{{{ m.content }}}}<eos>
          {{% else %}}<turn>assistant says:{{{{ m.content }}}}<end>{{% endif %}}
        {{% endfor %}}
        {{% if add_generation_prompt %}}<turn>assistant{{% endif %}}"""),
        lambda m, _: (
            (
                f" thinks:{thought}<end><turn>assistant"
                if (thought := m.get("reasoning_content") or ("tool_calls" in m and m["content"]))
                else ""
            )
            + (calls_of(m, " to {name}:{arguments}<go>") or f" says:{m['content']}<eos>")
        ),
        {"two calls", "text and reasoning with a call", "unlearned text with a call"},
    ),
    # Two roles in turn, of which the assistant's has another name. Its turns do not end in `eos_token`.
    "gemma": Server(
        _jinja(r"""{{ bos_token }}
        {% for m in messages %}
          {% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('take turns') }}{% endif %}
          <turn>{{ 'user' if m.role == 'user' else 'model' }}\n{{ m.content | trim }}<end>\n
        {% endfor %}
        {% if add_generation_prompt %}<turn>model\n{% endif %}"""),
        lambda m, _: m["content"] + "<end>",
        {"system", "tools", "calls", "reasoning"},
    ),
}
