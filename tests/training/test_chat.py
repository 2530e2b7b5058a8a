"""Runs on chat data: what is left out, prepared examples, LoRA's stop token, and what an export serves."""

import json
from unittest.mock import patch

import pytest

from kubetron.recipe.tool_requests import DataPrepareRequest
from kubetron.report import Cause
from kubetron_trainer.data.chat.prepare import prepare_chat
from kubetron_trainer.data.readers import SourceReader
from kubetron_trainer.data.sft import files
from kubetron_trainer.errors import TrainingError
from tests.support.chat import PLAIN, write_tokenizer
from tests.training.harness import RankError, in_worker, recipe_of, run
from tests.training.test_text import open_here
from tests.training.tuning import LORA, write_lines

SHORT = [{"prompt": "q" * (1 + 3 * number), "completion": f"a{number}"} for number in range(20)]
LONG = {"prompt": "q", "completion": "a" * 70}
OWN = "{{ mood }}" + PLAIN.replace("<end>", "<done>")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def chat(tokenizer, path, **data):
    return {
        "data": {"format": "chat", "train": [{"path": str(path)}], "tokenizer": tokenizer, **data},
        "model": {"vocabSize": 300, "layers": 1},
        "training": {"sequenceLength": 64, "steps": 1},
    }


def opened(recipes, folder):
    """The digest and the warnings of each recipe's data, or its refusal."""
    found = []
    for recipe in recipes:
        try:
            splits = open_here(recipe_of(recipe), folder)
            found.append((splits.order, splits.warnings))
        except TrainingError as error:
            found.append(str(error))
    return found


def prepare(source, output, tokenizer, workers=1, **settings):
    request = {"output": str(output), "tokenizer": tokenizer, "textField": "text", "sentences": False}
    request |= {"format": "chat", "workers": workers, "overwrite": False, **settings}
    return prepare_chat(
        [SourceReader(source)], DataPrepareRequest.model_validate(request), lambda count: None
    )


def test_what_is_left_out_is_counted_and_many_long_answers_are_refused(tokenizer, tmp_path):
    bad, empty = {"prompt": "q", "completion": "a", "label": False}, {"prompt": "q", "completion": None}
    contents = {
        "clean": SHORT[:9],
        "few": [bad, *SHORT[:9], LONG, empty, {}],
        "many": [*SHORT[:9], LONG, LONG],
    }
    recipes = [chat(tokenizer, write_lines(tmp_path / name, each)) for name, each in contents.items()]
    clean, (order, warnings), refusal = in_worker(opened, recipes, tmp_path / "run")
    assert clean == (order, ())
    assert [each.removeprefix(f"{tmp_path}/few: ")[:32] for each in warnings] == [
        "1 of 13 records are marked as no",
        "2 of 13 records have an empty pr",
        "1 of 10 answers are too long for",
    ]
    assert refusal.startswith("data.train[0].path: 2 of the 11 answers")


def test_prepared_examples_are_those_that_a_run_makes_and_need_its_template(tokenizer, tmp_path):
    source = write_lines(tmp_path / "chat.jsonl", [*SHORT, LONG])
    (tmp_path / "own.jinja").write_text(OWN)
    own = {"chatTemplate": str(tmp_path / "own.jinja"), "chatTemplateArguments": {"mood": "calm"}}
    assert prepare(source, tmp_path / "prepared", tokenizer, **own).examples == 21
    whole = {"training": {"sequenceLength": 128}}
    recipes = [
        chat(tokenizer, path, **own) | length
        for length in ({}, whole)
        for path in (source, tmp_path / "prepared")
    ]
    *found, refusal = in_worker(opened, [*recipes, chat(tokenizer, tmp_path / "prepared")], tmp_path / "run")
    assert found[0][0] == found[1][0] != found[2][0] == found[3][0]
    assert [len(warnings) for _, warnings in found] == [2, 2, 0, 0]
    assert "was prepared with another format, chat template or arguments" in refusal


