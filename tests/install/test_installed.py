"""The package as a user installs it: in a fresh environment outside the checkout."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from kubetron.recipe import yaml_io
from tests.support.metrics import read_metrics
from tests.support.recipes import EXAMPLE, ROOT, resource, tiny
from tests.support.viewer import KUBETRON
from tests.support.waiting import wait_for


def call(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def wheel(scratch):
    call("uv", "build", "--quiet", "--out-dir", scratch, ROOT)  # by way of the source archive
    return next(scratch.glob("*.whl")).as_uri()


def git_url(scratch):
    """The working tree, as a repository of its own, so that edits not yet committed are tested too."""
    repository = scratch / "repository"
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "--quiet"], ["add", "."], [*author, "commit", "--quiet", "--message=test"]):
        call("git", *words, cwd=repository)
    return f"git+{repository.as_uri()}"


@contextmanager
def installed(requirement, scratch):
    """The folder of its commands."""
    environment = scratch / "environment"
    call("uv", "venv", "--quiet", "--python", sys.executable, environment)
    pins = ["--constraint", ROOT / "constraints.txt"]
    try:
        call("uv", "pip", "install", "--quiet", "--python", environment, *pins, requirement)
        yield environment / "bin"
    finally:
        shutil.rmtree(environment)


def test_a_copy_from_git_plans_the_example_without_the_trainer_extra(tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    with installed(f"kubetron @ {git_url(tmp_path)}", tmp_path) as commands:
        assert "llama3_8b" in call(commands / "kubectl-kubetron", "presets", cwd=tmp_path)
        plan = ["plan", EXAMPLE.name, "--output=json"]
        expected = call(KUBETRON, *plan, cwd=tmp_path)
        assert call(commands / "kubetron", *plan, cwd=tmp_path) == expected


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.long)])
def test_an_installed_copy_trains_the_example(source, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    with installed(f"kubetron[trainer] @ {source(tmp_path)}", tmp_path) as commands:
        assert "llama3_8b" in call(commands / "kubectl-kubetron", "presets", cwd=tmp_path)
        train = ["run", EXAMPLE.name, "--output=run", "--set=training.steps=12"]
        call(commands / "kubetron", *train, cwd=tmp_path)
    metrics = read_metrics(tmp_path / "run")
    assert metrics[12]["loss"] < metrics[1]["loss"] - 1
    assert json.loads((tmp_path / "run/result.json").read_text())["outcome"] == "Succeeded"


def start_run(folder, spec):
    (folder / "given.yaml").write_text(yaml_io.dump_all([resource(spec)]))
    command = [KUBETRON, "run", "given.yaml", "--output=a $(run)"]
    return subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True, start_new_session=True)


def test_ctrl_c_saves_and_the_same_command_goes_on_with_the_decay_that_it_began(tmp_path):
    folder = tmp_path / "a $(run)"
    run = start_run(tmp_path, tiny(training={"steps": 100_000}))
    wait_for(lambda: read_metrics(folder), seconds=120)
    os.killpg(run.pid, signal.SIGINT)
    errors = run.communicate()[1]
    stopped_at = max(read_metrics(folder))
    assert run.returncode == 143
    assert f"stopped; step {stopped_at} is in" in errors

    run = start_run(tmp_path, tiny(training={"steps": 200_000}))
    wait_for(lambda: max(read_metrics(folder)) > stopped_at, seconds=120)
    run.terminate()
    run.communicate()
    assert "decaySteps: 100000" in (folder / "recipe.yaml").read_text()
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == len(read_metrics(folder))


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        (
            {"resources": {"device": "gpu", "nodes": 64}, "training": {"globalBatchSize": 64}},
            "64 GPUs are asked for",
        ),
        (
            {"data": {"format": "text", "sources": [{"path": "absent"}], "tokenizer": {"type": "bytes"}}},
            "absent",
        ),
    ],
)
def test_a_run_that_cannot_train_exits_1_with_no_traceback(tmp_path, sections, words):
    run = start_run(tmp_path, tiny(**sections))
    errors = run.communicate()[1]
    assert run.returncode == 1
    assert words in errors
    assert "Traceback" not in errors
