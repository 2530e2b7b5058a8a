"""`kubetron data show` beside real runs: the same samples and the same counts, in every format."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest

from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.spec import API_VERSION
from kubetron_trainer.data.indexed_writer import PassageEncoder, tokenize_to_indexed
from kubetron_trainer.data.readers import Passage
from kubetron_trainer.data.tokenizer import TextTokenizer
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.worker import train
from tests.support.chat import write_tokenizer
from tests.support.retro_index import write_index
from tests.support.vocabulary import write_wordpiece
from tests.training.harness import TINY, in_worker, recipe_of, run
from tests.training.test_chat import SHORT, chat
from tests.training.tuning import questions, squad, write_lines

BATCH = TINY["training"]["globalBatchSize"]
BYTES = {"model": {"vocabSize": 300, "layers": 1}, "data": {"tokenizer": {"type": "bytes"}}}
TWO_STEPS = {"training": {"steps": 2}}
RETRO = {"chunkSize": 4, "neighbors": 1, "encoderLayers": 1}


def previewed(recipe, count):
    """The JSON and the text of the command, or its refusal with any hint."""
    from kubetron_trainer.show import preview, view

    try:
        found = preview.open_preview(Launch.as_given(recipe), count)
    except TrainingError as error:
        return str(error), *preview.pod_hint(recipe, str(error))
    return json.loads(json.dumps(view.as_json(found))), "\n".join(map(str, view._lines(found)))


def show(*changes, count=2 * BATCH):
    return in_worker(previewed, recipe_of(*changes), count)


def train_and_watch(ctx, channel):
    """The micro-batches that the model was given, and the log."""
    from kubetron_trainer.training.engine import Engine

    batches, step = [], Engine.train

    def watched(engine, number, micro_batches):
        batches.extend({name: rows.tolist() for name, rows in each.items()} for each in micro_batches)
        return step(engine, number, micro_batches)

    with patch.object(Engine, "train", watched), redirect_stdout(StringIO()) as log:
        train(ctx, channel)
    return batches, log.getvalue()


def text(folder, *texts, **data):
    file = write_lines(folder / "text.jsonl", [{"text": each} for each in texts])
    return {"data": {"format": "text", "train": [{"path": str(file)}], **data}}


def packed_chat(folder):
    file = write_lines(folder / "chat.jsonl", SHORT)
    return [chat(write_tokenizer(folder), file, packing=True), {"training": {"sequenceLength": 128}}]


def bert(folder):
    data = text(
        folder, *["The class is a name. It is not the object."] * 20, tokenizer=write_wordpiece(folder)
    )
    return [data, {"model": {"family": "bert", "layers": 1, "kvHeads": 4}}]


def indexed(folder):
    passages = [Passage(f"Document {at}") for at in range(30)]
    tokenize_to_indexed(passages.__iter__, PassageEncoder(TextTokenizer(), False), folder / "tokens")
    data = {"format": "indexed", "train": [{"path": str(folder / "tokens")}]}
    return [{"model": {"vocabSize": 300}, "data": data}]


def retro(folder):
    source = write_index(folder / "index", [range(10 * at, 10 * at + 7) for at in range(1, 13)], [0] * 24, 4)
    return [{"model": {"family": "retro", "retro": RETRO}, "data": {"format": "retro", "train": [source]}}]


FORMATS = {
    "text": lambda folder: [BYTES, text(folder, *(f"Où est {at} ?" for at in range(30)), documentMask=True)],
    "chat": packed_chat,
    "bert": bert,
    "indexed": indexed,
    "retro": retro,
    "mock": lambda folder: [],
    "squad": lambda folder: [squad(write_lines(folder / "squad.jsonl", questions()))],
}


@pytest.mark.parametrize(
    "name", ["text", "chat", *(pytest.param(each, marks=pytest.mark.long) for each in list(FORMATS)[2:])]
)
def test_the_samples_and_counts_are_those_of_a_run(name, tmp_path):
    changes = [*FORMATS[name](tmp_path), TWO_STEPS]
    shown, printed = show(*changes)
    ((batches, log),) = run(tmp_path / "run", *changes, work=train_and_watch).results
    assert len(batches) == 2 * BATCH
    for sample, batch in zip(shown["samples"], batches, strict=True):
        length = len(sample["tokens"])
        for ours, theirs in ("tokens", "tokens"), ("labels", "labels"), ("lossMask", "loss_mask"):
            assert sample[ours] == batch[theirs][0][:length]
        assert not any(batch["loss_mask"][0][length:])
    logged = [line.removeprefix("data: ") for line in log.splitlines() if line.startswith("data: ")]
    assert len(logged) == len(shown["sources"]) == (name != "mock")
    assert set(logged) <= set(printed.splitlines())


def test_packed_answers_are_learned_and_their_prompts_are_not(tmp_path):
    shown, printed = show(*packed_chat(tmp_path), {"training": {"steps": 0, "epochs": 2}}, count=40)
    assert {each for sample in shown["samples"] for each in sample["learned"]} == {
        f"a{number}<end>" for number in range(20)
    }
    assert "<turn>user\nqqqq<end>\n<turn>assistant\n⟦a1<end>⟧\n" in printed
    (source,) = shown["sources"]
    assert (source["records"], source["examples"], source["learnedTokens"]) == (20, 20, 70)
    assert 2 <= source["epochs"] < 2.5


def test_bert_shows_what_was_masked_and_retro_its_neighbors(tmp_path):
    shown, printed = show(*bert(tmp_path))
    for sample in shown["samples"]:
        assert sample["text"].startswith("[CLS] ")
        assert sample["text"].endswith(" [SEP]")
        assert sample["learned"]
        assert set(" ".join(sample["learned"]).split()) <= {
            "the",
            "class",
            "is",
            "a",
            "name",
            ".",
            "it",
            "not",
            "object",
        }
    assert "[MASK] ⟶ " in printed
    shown, printed = show(*retro(tmp_path), count=1)
    (sample,), (source,) = shown["samples"], shown["sources"]
    first, second = (int(each) for each in sample["text"].split()[::7])
    assert sample["text"].split() == [str(each + at) for each in (first, second) for at in range(7)]
    assert sample["neighborTexts"] == [[] if 10 in (first, second) else ["10 11 12 13 14 15 16 "]] * 4
    assert (source["records"], source["tokens"]) == (12, 84)


def test_a_blend_gives_each_source_its_epochs_and_what_it_left_out(tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_lines(folder / "a.jsonl", [{"text": "🌊" * 40}, {"text": None}])
    (folder / "README.md").write_text("A card")
    (folder / os.fsdecode(b"\xff.log")).write_text("A log")
    (book := tmp_path / "book.txt").write_text("b" * 320)
    sources = [{"path": str(folder), "weight": 3}, {"path": str(book), "weight": 1}]
    shown, _ = show(BYTES, {"data": {"format": "text", "train": sources}, "training": {"steps": 10}})
    found = [[each[key] for key in ("files", "records", "tokens", "epochs")] for each in shown["sources"]]
    assert found == [[1, 2, 161, pytest.approx(3)], [1, 1, 321, pytest.approx(0.5)]]
    assert shown["sources"][0]["passedOver"] == {"README.md": "a card or licence", "\\xff.log": "a log"}
    assert (shown["sources"][0]["leftOut"], shown["warnings"]) == ({"noText": 1}, [])
    assert "🌊" * 4 in [each["text"].strip("\ufffd") for each in shown["samples"]]


def test_a_character_that_is_split_by_the_mask_is_shown_whole(tmp_path):
    masked = {"megatron": {"dataset": {"eod_mask_loss": True}}, "training": {"sequenceLength": 12}}
    shown, printed = show(BYTES, text(tmp_path, *["🌊a"] * 9), masked, count=1)
    (sample,) = shown["samples"]
    assert sample["lossMask"].count(0) == 2
    assert sample["text"] == "🌊a<eos>🌊a<eos>\ufffd"
    assert sample["learned"] == ["🌊a<eos>"] * 2
    assert "⟦🌊a<eos>⟧⟦🌊a<eos>⟧" in printed


def test_a_path_that_only_a_pod_has_is_refused_with_a_way_out():
    data = {"data": {"format": "text", "train": [{"path": "/corpus/web/*.jsonl"}]}}
    refusal, hint = show(BYTES, data, {"volumes": [{"claimName": "web", "mountPath": "/corpus"}]})
    assert refusal.startswith("data.train[0].path: no file matches /corpus/web/*.jsonl")
    assert "on the claim web" in hint
    assert "--set 'data.train=[{path: ./copy}]'" in hint
    assert show(BYTES, data) == (refusal,)


def test_the_command_shows_a_large_preset_safely_and_leaves_no_file(tmp_path):
    data = text(tmp_path, "\x1b[2J\x9b⟦a\r\n" * 4000, tokenizer={"type": "bytes"})["data"]
    spec = {"preset": "llama31_405b", "data": data}
    recipe = {"apiVersion": API_VERSION, "kind": "TrainingRecipe", "metadata": {"name": "a"}, "spec": spec}
    (empty := tmp_path / "empty").mkdir()
    done = subprocess.run(
        [Path(sys.executable).with_name("kubetron"), "data", "show", "-", "--count=1"],
        input=json.dumps(recipe).encode(),
        cwd=empty,
        env=os.environ | {"TMPDIR": str(empty)},
        capture_output=True,
        check=True,
    )
    printed = done.stdout.decode()
    assert b"Warning" not in done.stderr
    assert printed.startswith("Sample 0: 8,192 tokens, 8,192 ⟦learned⟧\n")
    assert "\n\\x1b[2J\\x9b\\u27e6a\\r\n" in printed
    assert printed.replace("\n", "").isprintable()
    assert "text.jsonl: 1 file, 1 record, 48,001 tokens; train reads " in printed
    assert not [each for each in empty.iterdir() if not each.name.startswith("torchinductor")]