def test_workers_write_the_same_files_and_name_a_bad_record(tokenizer, tmp_path):
    source = write_lines(tmp_path / "chat.jsonl", SHORT * 40)
    with patch.object(files, "BYTES_FOR_A_WORKER", 1):
        assert prepare(source, tmp_path / "one", tokenizer) == prepare(source, tmp_path / "two", tokenizer, 2)
        with pytest.raises(TrainingError, match="line 2: it is a preference pair"):
            prepare(
                write_lines(source, [LONG, {"chosen": "a", "rejected": "b"}]), tmp_path / "bad", tokenizer, 2
            )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chat.jsonl", "one", "two"]


def test_prepare_replaces_only_its_own_folder_and_only_when_asked(tokenizer, tmp_path):
    source = write_lines(tmp_path / "chat.jsonl", SHORT)
    prepare(source, tmp_path / "out", tokenizer)
    with pytest.raises(TrainingError, match="pass --overwrite"):
        prepare(source, tmp_path / "out", tokenizer)
    assert prepare(write_lines(source, SHORT[:2]), tmp_path / "out", tokenizer, overwrite=True).examples == 2
    with pytest.raises(TrainingError, match="holds other files"):
        prepare(source, tmp_path, tokenizer, overwrite=True)


def served(folder):
    from transformers import AutoTokenizer

    tokenizer, asked = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "q"}]
    stops = json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"]
    prompts = [
        tokenizer.apply_chat_template(asked, tokenize=False, **each) for each in ({}, {"mood": "glad"})
    ]
    return prompts, tokenizer.convert_ids_to_tokens(stops)


def test_an_export_serves_the_template_and_arguments_that_it_was_trained_with(tokenizer, tmp_path):
    (tmp_path / "own.jinja").write_text(OWN)
    own = {"chatTemplate": str(tmp_path / "own.jinja"), "chatTemplateArguments": {"mood": "calm"}}
    recipe = chat(tokenizer, write_lines(tmp_path / "chat.jsonl", SHORT), **own)
    run(tmp_path / "run", recipe)
    (tmp_path / "own.jinja").unlink()
    run(tmp_path / "run", recipe, {"export": {"format": "huggingface"}})
    assert in_worker(served, tmp_path / "run/export") == (
        ["calm<turn>user\nq<done>\n", "glad<turn>user\nq<done>\n"],
        ["<eos>", "<done>"],
    )


def write_base(folder, is_tied):
    """A Llama that has trained `<eos>` and none of the tokens after it. `<done>` is a copy of it."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=300, num_hidden_layers=1, rms_norm_eps=1e-5, tie_word_embeddings=is_tied, **sizes
    )
    model = LlamaForCausalLM(config)
    rows = model.lm_head.weight.data
    rows[257:] = rows[257] + 0.02 * rows[257:]
    rows[264] = rows[256]
    model.save_pretrained(folder)


@pytest.mark.parametrize(("is_tied", "tensor"), [(False, 2), (True, 1)])
def test_lora_is_refused_on_a_stop_token_that_the_base_never_trained(is_tied, tensor, tokenizer, tmp_path):
    in_worker(write_base, tmp_path / "base", is_tied)
    recipe = [
        LORA,
        chat(tokenizer, write_lines(tmp_path / "chat.jsonl", SHORT)),
        {"initFrom": {"huggingface": str(tmp_path / "base")}, "model": {"tiedEmbeddings": is_tied}},
    ]
    with pytest.raises(RankError, match="answers end in <end>, which the base model never trained") as raised:
        run(tmp_path / "a", *recipe, {"parallelism": {"tensor": tensor}}, ranks=tensor)
    assert raised.value.cause == Cause.BAD_DATA
    (tmp_path / "own.jinja").write_text(OWN)
    ways_out = (
        {"data": {"chatTemplate": str(tmp_path / "own.jinja")}} if is_tied else {"peft": {"method": "none"}}
    )
    assert run(tmp_path / "b", *recipe, ways_out).column("step") == [1]
