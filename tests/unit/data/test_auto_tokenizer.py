"""`type: huggingface` against transformers, special tokens in text, and the tokens around a document."""

import json
import pickle
import subprocess
import sys
from codecs import BOM_UTF8
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from kubetron_trainer.data.indexed_writer import PassageBatch, PassageEncoder, in_batches
from kubetron_trainer.data.readers import Passage
from kubetron_trainer.errors import TrainingError
from tests.support.hub import NAME, serving
from tests.support.tokenizer_files import (
    PROSE,
    added_by_settings,
    byte_level,
    loaded,
    save,
    sentencepiece,
    unigram,
    word_level,
)

KINDS = {
    "byte level": (byte_level("<s>", "</s>"), added_by_settings(261, "<think>")),
    "sentencepiece": (sentencepiece(), {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "unigram": (unigram(), {}),
    "word level": (word_level("Oak", "the"), {}),
}


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """Ours and transformers', of the same files."""
    from transformers import AutoTokenizer

    rules, settings = KINDS[request.param]
    chosen = save(tmp_path_factory.mktemp("tokenizer"), rules, **settings)
    return loaded(chosen), AutoTokenizer.from_pretrained(chosen["path"])


def test_text_and_templates_get_the_ids_of_transformers(pair):
    ours, theirs = pair
    text, rendered = " Oak the<think>  Oak\n", "<s>user:\nOak</s>\nOak </s>"
    assert ours.encode([text]) == [theirs.encode(text, add_special_tokens=False)]
    assert ours.encode_rendered([rendered])[0][0] == theirs.encode(rendered, add_special_tokens=False)


@given(
    text=st.lists(st.sampled_from(["</s>", "<s>", "</S>", "</", "s>", " ", "Oak", "\ufdd0", "\ufdd1"])).map(
        "".join
    )
)
def test_only_a_template_gives_special_tokens(pair, text):
    ours, theirs = pair
    start, end = theirs.convert_tokens_to_ids(["<s>", "</s>"])
    (plain,) = ours.encode([text])
    assert not {start, end} & set(plain)
    rendered = f"{ours.escape(text)}</s>"
    ((ids, spans),) = ours.encode_rendered([rendered])
    assert ids == [*plain, end]
    assert rendered[slice(*spans[-1])] == "</s>"


def test_unigram_breaks_ties_as_transformers_does_in_every_process(tmp_path):
    from transformers import AutoTokenizer

    scores = {"\u2581": -2.0122928619384766, "-": -2.8912456035614014, "---": -4.009618282318115}
    rules = Tokenizer(models.Unigram([("<pad>", 0), ("</s>", 0), ("<unk>", 0), *scores.items()], 2))
    chosen = save(tmp_path, rules, tokenizer_class="T5Tokenizer", extra_ids=0)
    ours, texts = loaded(chosen), ["-" * count for count in range(1, 80)]
    right = AutoTokenizer.from_pretrained(tmp_path)(texts, add_special_tokens=False)["input_ids"]
    for each in (ours, pickle.loads(pickle.dumps(ours))):
        assert each.encode(texts) == each.rendered_ids(texts) == right


def test_the_spelling_of_a_special_token_is_kept_as_text_and_an_ordinary_added_token_keeps_its_id(tmp_path):
    tokenizer = loaded(save(tmp_path, byte_level("<s>", "</s>"), **added_by_settings(261, "<think>")))
    (ids,) = tokenizer.encode(["<think><s>old</s>"])
    assert (ids[0], tokenizer.backend.decode(ids[1:])) == (261, "<s>old</s>")


def test_every_template_is_loaded_from_each_place(tmp_path):
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    assert loaded(save(tmp_path, byte_level(), chat_template="a")).chat_templates == {"default": "a"}
    chosen = save(tmp_path, byte_level(), chat_template=named)
    assert loaded(chosen).chat_templates == {"default": "a", "tool_use": "b"}
    (tmp_path / "chat_template.jinja").write_bytes(BOM_UTF8 + b"c")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "rag.jinja").write_text("d")
    assert loaded(chosen).chat_templates == {"default": "c", "rag": "d"}


def test_code_of_a_repository_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    with pytest.raises(TrainingError, match="needs code of its own"):
        loaded(save(tmp_path, byte_level(), **own))
    assert not (tmp_path / "ran").exists()


def test_a_model_without_a_vocabulary_gets_no_made_up_one(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(TrainingError, match=r"there is no tokenizer\.json"):
        loaded({"type": "huggingface", "path": str(tmp_path)})


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("tokenizer_config.json", '{"eos_token": "</s>",}', "is not JSON"),
    ],
)
def test_a_broken_file_is_named(name, content, words, tmp_path):
    chosen = save(tmp_path, byte_level("</s>"))
    (tmp_path / name).write_text(content)
    with pytest.raises(TrainingError, match=f"{name} {words}"):
        loaded(chosen)


def test_a_padding_token_beyond_the_models_vocabulary_is_no_obstacle_to_text(tmp_path):
    tokenizer = loaded(save(tmp_path, byte_level("</s>"), pad_token="<pad>"))
    assert (tokenizer.size, tokenizer.size_of_text()) == (261, 260)


