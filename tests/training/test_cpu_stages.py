"""The pods of the prepare and export stages, and the training that finds their work."""

import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from kubetron import stages
from kubetron.recipe.continuation import recorded_spec
from kubetron.recipe.launch import Launch
from kubetron.recipe.pod_contract import NAMESPACE_VARIABLE
from kubetron.report import Cause
from kubetron.stages import StageName, StageOutcome, StageReport
from kubetron_trainer.contract import Exported
from kubetron_trainer.data.parts import digests, tasks, tokens
from kubetron_trainer.data.parts.text import TextParts
from kubetron_trainer.hub import shared_tokens_for
from kubetron_trainer.launcher.config import LauncherConfig
from kubetron_trainer.stages import reporter
from kubetron_trainer.stages.main import run_stage
from kubetron_trainer.storage.run_dir import RunDir
from tests.support.chat import write_tokenizer
from tests.support.hub import serving
from tests.training.harness import in_worker, recipe_of, run, run_recipe
from tests.training.test_chat import SHORT, chat
from tests.training.test_download import FROM_THE_HUB, Client
from tests.training.test_retro_data import retro
from tests.training.test_retro_index import save_encoder
from tests.training.test_text import text
from tests.training.tuning import write_lines

RECORDS = [{"text": f"document {number} " * (1 + number % 7)} for number in range(400)]
EXPORTED = {"export": {"format": "huggingface"}}


def small_parts(ctx=None):
    patch.object(TextParts, "bytes_a_second", 400).start()
    patch.object(digests, "SMALL_BYTES", 0).start()
    patch.object(tasks, "QUIET_SECONDS", 2).start()


def in_pod(name, recipe, folder, index, may_ask, before):
    if before:
        before()
    launch, log = Launch.as_given(recipe), folder.parent / f"termination-{os.getpid()}"
    config = replace(LauncherConfig.standalone(launch, folder), index=index, is_pod=True, termination_log=log)
    report = StageReport(identity=launch.identity, stage=name)
    code = run_stage(
        config, reporter.StageReporter(report, workers=1, is_first=index == 0, may_ask_for_pods=may_ask)
    )
    return code, StageReport.model_validate_json(log.read_bytes()) if log.exists() else None


def pod(folder, *changes, name=StageName.PREPARE, index=0, may_ask=False, before=small_parts):
    """Its exit code and its termination message."""
    return in_worker(in_pod, name, recipe_of(*changes), folder, index, may_ask, before)


def contents(folder, pattern="*"):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob(pattern)}


def with_nothing_to_prepare(ctx):
    """Fails a rank that reads a source's file, or writes an index."""
    small_parts()
    for target in ("data.readers.source.open_content", "data.parts.digests.open_content", "data.cache._save"):
        patch(f"kubetron_trainer.{target}", side_effect=AssertionError(target)).start()


def killed_in_the_middle():
    small_parts()
    save, calls = tokens._save, iter(range(10**6))
    patch.object(tokens, "_save", lambda *args: os._exit(137) if next(calls) == 5 else save(*args)).start()


def test_two_pods_write_the_same_bytes_as_one_also_after_one_is_killed(tmp_path):
    changes = text(write_lines(tmp_path / "web.jsonl", RECORDS))
    code, report = pod(tmp_path / "one", changes)
    total = sum(len(record["text"]) + 1 for record in RECORDS)
    assert (code, report.outcome, report.summary) == (0, "Succeeded", f"{total:,} tokens in 1 source")

    with pytest.raises(EOFError):
        pod(tmp_path / "two", changes, before=killed_in_the_middle)
    assert len(list((tmp_path / "two" / "data").glob(".*/*.json"))) == 5
    with ThreadPoolExecutor() as threads:
        ended = list(threads.map(lambda index: pod(tmp_path / "two", changes, index=index), (0, 1)))
    assert [(code, report and report.outcome) for code, report in ended] == [(0, "Succeeded"), (0, None)]
    assert contents(tmp_path / "two", "tokens.*") == contents(tmp_path / "one", "tokens.*") != {}

    prepared = run(tmp_path / "two", changes, before=with_nothing_to_prepare)
    assert prepared.metrics == run(tmp_path / "by-itself", changes).metrics


