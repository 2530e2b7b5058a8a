import json

import pytest
from tokenizers import ByteLevelBPETokenizer

from kubetron.recipe.schema.data import Tokenizer
from kubetron.report import Cause
from kubetron_trainer.data.tokenizer import load_tokenizer
from kubetron_trainer.errors import TrainingError

TEXT = "Hello, hello  wörld!\n"
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "##s", "!"]


def load(kind, path, **options):
    return load_tokenizer(Tokenizer(type=kind, path=str(path), **options))


@pytest.fixture
def trained(tmp_path):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT] * 3, show_progress=False, special_tokens=["<s>", "<|endoftext|>"])
    tokenizer.save_model(str(tmp_path))
    tokenizer.save_model(str(tmp_path), "gpt2")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize("name", ["", "gpt2-vocab.json"])
def test_gpt2_reads_a_folder_or_a_vocabulary_with_its_merges_beside_it(name, trained, tmp_path):
    loaded = load("gpt2", tmp_path / name)
    assert loaded.encode([TEXT]) == [trained.encode(TEXT).ids]
    assert (loaded.size, loaded.end_of_document) == (trained.get_vocab_size(), 1)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tokenizer_config.json", {"eos_token": "<|endoftext|>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|endoftext|>"}}),
        ("config.json", {"eos_token_id": 1}),
    ],
)
def test_hugging_face_finds_the_end_token_wherever_it_is_named(name, settings, trained, tmp_path):
    with pytest.raises(TrainingError, match="no token ends a document"):
        load("huggingface", tmp_path)
    (tmp_path / name).write_text(json.dumps(settings))
    assert load("huggingface", tmp_path / "tokenizer.json").end_of_document == 1


@pytest.mark.parametrize(
    ("extra", "lowercase", "ids"),
    [([], None, [4, 5, 6]), ([], False, [0, 6]), (["Café"], False, [7, 5, 6]), (["A"], None, [0, 6])],
)
def test_wordpiece_lowercases_as_asked_or_else_as_its_vocabulary_is(extra, lowercase, ids, tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join(WORDS + extra), encoding="utf-8-sig")
    assert load("wordpiece", tmp_path, lowercase=lowercase).encode(["Cafés!"]) == [ids]


def test_missing_files_and_tokens_are_named(tmp_path):
    with pytest.raises(TrainingError, match=r"there is no vocab\.json"):
        load("gpt2", tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS[:3]))
    with pytest.raises(TrainingError, match=r"has no \[MASK\]"):
        load("wordpiece", tmp_path)


def test_the_vocabulary_digest_follows_the_ids_and_not_how_they_were_stored(trained, tmp_path):
    def digest(end):
        (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": end}))
        return load("huggingface", tmp_path).vocabulary()

    assert digest(0) != digest(1) == load("gpt2", tmp_path).vocabulary()
    words = json.loads((tmp_path / "vocab.json").read_text())
    (tmp_path / "vocab.json").write_text(json.dumps(words | {"a": words["b"], "b": words["a"]}))
    assert load("gpt2", tmp_path).vocabulary() != digest(1)


@pytest.mark.parametrize(
    ("token", "cause"), [("hf_secret", Cause.DOWNLOAD_FAILED), ("hf_secret\x1fx", Cause.BAD_CONFIGURATION)]
)
def test_an_outage_is_retried_and_no_error_holds_the_token(token, cause, monkeypatch):
    def download(*_, **__):
        raise ConnectionError(f"Bearer {token}")

    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", download)
    with pytest.raises(TrainingError) as raised:
        load("huggingface", "team/model")
    assert raised.value.cause == cause
    assert "hf_secret" not in str(raised.value)
