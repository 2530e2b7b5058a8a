"""What an export's folder holds, and that it is whole or absent."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from kubetron_trainer.contract import Exported
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.vocabulary import write_wordpiece
from tests.training.harness import RankError, in_worker, recipe_of, run
from tests.training.published import EXPORTED, tensors_in
from tests.training.served import export_command, keep_recipe, logits_in_transformers, logits_of_the_run

# Its rate is so high that the loss rises, and its embedding alone fills a file of 1 MiB.
SCRATCH = {
    "model": {"layers": 1, "vocabSize": 8192},
    "data": {"tokenizer": {"type": "bytes"}},
    "training": {"steps": 3},
    "optimizer": {"lr": 1},
    "recovery": {"onDivergence": "ignore"},
    "checkpoint": {"everySteps": 1, "keepLast": "all", "keepBest": 1, "monitor": "trainLoss"},
}
SHARDED = {"export": {"format": "huggingface", "shardSizeMiB": 1}}
TEXT = "Naïve café,\n\tsays <b> 42 ☃"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    trained = run(tmp_path_factory.mktemp("finished"), SCRATCH)
    keep_recipe(trained.folder, recipe_of(SCRATCH))
    return trained


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "run")


def step_of(export):
    return json.loads((export / "kubetron.json").read_bytes())["step"]


def as_served(export):
    from transformers import AutoTokenizer, GenerationConfig

    tokenizer = AutoTokenizer.from_pretrained(export)
    ids, ends = tokenizer(TEXT).input_ids, GenerationConfig.from_pretrained(export).eos_token_id
    return logits_in_transformers(export)[0], ids, tokenizer.decode(ids), {tokenizer.eos_token_id, ends}


def test_export_added_to_a_finished_run_has_its_ranks_write_shards_that_transformers_serves(folder):
    again = run(folder, SCRATCH, SHARDED, ranks=2)
    export = folder / "export"
    assert again.told(Exported) == [Exported(export)]
    assert len(list(export.glob("model-*-of-00003.safetensors"))) == 3
    assert len({path.stat().st_mode for path in export.iterdir()}) == 1
    logits, ids, text, ends = in_worker(as_served, export)
    (trained,) = run(folder, SCRATCH, work=logits_of_the_run).results
    assert abs(logits - trained).max() < 1e-5 * abs(trained).max()
    assert (ids, text, ends) == (list(TEXT.encode()), TEXT, {256})


def test_an_export_that_has_lost_a_file_is_made_again(folder):
    run(folder, SCRATCH, EXPORTED)
    weights = folder / "export" / "model.safetensors"
    written = weights.read_bytes()
    weights.unlink()
    run(folder, SCRATCH, EXPORTED)
    assert weights.read_bytes() == written


def die_before_the_config(ctx):
    from kubetron_trainer.export import exporter

    patch.object(exporter, "write_configs", lambda *_: os._exit(1)).start()


def test_a_kill_leaves_the_earlier_export_and_the_next_start_replaces_it(folder, finished):
    run(folder, SCRATCH, EXPORTED, {"export": {"from": "best"}})
    losses = finished.column("loss")
    assert step_of(folder / "export") == 1 + losses.index(min(losses)) < 3
    with pytest.raises(EOFError):
        run(folder, SCRATCH, SHARDED, before=die_before_the_config)
    assert step_of(folder / "export") < 3
    assert len(list(folder.glob(".export*"))) == 1
    run(folder, SCRATCH, SHARDED)
    assert step_of(folder / "export") == 3
    assert [*folder.glob(".export*"), *folder.glob("export/model.safetensors")] == []


def test_files_that_are_in_the_way_stop_a_run_before_it_trains(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / "notes.txt").write_text("mine")
    with pytest.raises(RankError, match="is not an export of Kubetron's; move it away"):
        run(tmp_path, EXPORTED)
    assert not (tmp_path / "checkpoints").exists()


def dtypes_in(folder):
    return {str(values.dtype) for values in tensors_in(folder).values()}


def test_the_command_exports_the_step_and_precision_that_it_is_given(folder, tmp_path):
    words = [Path(sys.executable).with_name("kubetron"), "export", "run", "--step=2", "--precision=bf16"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("exported step 2 to run/export\n", "")
    assert in_worker(dtypes_in, folder / "export") == {"torch.bfloat16"}
    with pytest.raises(RankError, match="pass --overwrite"):
        in_worker(export_command, folder, folder / "export")
    assert in_worker(partial(export_command, overwrite=True), folder, folder / "export") == (3, [])


@pytest.mark.parametrize(
    ("where", "options", "words"),
    [
        ("absent", {}, "give a run's folder"),
        ("run", {"step": 9}, "no checkpoint of step 9; use 1, 2 or 3"),
        ("run", {"settings": {"lora": "adapter"}}, "has no adapter"),
    ],
)
def test_the_command_says_what_it_cannot_do(where, options, words, folder, tmp_path):
    with pytest.raises(RankError, match=words):
        in_worker(partial(export_command, **options), tmp_path / where, tmp_path / "out")


def tokenizers_served(root):
    """For each type, whether transformers gives the ids that training did."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoTokenizer

    from kubetron_trainer.data.tokenizer import load_tokenizer
    from kubetron_trainer.export.chat import write_chat_templates
    from kubetron_trainer.export.tokenizer import write_tokenizer

    own = ByteLevelBPETokenizer()
    own.train_from_iterator(
        [TEXT] * 9, 270, special_tokens=["<|endoftext|>", "<|turn|>"], show_progress=False
    )
    own.save_model(str(root))
    own.save(str(root / "tokenizer.json"))
    (root / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}"
    (root / "chat_template.jinja").write_text(turns + "{% if add_generation_prompt %}assistant: {% endif %}")
    found = {}
    for data in (
        {"tokenizer": {"type": "gpt2", "path": str(root)}},
        {"tokenizer": write_wordpiece(root)},
        {"tokenizer": {"type": "huggingface", "path": str(root / "tokenizer.json")}, "format": "chat"},
    ):
        recipe, target = recipe_of({"data": data}), root / data["tokenizer"]["type"]
        target.mkdir()
        ends = write_tokenizer(recipe, RunDir(root), target) + write_chat_templates(recipe, None, target)
        ends, served = list(dict.fromkeys(ends)), AutoTokenizer.from_pretrained(target)
        (trained,) = load_tokenizer(recipe.data.tokenizer).encode([TEXT])
        is_same = served(TEXT, add_special_tokens=False).input_ids == trained
        found[target.name] = is_same, served.convert_ids_to_tokens(ends), bool(served.chat_template)
    return found


def test_each_type_of_tokenizer_is_served_as_it_was_trained_and_a_chat_stops_at_its_turns_end(tmp_path):
    assert in_worker(tokenizers_served, tmp_path) == {
        "gpt2": (True, ["<|endoftext|>"], False),
        "wordpiece": (True, ["[SEP]"], False),
        "huggingface": (True, ["<|endoftext|>", "<|turn|>"], True),
    }


def test_a_tokenizer_that_has_changed_since_training_is_not_exported(tmp_path):
    data = {
        "data": {"format": "text", "sources": [{"sample": "pydoc"}], "tokenizer": write_wordpiece(tmp_path)}
    }
    keep_recipe(run(tmp_path / "run", data, EXPORTED, {"training": {"steps": 1}}).folder, recipe_of(data))
    write_wordpiece(tmp_path, size=199)
    with pytest.raises(RankError, match="another vocabulary than the run was trained with"):
        in_worker(export_command, tmp_path / "run", tmp_path / "out")
