"""Prepared files, checkpoints, pretrained weights and exports agree on what a token is."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

from kubetron.recipe.tool_requests import DataPrepareRequest
from kubetron.report import Cause
from kubetron_trainer.data.prepare import prepare
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.tokenizer_files import PROSE, added_by_settings, byte_level, loaded, save, sentencepiece
from tests.training.harness import RankError, difference, in_worker, recipe_of, run
from tests.training.served import export_command
from tests.training.test_text import open_here

SMALL = {"model": {"vocabSize": 264}, "training": {"steps": 2}}
NONE = {"type": "none"}
RULES = byte_level("<s>", "</s>", opening="<s>")


def prepared(folder, name, tokenizer):
    (folder / "text.txt").write_text(PROSE)
    fields = {"textField": "text", "sentences": False, "workers": 1, "overwrite": False}
    request = DataPrepareRequest.model_validate(
        {"output": str(folder / name), "tokenizer": tokenizer} | fields
    )
    prepare([folder / "text.txt"], request)
    return folder / name


def data(kind, tokenizer, *paths):
    return {
        "data": {"format": kind, "sources": [{"path": str(path)} for path in paths], "tokenizer": tokenizer}
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two tokenizers of one size, the files of each, and a run on the right one's that names no tokenizer."""
    root = tmp_path_factory.mktemp("vocabulary")
    prepared(root, "right", save(root / "ours", RULES))
    prepared(root, "wrong", save(root / "theirs", byte_level("</s>", "<s>")))
    run(root / "base", SMALL, data("indexed", NONE, root / "right"))
    return root


def named(folder):
    return {"type": "huggingface", "path": str(folder)}


def opened(recipe, folder):
    splits = open_here(recipe, folder)
    return splits.vocabulary, splits.documents


def test_prepared_files_are_refused_under_another_tokenizer_and_beside_each_other(root, tmp_path):
    for changes, words in [
        (data("indexed", named(root / "theirs"), root / "right"), "another vocabulary"),
        (data("indexed", NONE, root / "right", root / "wrong"), r"sources\[1\].*another vocabulary"),
        (
            data("indexed", named(root / "ours") | {"documentStart": "none"}, root / "right"),
            "documentStart <s>",
        ),
    ]:
        with pytest.raises(RankError, match=words) as raised:
            in_worker(opened, recipe_of(SMALL, changes), tmp_path)
        assert raised.value.cause == Cause.BAD_DATA


def test_files_of_another_tool_work_even_beside_a_record_of_what_they_replaced(root, tmp_path):
    for name in ("right.bin", "right.idx"):
        shutil.copy(root / name, tmp_path)
    shutil.copy(root / "wrong.kubetron.json", tmp_path / "right.kubetron.json")
    recipe = recipe_of(SMALL, data("indexed", named(root / "ours"), tmp_path / "right"))
    assert in_worker(opened, recipe, tmp_path) == (loaded(named(root / "ours")).vocabulary(), {})


def test_a_later_stage_with_other_ids_is_refused_before_anything_is_tokenized(root, tmp_path):
    start = {"initFrom": {"checkpoint": str(root / "base")}}
    with pytest.raises(RankError, match=r"data\.tokenizer has another vocabulary"):
        run(tmp_path, SMALL, start, data("text", named(root / "theirs"), root / "text.txt"))
    assert not list(tmp_path.rglob("tokens.bin"))
    with pytest.raises(RankError, match="the prepared data has another vocabulary"):
        run(tmp_path, SMALL, start, data("indexed", NONE, root / "wrong"))


def test_a_later_stage_may_add_tokens_and_keeps_the_documents_of_its_base(root, tmp_path):
    instruct = save(tmp_path / "instruct", byte_level("<s>", "</s>", "<turn>"), eos_token="<turn>")
    start = {"initFrom": {"checkpoint": str(root / "base")}}
    assert (
        not run(tmp_path / "run", SMALL, start, data("text", instruct, root / "text.txt"))
        .channels[0]
        .warnings
    )
    (tokens,) = tmp_path.rglob("tokens.bin")
    assert tokens.read_bytes() == (root / "right.bin").read_bytes()
    assert np.fromfile(tokens, np.uint16)[[0, -1]].tolist() == [259, 260]


