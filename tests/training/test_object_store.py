"""Runs whose data, tokenizer and first weights are in a bucket, against those that have them on a disk."""

import gzip
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from kubetron.recipe import yaml_io
from kubetron.recipe.merge import merge
from kubetron.report import Cause
from kubetron_trainer.errors import TrainingError
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.chat import write_tokenizer
from tests.support.object_store import KEYS
from tests.support.recipes import resource
from tests.support.tokenizer_files import save, word_level
from tests.training import test_retro_data as retro
from tests.training.harness import TINY, RankError, in_worker, read_metrics, recipe_of, run
from tests.training.test_text import open_here

KUBETRON = Path(sys.executable).with_name("kubetron")
TEXT = "".join(
    json.dumps({"text": f"Document {at} begins. It has {at * at} words."}) + "\n" for at in range(99)
)
CHAT = "".join(json.dumps({"prompt": f"q{at}", "completion": f"a{at}"}) + "\n" for at in range(20))
SQUAD = "".join(
    json.dumps({"context": f"It is {at}.", "question": "Is it?", "answers": {"text": [str(at)]}}) + "\n"
    for at in range(20)
)
BYTES = {"model": {"vocabSize": 257}, "data": {"format": "text", "tokenizer": {"type": "bytes"}}}


@dataclass(frozen=True)
class WithKeys:
    """Gives a forked worker the store's variables."""

    variables: dict

    def __call__(self, ctx=None):
        os.environ.update(self.variables)