def test_a_restart_needs_neither_transformers_nor_the_hub(tmp_path, monkeypatch):
    script = f"""
import sys
sys.modules["torch"] = None
from tests.support.tokenizer_files import loaded
print(loaded({{"type": "huggingface", "path": "{NAME}"}}).encode([" the"]), "transformers" in sys.modules)
"""
    save(tmp_path / "model", byte_level("</s>"))
    with serving() as hub:
        hub.push(tmp_path / "model")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[258]] True\n"
        hub.is_down = True
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[258]] False\n"


DEEPSEEK = [f"<\uff5c{place}\u2581of\u2581sentence\uff5c>" for place in ("begin", "end")]
LLAMA_3 = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"]
CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("special", "opening", "bos", "eos", "template", "start", "end"),
    [
        (["<s>", "</s>"], "<s>", "<s>", "</s>", "{{ eos_token }}", "<s>", "</s>"),
        (LLAMA_3, LLAMA_3[0], LLAMA_3[0], "<|eot_id|>", None, *LLAMA_3[:2]),
        (CHATML, None, None, "<|im_end|>", "<|im_end|>", "none", "<|endoftext|>"),
        (CHATML, None, "<|im_start|>", "<|im_end|>", "<|im_start|>", "none", "<|endoftext|>"),
        (DEEPSEEK, None, *DEEPSEEK, "{{ bos_token }}", *DEEPSEEK),
        (["<bos>", "<eos>", "<end_of_turn>"], "<bos>", "<bos>", "<end_of_turn>", None, "<bos>", "<eos>"),
        (CHATML[:1], None, CHATML[0], CHATML[0], "{{ bos_token }}", "none", CHATML[0]),
        (["</s>", "<turn>"], None, None, "<turn>", "<turn>", "none", "</s>"),
        (["</s>", "<eod>"], None, None, "<eod>", None, "none", "<eod>"),
    ],
    ids=["Llama 2", "Llama 3", "Qwen", "SmolLM", "DeepSeek", "Gemma", "GPT-2", "own turn", "own end"],
)
def test_a_document_is_as_in_pretraining(special, opening, bos, eos, template, start, end, tmp_path):
    rules = byte_level(*special, opening=opening)
    tokenizer = loaded(save(tmp_path, rules, bos_token=bos, eos_token=eos, chat_template=template))
    assert tokenizer.documents() == {"documentStart": start, "documentEnd": end}
    assert tokenizer.closing == rules.token_to_id(eos)


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({}, [259, 64, 65, 260, 259, 66, 260]),
        ({"documentStart": "none"}, [64, 65, 260, 66, 260]),
        ({"documentStart": "eos", "documentEnd": "none"}, [260, 64, 65, 260, 66]),
        ({"documentEnd": "<eod>"}, [259, 64, 65, 261, 259, 66, 261]),
    ],
)
def test_a_document_of_several_passages_is_opened_and_ended_once(fields, ids, tmp_path, monkeypatch):
    tokenizer = loaded(save(tmp_path, byte_level("<s>", "</s>", "<eod>", opening="<s>")), **fields)
    encoder, passages = (
        PassageEncoder(tokenizer, sentences=False),
        [Passage("a", False), Passage("b"), Passage("c")],
    )
    assert encoder.by_passage(PassageBatch(passages, opens_document=True)).ids.tolist() == ids
    monkeypatch.setattr("kubetron_trainer.data.indexed_writer.BATCH_CHARACTERS", 1)
    monkeypatch.setattr("kubetron_trainer.data.indexed_writer.LONGEST_TEXT", 0)
    assert [each for batch in in_batches(passages) for each in encoder.by_passage(batch).ids] == ids


def test_a_document_in_passages_has_the_ids_that_it_has_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("kubetron_trainer.data.indexed_writer.BATCH_CHARACTERS", 30)
    encoder = PassageEncoder(
        loaded(save(tmp_path, byte_level("<s>", "</s>", opening="<s>"))), sentences=False
    )
    texts = [PROSE[start : start + 20] for start in range(0, 200, 20)]
    cut = [Passage(text[at : at + 3], at == 18) for text in texts for at in range(0, 20, 3)]
    found = [encoder.by_passage(batch) for batch in in_batches(cut)]
    whole = encoder.by_passage(PassageBatch(list(map(Passage, texts)), opens_document=True))
    assert [each for some in found for each in some.ids] == whole.ids.tolist()
    assert all(some.lengths.sum() == len(some.ids) and some.lengths.min() >= 0 for some in found)


def test_a_token_that_the_vocabulary_lacks_is_refused_by_its_field(tmp_path):
    with pytest.raises(TrainingError, match=r"documentEnd: the tokenizer has no token '<eos>'.*'</s>'"):
        loaded(save(tmp_path, byte_level("</s>")), documentEnd="<eos>")


def test_a_vocabulary_covers_those_that_it_only_adds_tokens_to(tmp_path):
    base = byte_level("<s>", "</s>")
    stored = sha256(json.dumps([sorted(base.get_vocab().items()), 260]).encode()).hexdigest()[:16]  # by 0.1.0
    assert loaded(save(tmp_path, base), documentEnd="<s>").vocabulary() == stored
    instruct = loaded(save(tmp_path, base, eos_token="<turn>", **added_by_settings(261, "<think>")))
    assert instruct.vocabulary() != stored
    assert instruct.covers(stored)
    assert not loaded(save(tmp_path, base)).covers(instruct.vocabulary())
    assert not loaded(save(tmp_path, byte_level("</s>", "<s>"))).covers(stored)