def test_an_export_and_its_weights_are_held_to_the_vocabulary_of_the_files(root, tmp_path):
    with pytest.raises(RankError, match="another vocabulary than the run was trained with"):
        in_worker(partial(export_command, tokenizer=str(root / "theirs")), root / "base", tmp_path / "out")
    in_worker(partial(export_command, tokenizer=str(root / "ours")), root / "base", tmp_path / "out")
    start = {"initFrom": {"huggingface": str(tmp_path / "out")}}
    with pytest.raises(RankError, match="another vocabulary than the data was prepared with"):
        run(tmp_path / "run", SMALL, start, data("indexed", NONE, root / "wrong"))


def test_a_run_of_the_first_release_keeps_its_documents_and_gains_the_tokens_that_it_missed(tmp_path):
    """That release opened no document, and did not see the tokens that only the settings add."""
    (tmp_path / "text.txt").write_text(PROSE)
    tokenizer = save(tmp_path / "tokenizer", RULES)
    as_then = data("text", tokenizer | {"documentStart": "none"}, tmp_path / "text.txt")
    as_then["data"]["split"] = [1, 0, 0]  # or that release would have held some back
    whole = run(tmp_path / "whole", SMALL, as_then)
    run(tmp_path / "run", SMALL, as_then, stop={0: 1})
    (path,) = tmp_path.glob("run/checkpoints/*/kubetron.json")
    marker = json.loads(path.read_bytes())
    del marker["position"]["documents"], marker["position"]["recipe"]["data"]["tokenizer"]["documentStart"]
    del marker["markerChecksum"], marker["fileChecksums"], marker["position"]["data"]
    path.write_text(json.dumps(marker))
    shutil.copytree(tmp_path / "run", tmp_path / "mended")

    as_stored = {"data": as_then["data"] | {"tokenizer": tokenizer}}
    save(tmp_path / "tokenizer", RULES, **added_by_settings(261, "<absent>"))
    resumed = run(tmp_path / "run", SMALL, as_stored)
    assert (difference(resumed, whole), resumed.channels[0].warnings) == (0, [])
    save(tmp_path / "tokenizer", RULES, **added_by_settings(261, "object"))
    assert "at sample" in run(tmp_path / "mended", SMALL, as_stored).channels[0].warnings[0]


def served(root, changes, texts):
    from transformers import AutoTokenizer

    from kubetron.huggingface.config import write_config
    from kubetron_trainer.export.tokenizer import write_tokenizer

    recipe, target = recipe_of(changes), root / "export"
    target.mkdir()
    write_tokenizer(recipe, RunDir(root), target)
    (target / "config.json").write_text(json.dumps(write_config(recipe.model, 16)))
    tokenizer = AutoTokenizer.from_pretrained(target)
    return tokenizer(texts).input_ids, tokenizer.chat_template


@pytest.mark.parametrize(
    ("rules", "settings", "start"),
    [
        (sentencepiece(), {"tokenizer_class": "LlamaTokenizer", "legacy": False}, None),
        (sentencepiece(), {"tokenizer_class": "LlamaTokenizer", "legacy": False}, "<s>"),
        (RULES, {"tokenizer_class": None, "add_prefix_space": True}, "none"),  # its class is by config.json
    ],
)
def test_an_exports_tokenizer_gives_the_trained_ids_and_has_every_template(rules, settings, start, tmp_path):
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    chosen = save(tmp_path / "own", rules, chat_template=templates, **settings) | {"documentStart": start}
    (tmp_path / "own" / "config.json").write_text('{"model_type": "gpt2"}')
    texts, tokenizer = [" Oak 12", "the\nOak"], loaded(chosen)
    trained = [[*tokenizer.start_of_document, *ids] for ids in tokenizer.encode(texts)]
    found = in_worker(served, tmp_path, {"data": {"tokenizer": chosen}}, texts)
    assert found == (trained, {"default": "a", "tool_use": "b"})