def kubetron(*words):
    done = subprocess.run([KUBETRON, *map(str, words)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def samples_of(specs, folder, keys):
    from kubetron_trainer.huggingface.origin import with_origin_tokenizer

    keys()
    found = []
    for at, spec in enumerate(specs):
        try:
            recipe = with_origin_tokenizer(recipe_of(spec), RunDir(folder / str(at)))
            splits = open_here(recipe, folder / str(at))
            samples = [{name: ids.tolist() for name, ids in splits.train[at].items()} for at in range(4)]
            found.append((splits.order, samples))
        except TrainingError as error:
            found.append(str(error))
    return found


def reading(path, **data):
    return merge(BYTES, {"data": {"train": [{"path": str(path)}], **data}})


def downloads(s3):
    return [each for each in s3.proxy.requests if "bytes=" in each]


def test_every_format_gives_the_samples_that_it_does_from_a_disk(s3, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for name, content in {"text.jsonl": TEXT, "chat.jsonl": CHAT, "squad.jsonl": SQUAD}.items():
        (folder / name).write_text(content)
    (folder / "turns.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    (folder / "vocab.txt").write_text(
        "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ndocument\nbegins\nit\nhas\nwords\n.\n"
    )
    write_tokenizer(folder / "tokenizer")
    tokenizer = {"type": "huggingface", "path": str(folder / "tokenizer")}
    index, nemo, url = retro.ours(folder), retro.nemos(folder), s3.put_folder("set", folder)
    kubetron(
        "data",
        "prepare",
        f"{url}/t*.jsonl",
        "--tokenizer=bytes",
        "--workers=1",
        "--output",
        folder / "tokens",
    )
    kubetron(
        *("data", "prepare", f"{url}/chat.jsonl", "--format=chat", f"--tokenizer-path={url}/tokenizer"),
        *("--workers=1", "--output", folder / "examples"),
    )
    s3.put_folder("set", folder)
    wide = {"model": {"vocabSize": 300}, "training": {"sequenceLength": 64}}
    bert = {"type": "wordpiece", "path": str(folder / "vocab.txt")}
    specs = [
        reading(folder / "text.jsonl"),
        reading(folder / "tokens", format="indexed"),
        reading(folder / "tokens.bin", format="indexed"),
        reading(folder / "squad.jsonl", format="squad") | wide,
        reading(folder / "chat.*", format="chat", tokenizer=tokenizer) | wide,
        reading(folder / "examples", format="chat", tokenizer=tokenizer) | wide,
        reading(folder / "chat.*", format="chat", tokenizer=tokenizer, chatTemplate=f"{folder}/turns.jinja")
        | wide,
        merge(reading(folder / "text.jsonl", tokenizer=bert), {"model": {"family": "bert", "kvHeads": 4}}),
        retro.retro(sources=[index]),
        retro.retro(sources=[nemo]),
    ]
    remote = json.loads(json.dumps(specs).replace(str(folder), url))
    found = in_worker(samples_of, specs + remote, tmp_path / "runs", WithKeys(s3.variables))
    assert [each for each in found if isinstance(each, str)] == []
    assert found[len(specs) :] == found[: len(specs)]
    assert found[0][1] == found[1][1]  # `data prepare` has read its URL as a run does


@pytest.mark.parametrize("kind", ["text", pytest.param("indexed", marks=pytest.mark.long)])
def test_a_resume_downloads_nothing_needs_no_store_and_refuses_a_changed_object(kind, s3, tmp_path):
    def upload(text):
        (tmp_path / "a.jsonl").write_text(text)
        if kind == "text":
            return s3.put("a.jsonl", text)
        in_worker(tokenize, tmp_path / "a.jsonl", tmp_path / "tokens" / "a")
        return f"{s3.put_folder('tokens', tmp_path / 'tokens')}/a"

    recipe, keys, folder = reading(upload(TEXT), format=kind), WithKeys(s3.variables), tmp_path / "run"
    run(folder, recipe, before=keys, stop={0: 1})
    s3.proxy.requests.clear()
    run(folder := folder.rename(tmp_path / "moved"), recipe, before=keys, stop={0: 1})
    assert downloads(s3) == []
    s3.proxy.throttles = math.inf
    (warning,) = run(folder, recipe, before=keys, stop={0: 1}).channels[0].warnings
    assert "as they were last listed" in warning
    s3.proxy.throttles = 0
    upload(TEXT.replace("begins", "starts"))
    with pytest.raises(RankError, match=f"{s3.url}/.* has changed.*set data.revision to 1") as raised:
        run(folder, recipe, before=keys)
    assert raised.value.cause is Cause.BAD_DATA
    assert run(folder, recipe, {"data": {"revision": 1}}, before=keys).column("step") == [1, 2, 3, 4]


def test_the_same_text_under_another_etag_keeps_its_place(s3, tmp_path):
    def upload(time):
        return s3.put("a.jsonl.gz", gzip.compress(TEXT.encode(), mtime=time))

    recipe, keys, folder = reading(upload(1)), WithKeys(s3.variables), tmp_path / "run"
    run(folder, recipe, before=keys, stop={0: 2})
    upload(2)
    with pytest.raises(RankError, match="was uploaded again"):
        run(folder, recipe, before=keys)
    resumed = run(folder, recipe, {"data": {"revision": 1}}, before=keys)
    assert resumed.metrics == run(tmp_path / "unbroken", recipe, before=keys).metrics


def read_after_a_download_is_replaced(spec, folder, keys):
    keys()
    splits = open_here(recipe_of(spec), folder)
    (file,) = folder.rglob("a.bin")
    content = file.read_bytes()
    file.unlink()
    file.write_bytes(content[::-1])
    with pytest.raises(TrainingError, match="is not the file that this run started with"):
        splits.train[0]
    return True


def test_a_download_that_is_replaced_under_a_run_stops_it(s3, tmp_path):
    (tmp_path / "a.jsonl").write_text(TEXT)
    in_worker(tokenize, tmp_path / "a.jsonl", tmp_path / "tokens" / "a")
    spec = reading(f"{s3.put_folder('tokens', tmp_path / 'tokens')}/a", format="indexed")
    assert in_worker(read_after_a_download_is_replaced, spec, tmp_path / "run", WithKeys(s3.variables))


def tokenize(source, prefix):
    from kubetron.recipe.tool_requests import DataPrepareRequest
    from kubetron_trainer.data.prepare import prepare

    request = {"output": str(prefix), "tokenizer": {"type": "bytes"}, "textField": "text", "sentences": False}
    prepare([source], DataPrepareRequest.model_validate(request | {"workers": 1, "overwrite": True}))


def test_a_model_in_a_bucket_trains_as_from_its_folder_and_an_adapter_resumes_without_it(
    s3, published, tmp_path
):
    model, keys, lora = published["llama"], WithKeys(s3.variables), {"peft": {"method": "lora", "rank": 2}}
    stored = {"initFrom": {"huggingface": s3.put_folder("model", model.folder)}}
    model.run(tmp_path / "run", stored, lora, before=keys, stop={0: 2})
    s3.proxy.throttles = math.inf
    assert (
        model.run(tmp_path / "run", stored, lora, before=keys).metrics
        == model.run(tmp_path / "b", lora).metrics
    )


def test_a_tokenizer_in_a_bucket_is_compared_with_the_models_own(s3, published, tmp_path):
    folder = shutil.copytree(published["llama"].folder, tmp_path / "model")
    save(folder, word_level("<unk>", "one", "two"), eos_token="two")
    save(tmp_path / "other", word_level("<unk>", "two", "one"), eos_token="two")
    changes = {
        "initFrom": {"huggingface": str(folder)},
        "data": {"tokenizer": {"type": "huggingface", "path": s3.put_folder("other", tmp_path / "other")}},
    }
    with pytest.raises(RankError, match="has another vocabulary than data"):
        published["llama"].run(tmp_path / "run", changes, before=WithKeys(s3.variables))


def test_one_checkpoint_of_a_run_in_a_bucket_is_fetched_and_starts_a_run(s3, tmp_path):
    keys, every = WithKeys(s3.variables), {"checkpoint": {"everySteps": 1, "keepLast": "all"}}
    first = run(tmp_path / "first", every).folder
    url, names = (
        s3.put_folder("first", first),
        sorted(path.name for path in (first / "checkpoints").iterdir()),
    )
    s3.delete(f"first/checkpoints/{names[3]}/kubetron.json")  # its copy is under way
    s3.put(f"first/checkpoints/{names[2]}/__0_0.distcp", "cut short")

    def later(name, checkpoint, **origin):
        s3.proxy.requests.clear()
        return run(tmp_path / name, {"initFrom": {"checkpoint": str(checkpoint), **origin}}, before=keys)

    expected, found = later("local", first, step=2).metrics, later("stored", url)
    assert found.metrics == expected
    assert {each.split("/")[-2] for each in downloads(s3) if ".distcp" in each} == {names[1]}
    assert "has 9 bytes in place of" in found.channels[0].warnings[0]
    assert list((found.folder / "data").rglob("*.distcp")) == []
    assert (
        later("whole", f"{url}/checkpoints/{names[0]}/", load="all").metrics
        == run(tmp_path / "b").metrics[1:]
    )
    with pytest.raises(RankError, match=f"initFrom.step: {url} has no checkpoint of step 4; use 1 or 2"):
        later("absent", url, step=4)
    s3.put_folder("first/checkpoints/step-00000001-gen-9", first / "checkpoints" / names[0])
    assert later("gone-back", url).metrics == later("local-1", first, step=1).metrics


@pytest.mark.long
def test_a_run_that_is_killed_in_mid_download_starts_again_and_writes_no_key(s3, tmp_path):
    (tmp_path / "a.jsonl").write_text(TEXT)
    in_worker(tokenize, tmp_path / "a.jsonl", tmp_path / "tokens" / "a")
    spec = merge(TINY, reading(f"{s3.put_folder('tokens', tmp_path / 'tokens')}/a", format="indexed"))
    (tmp_path / "recipe.yaml").write_text(yaml_io.dump_all([resource(spec)]))
    command = ["run", tmp_path / "recipe.yaml", "--output", tmp_path / "run"]
    s3.proxy.only, s3.proxy.stalls = r"GET .*\.bin", True
    with subprocess.Popen([KUBETRON, *command], start_new_session=True) as killed:
        assert s3.proxy.has_stalled.wait(120)
        os.killpg(killed.pid, signal.SIGKILL)
    s3.proxy.stalls = False
    log = kubetron(*command)
    written = log.encode() + b"".join(
        path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()
    )
    assert [key for key in KEYS.values() if key.encode() in written] == []
    expected = run(tmp_path / "local", reading(tmp_path / "tokens" / "a", format="indexed")).metrics
    assert read_metrics(tmp_path / "run") == expected
    assert "Document" in kubetron("data", "show", tmp_path / "recipe.yaml", "--count=20")
