"""Run folders, prepared tokens and a RETRO index of format 1, opened with today's code."""

import json
import os
import shutil
import subprocess

import pytest

from tests.stored import replay
from tests.stored.replay import RUNS, V1, digests, read_json
from tests.training.harness import RankError, in_worker

# Relative, for a machine whose arithmetic is not the recorded one. LoRA is in bf16, and RETRO in fp16.
ROUNDING = {"pretraining": 2e-6, "bert": 2e-6, "lora": 2e-2, "retro": 1e-3}


@pytest.fixture
def workspace(tmp_path):
    return replay.unpack(tmp_path)


@pytest.fixture(scope="session")
def rounding():
    """The gap that is allowed to each run's losses: none, wherever that can be asked."""
    if in_worker(replay.probe_arithmetic) == read_json(V1 / "expected" / "arithmetic.json"):
        return dict.fromkeys(RUNS, 0)
    return ROUNDING


def expected(name):
    """What the run gave when it was made, apart from what a mended fault has changed."""
    mended = V1.with_name("mended") / f"{name}.json"
    return read_json(V1 / "expected" / f"{name}.json") | (read_json(mended) if mended.exists() else {})


def expected_metrics(name, rounding):
    return [pytest.approx(line, rel=rounding[name], abs=0) for line in expected(name)["metrics"]]


def test_the_fixtures_are_as_they_were_made():
    listed = dict(reversed(line.split()) for line in (V1 / "SHA256SUMS").read_text().splitlines())
    assert {name: digest for name, digest in digests(V1).items() if name != "SHA256SUMS"} == listed


def test_losses_are_compared_bit_for_bit(rounding):
    """It skips, so that the summary tells when they are not."""
    if any(rounding.values()):
        pytest.skip("torch rounds otherwise here than where the runs were made; see tests/stored/README.md")
    assert expected_metrics("bert", rounding) != [
        line | {"loss": line["loss"] * (1 + 2**-52)} for line in expected("bert")["metrics"]
    ]


@pytest.mark.parametrize("caches", ["kept", "deleted"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_as_it_did(name, caches, workspace, rounding):
    if caches == "deleted":  # or they would hide a change in how they are built
        shutil.rmtree(workspace / name / "data")
    found, then = replay.resume(workspace / name), expected(name)
    assert found["loaded"] == then["loaded"]
    assert found["place"] == then["place"]
    assert found["tokens"] == then["tokens"]
    assert found["metrics"] == expected_metrics(name, rounding)
    assert found["warnings"] == then["warnings"]
    assert contents(found["caches"]) == contents(then["caches"])


def contents(caches):
    """A source that is tokenized again lies under another key, with its counts beside the same files."""
    files = {(name.rpartition("/")[2], digest) for name, digest in caches.items()}
    return {
        (name, digest)
        for name, digest in files
        if name not in ("source.json", "summary.json", "examples.json")
    }


def test_a_run_whose_chat_was_mislearned_goes_on_with_the_right_tokens_and_says_so(workspace):
    """The file keeps its size and its time, so the stored cache would still be found under its old key."""
    path = workspace / "text/chats.jsonl"
    before, lines = path.stat(), path.read_text().splitlines()
    lines[0] = json.dumps({"prompt": "a", "completion": "b", "label": False}).ljust(len(lines[0]))
    path.write_text("\n".join(lines) + "\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    found, then = replay.resume(workspace / "lora"), expected("lora")
    assert (found["loaded"], found["place"]["samples"]) == (then["loaded"], then["place"]["samples"])
    assert found["tokens"] != then["tokens"]
    assert "1 of 40 records are marked" in found["warnings"][0]
    assert "goes on at sample 20" in found["warnings"][1]


def test_one_bit_of_adams_state_is_noticed(workspace):
    (found,), (then,) = replay.resume(workspace / "bert", flip_a_bit)["loaded"], expected("bert")["loaded"]
    assert found["weights"] == then["weights"]
    assert found["optimizer"] != then["optimizer"]


def flip_a_bit(adam):
    import torch

    next(iter(adam.state.values()))["exp_avg_sq"].view(torch.int32).view(-1)[0] ^= 1


def test_a_slip_of_one_sample_is_noticed_beyond_rounding(workspace):
    (path,) = workspace.glob("lora/checkpoints/*/kubetron.json")
    marker = read_json(path)
    marker["position"]["samples"] += 1
    path.write_text(json.dumps(marker))
    found = replay.resume(workspace / "lora")
    assert found["tokens"] != expected("lora")["tokens"]
    assert found["metrics"] != expected_metrics("lora", ROUNDING)


def test_the_command_resumes_a_run_whose_inputs_were_copied(workspace, rounding):
    folder = workspace / "pretraining"
    start, log = replay.position_in(folder)["step"], (folder / "metrics.jsonl").read_text()
    for path in workspace.rglob("*"):
        os.utime(path)
    done = subprocess.run(
        replay.command("run", "pretraining.yaml", "--output=pretraining"),
        cwd=workspace,
        env=os.environ | replay.PINNED_ARITHMETIC,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert f"training from {folder}/checkpoints/step-{start:08}" in done.stdout
    assert "warning" not in done.stderr
    assert (folder / "metrics.jsonl").read_text().startswith(log)
    assert replay.metrics_after(start, folder) == expected_metrics("pretraining", rounding)


def test_a_run_whose_text_was_edited_since_its_checkpoint_is_stopped(workspace):
    text = workspace / "text" / "web.jsonl"
    text.write_text("".join(reversed(text.read_text().splitlines(keepends=True))))
    (marker, *_) = sorted(workspace.glob("bert/checkpoints/*/kubetron.json"), reverse=True)
    os.utime(text, (0, marker.stat().st_mtime + 1))
    with pytest.raises(RankError, match=r"text/web\.jsonl has changed"):
        replay.train(workspace / "bert")


def test_a_finished_run_keeps_its_checkpoint_and_its_export(workspace):
    folder = workspace / "finished"
    before = [digests(folder / name) for name in ("export", "checkpoints")]
    assert "adapter_model.safetensors" in before[0]
    metrics = (folder / "metrics.jsonl").read_bytes()
    assert replay.train(folder).results == [True]
    assert [digests(folder / name) for name in ("export", "checkpoints")] == before
    assert (folder / "metrics.jsonl").read_bytes() == metrics


def test_an_adapter_is_exported_as_it_was(workspace):
    replay.command_in_worker(workspace, "export", "lora", "--lora=adapter", "--output=again")
    then, now = workspace / "adapter", workspace / "again"
    ours, theirs = (json.loads((folder / "kubetron.json").read_bytes()) for folder in (now, then))
    assert ours.items() >= theirs.items()
    assert digests(now) | {"kubetron.json": ""} == digests(then) | {"kubetron.json": ""}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("web", ["--tokenizer-path=./base"]),
        ("sentences", ["--tokenizer=wordpiece", "--tokenizer-path=./wordpiece", "--sentences"]),
    ],
)
def test_text_is_prepared_as_it_was(name, options, workspace):
    arguments = ["text/web.jsonl", "--output=again", "--workers=1", *options]
    replay.command_in_worker(workspace, "data", "prepare", *arguments)
    for end in ("bin", "idx"):
        assert (workspace / f"again.{end}").read_bytes() == (workspace / f"tokens/{name}.{end}").read_bytes()