def test_a_large_corpus_asks_for_pods_until_another_run_has_it_in_their_cache(tmp_path):
    changes = text(write_lines(tmp_path / "web.jsonl", RECORDS), cache={"path": str(tmp_path / "cache")})
    _, report = pod(tmp_path / "first", changes, may_ask=True)
    assert (report.outcome, report.pods) == (StageOutcome.NEEDS_PODS, 3)  # 26 kB at 400 bytes a second
    assert pod(tmp_path / "first", changes)[1].outcome is StageOutcome.SUCCEEDED
    assert pod(tmp_path / "second", changes, may_ask=True)[1].outcome is StageOutcome.SUCCEEDED
    run(tmp_path / "second", changes, before=with_nothing_to_prepare)
    assert [path.parents[1] for path in tmp_path.rglob("tokens.bin")] == [tmp_path / "cache"]


def test_a_refusal_is_final_and_changes_nothing_in_a_trained_folder(tmp_path):
    source, folder = write_lines(tmp_path / "web.jsonl", RECORDS), tmp_path / "run"
    run(folder, text(source))
    before, more = contents(folder), {"training": {"steps": 8}}
    bad = write_lines(tmp_path / "bad.jsonl", [*RECORDS, {"body": ""}])
    cases = [
        ((text(source, bad), more), Cause.BAD_DATA, "bad.jsonl, line 401: the record has no 'text'"),
        (
            (text(source, write_lines(tmp_path / "few", RECORDS[:1])), more),
            Cause.BAD_DATA,
            "one sample needs",
        ),
        ((text(source), more, {"model": {"layers": 3}}), Cause.FOLDER_MISMATCH, "model.layers is 2 there"),
    ]
    for changes, cause, words in cases:
        code, report = pod(folder, *changes)
        assert (code, report.outcome, report.fault.cause) == (0, StageOutcome.FAILED, cause)
        assert words in report.fault.message
        assert contents(folder) == before
    source.unlink()  # which a run that has made its steps does without
    assert pod(folder, text(source))[1].outcome is StageOutcome.SUCCEEDED


def test_a_passing_error_is_tried_again(tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    changes = text(write_lines(tmp_path / "web.jsonl", RECORDS), cache={"path": str(tmp_path / "cache")})
    code, report = pod(tmp_path / "run", changes)
    assert (code, report.outcome, report.fault.cause) == (stages.RETRY_EXIT_CODE, None, Cause.STORAGE_ERROR)


def on_another_claim(ctx=None):
    link = Path.hardlink_to

    def within_the_run(path, source):
        if "parent" in source.parts:
            raise OSError(errno.EXDEV, "another mount")
        link(path, source)

    patch.object(Path, "hardlink_to", within_the_run).start()


def with_nothing_to_copy(ctx):
    on_another_claim()
    patch("kubetron_trainer.checkpoints.base_copy._copy", side_effect=AssertionError).start()


def test_a_checkpoint_on_another_claim_is_copied_before_the_run(tmp_path):
    child, folder = {"initFrom": {"checkpoint": str(run(tmp_path / "parent").folder)}}, tmp_path / "run"
    assert pod(folder, child, before=on_another_claim)[1].summary == "the starting weights"
    assert run(folder, child, before=with_nothing_to_copy).metrics == run(tmp_path / "alone", child).metrics
    assert contents(folder / "data", "*.distcp") == {}


def test_conversations_are_prepared_and_checked_by_the_template(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    changes = chat(tokenizer, write_lines(tmp_path / "chat.jsonl", SHORT * 4))
    assert pod(tmp_path / "run", changes)[1].outcome is StageOutcome.SUCCEEDED
    run(tmp_path / "run", changes, before=with_nothing_to_prepare)
    (tmp_path / "silent.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<end>"
        "{% else %}?{% endif %}{% endfor %}"
    )
    _, report = pod(tmp_path / "other", changes, {"data": {"chatTemplate": str(tmp_path / "silent.jinja")}})
    assert "the chat template leaves out" in report.fault.message


def test_retros_text_is_indexed_before_the_run(tmp_path):
    in_worker(save_encoder, tmp_path)
    data = {"sources": [{"path": str(write_lines(tmp_path / "web.jsonl", RECORDS[:40]))}], "split": [9, 1, 0]}
    data |= {"tokenizer": {"type": "bytes"}, "retroIndex": {"encoder": str(tmp_path / "encoder")}}
    changes = retro(32, **data), {"model": {"vocabSize": 257}, "training": {"steps": 2}}
    assert pod(tmp_path / "run", *changes)[1].outcome is StageOutcome.SUCCEEDED
    (manifest,) = (json.loads(path.read_bytes()) for path in (tmp_path / "run").glob("data/*/index.json"))
    assert (manifest["contents"]["documents"], manifest["origin"]["trainingShare"]) == (40, 0.9)
    assert len(run(tmp_path / "run", *changes, before=with_nothing_to_prepare).metrics) >= 1


def test_the_weights_are_downloaded_and_their_commit_is_kept(published, tmp_path):
    model, folder = published["llama"], tmp_path / "run"
    recipe = model.recipe(FROM_THE_HUB)
    with serving() as hub:
        hub.push(model.folder)
        client = Client(hub.url, tmp_path / "cache")
        _, report = in_worker(in_pod, StageName.PREPARE, recipe, folder, 0, True, partial(client, None))
        assert report.summary == "the starting weights"
        hub.downloads.clear()
        hub.push(published["qwen3"].folder)  # the branch moves while the run waits for its nodes
        run_recipe(folder, recipe, 1, before=client)
        assert hub.downloads == []


@pytest.mark.parametrize(
    ("changes", "folder"),
    [
        ({}, None),
        ({"storage": {"claimName": "runs"}}, "/runs/team/.cache/tokens"),
        (
            {"storage": {"claimName": "runs"}, "data": {"cache": {"claimName": "runs"}}},
            "/runs/team/.cache/tokens",
        ),
        ({"data": {"cache": {"claimName": "tokens"}}}, "/var/cache/kubetron/team/.cache/tokens"),
    ],
)
def test_each_namespace_has_its_own_tokens_on_a_claim(monkeypatch, changes, folder):
    monkeypatch.setenv(NAMESPACE_VARIABLE, "team")
    recipe = recipe_of(changes)
    assert shared_tokens_for(RunDir(Path("/runs/any/first")), recipe) == (folder and Path(folder))
    assert shared_tokens_for(RunDir(Path("/home/first")), recipe) is None
    assert "cache" not in recorded_spec(recipe)["data"]


def leaving_the_export(ctx):
    os.environ[stages.EXPORT_VARIABLE] = "1"


def test_the_export_stage_writes_what_the_run_would_and_follows_a_change(tmp_path):
    folder = tmp_path / "run"
    run(tmp_path / "by-itself", EXPORTED)
    assert not run(folder, EXPORTED, before=leaving_the_export).told(Exported)
    assert not (folder / "export").exists()

    _, report = pod(folder, EXPORTED, name=StageName.EXPORT)
    assert (report.outcome, report.export) == (StageOutcome.SUCCEEDED, str(folder / "export"))
    weights = contents(folder / "export", "*.safetensors")
    assert weights == contents(tmp_path / "by-itself" / "export", "*.safetensors") != {}

    pod(folder, EXPORTED, {"export": {"precision": "bf16"}}, name=StageName.EXPORT)
    assert json.loads((folder / "export" / "kubetron.json").read_bytes())["settings"]["precision"] == "bf16"
    assert contents(folder / "export", "*.safetensors") != weights

    _, report = pod(folder, EXPORTED, {"training": {"steps": 6}}, name=StageName.EXPORT)
    assert report.outcome is StageOutcome.FAILED
    assert "no whole checkpoint of the run's last step" in report.fault.message


def test_the_command_fails_a_slurm_job_on_bad_data(tmp_path):
    recipe = recipe_of(text(write_lines(tmp_path / "web.jsonl", [{"body": ""}])))
    (launch := tmp_path / "launch.json").write_text(Launch.as_given(recipe).serialize())
    _, *arguments = stages.stage_command(StageName.PREPARE, str(launch), str(tmp_path / "run"))
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert ended.returncode == stages.FAILED_EXIT_CODE, ended.stderr
    assert "kubetron: prepare: failed (BadData): " in ended.stdout
