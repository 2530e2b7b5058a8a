"""The prepare and export jobs under real Slurm: once with the real trainer, and then around a stand-in."""

import json
import re
import shutil
import sys

import pytest

from kubetron.stages import NEEDS_PODS_EXIT_CODE, RETRY_EXIT_CODE
from tests.slurm.jobs import Job, kubetron_run, queue, slurm, submit_stages
from tests.support.recipes import ROOT, example_spec, tiny
from tests.support.waiting import wait_for

AWKWARD = """it's "x" $HOME `id` %j é"""
# Each start of a stage takes the next word of that stage's variable: an exit code, or `wait` for SIGTERM.
STAND_IN = """
import os, pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
stage = "TRAIN" if "-m" in sys.argv else sys.argv[3].upper()
stage = "HELP" if "KUBETRON_STAGE_INDEX" in os.environ else stage
folder = pathlib.Path(sys.argv[-2].removeprefix("--output=") if stage == "TRAIN" else sys.argv[-1])
with (folder / "starts").open("a+") as starts:
    print(stage, file=starts)
    starts.seek(0)
    word = [*os.environ.get(stage, "").split(), *"0000"][starts.read().count(stage) - 1]
print(stage, os.environ.get("NOTE"), flush=True)
if word == "wait":
    signal.sigwait({signal.SIGTERM})
    (folder / "checkpoints" / stage).mkdir(parents=True, exist_ok=True)
    (folder / "checkpoints" / stage / "kubetron.json").touch()
sys.exit(143 if word == "wait" else int(word))
"""


def spec_on(corpus):
    data = {"format": "text", "sources": [{"path": str(corpus)}], "tokenizer": {"type": "bytes"}}
    return tiny(model=example_spec()["model"], data=data, export={"format": "huggingface"})


SPEC = spec_on("/corpus.jsonl")


@pytest.fixture
def python(tmp_path):
    path = tmp_path / "the-python"
    path.write_text(f"#!{sys.executable} -S{STAND_IN}")
    path.chmod(0o755)
    return f"--python={path}"


def starts(job):
    path = job.folder / "starts"
    return path.read_text().split() if path.exists() else []


def outcomes(jobs):
    return [job.outcome()[0] for job in jobs]


def test_tasks_share_a_corpus_then_the_run_trains_and_a_later_export_needs_no_training_job(tmp_path):
    corpus, folder = tmp_path / "*.jsonl", tmp_path / "run"
    for name in "ab":  # too large to be one piece
        lines = (json.dumps({"text": f"Line {at} of {name}. " * 150}) for at in range(8000))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    hooks = shutil.copytree(ROOT / "tests" / "support" / "stage_faults", tmp_path / "hooks")
    (hooks / "want-pods").touch()
    flags = [f"--env=PYTHONPATH={hooks}", "--set=stages.prepare.maxPods=2"]
    prepare, train, export = submit_stages(spec_on(corpus), folder, *flags)
    assert outcomes([prepare, train, export]) == ["COMPLETED"] * 3, train.log
    said = ["2 tasks share the work", "tokens in 1 source", "succeeded; step 4", "export: step 4 is in"]
    assert re.search(".*".join(said), train.log, re.DOTALL), train.log
    assert not json.loads((folder / "result.json").read_text()).get("export")
    wait_for(lambda: not queue())

    size = (folder / "export" / "model.safetensors").stat().st_size
    (again,) = submit_stages(
        spec_on(corpus),
        folder,
        *flags,
        "--set=export.precision=fp16",
        "--host=login",
        f"--python={sys.executable}",
    )
    assert (again["Name"], again.outcome()) == ("first-export", ("COMPLETED", 0)), again.log
    assert (folder / "export" / "model.safetensors").stat().st_size < size


def test_bad_data_ends_the_chain_with_its_message_in_the_runs_log(tmp_path):
    (corpus := tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": broken\n')
    jobs = submit_stages(spec_on(corpus), tmp_path / "run")
    assert outcomes(jobs) == ["FAILED", "CANCELLED", "CANCELLED"]
    assert re.search(f"BadData.*{corpus}", jobs[1].log)


def test_requeues_and_passing_errors_hold_back_the_next_job_and_helpers_end_with_their_stage(
    tmp_path, python
):
    codes = f"{NEEDS_PODS_EXIT_CODE + 2} wait {RETRY_EXIT_CODE}"
    prepare, train, export = submit_stages(
        SPEC, tmp_path / "run", python, PREPARE=codes, HELP="wait", TRAIN="wait"
    )
    for job, count, later in [(prepare, 3, train), (train, 6, export)]:
        job.wait(lambda count=count: len(starts(train)) == count)
        job.warn_of_time_limit()
        assert job.outcome() == ("PENDING", 1)
        wait_for(lambda job=job, later=later: set(queue()) == {job.id, later.id, export.id})
        assert later["State"] == "PENDING"
        job.update("StartTime=now+3")
        job.wait(lambda job=job: not job.is_requeued)
    assert export.outcome() == ("COMPLETED", 0)
    assert starts(train)[3:] == ["PREPARE", "PREPARE", "TRAIN", "TRAIN", "EXPORT"]


def test_cancelling_the_prepare_job_ends_its_helpers_and_the_later_jobs(tmp_path, python):
    jobs = submit_stages(
        SPEC, tmp_path / "run", python, "--prepare-tasks=9", PREPARE="wait", HELP="wait " * 8
    )
    jobs[0].wait(lambda: {"PREPARE", "HELP"} <= set(starts(jobs[0])))
    slurm("scancel", jobs[0].id)
    wait_for(lambda: not queue())
    assert outcomes(jobs) == ["CANCELLED"] * 3


def test_a_run_that_is_chained_to_an_unfinished_one_does_the_only_export(tmp_path, python):
    first = submit_stages(SPEC, tmp_path / "run", python, "--no-requeue", TRAIN="wait")
    second = submit_stages(SPEC, tmp_path / "run", python, f"--sbatch=dependency=afterany:{first[1].id}")
    assert f"afterany:{first[2].id}" in second[0]["Dependency"]
    first[1].wait(lambda: "TRAIN" in starts(first[1]))
    first[1].warn_of_time_limit()
    assert outcomes([*first, *second]) == ["COMPLETED", "FAILED", "CANCELLED", *["COMPLETED"] * 3]
    assert starts(first[1]) == ["PREPARE", "TRAIN", "PREPARE", "TRAIN", "EXPORT"]


def test_the_option_wait_holds_for_the_last_job_too(tmp_path, python):
    answer = kubetron_run(SPEC, tmp_path, "--slurm", python, "--sbatch=wait", EXPORT="1")
    assert (answer.returncode, (tmp_path / "starts").read_text().split()[-1]) == (1, "EXPORT")
    assert "has ended as FAILED" in answer.stderr


def test_a_stage_that_slurm_refuses_leaves_no_job_and_names_the_flags(tmp_path, python):
    flags = ["--set=stages.prepare.separate=false", "--sbatch=hold", "--stage-partition=nowhere"]
    answer = kubetron_run(SPEC, tmp_path, "--slurm", python, *flags)
    assert (answer.returncode, queue()) == (1, [])
    assert re.search("invalid partition.*refused the export job.*--no-stages", answer.stderr, re.DOTALL)


def test_sbatch_takes_the_script_of_a_dry_run_and_text_stays_text(tmp_path, python):
    folder, note = tmp_path / AWKWARD, f"{AWKWARD}\nEND_OF_SCRIPT\nhush"
    flags = [python, f"--tag={AWKWARD}", "--env=NOTE", "--prepare-tasks=2", "--stage-account=a b"]
    script = kubetron_run(SPEC, folder, "--slurm", "--dry-run", *flags, NOTE=note).stdout
    assert ("hush" in script, folder.exists()) == (False, False)
    (folder / "slurm").mkdir(parents=True)
    first = Job(slurm("env", f"NOTE={note}", "sbatch", "--parsable", input=script).strip(), folder)
    assert first.outcome() == ("COMPLETED", 0), first.log
    jobs = [Job(word, folder) for word in first.log.split()]
    assert outcomes(jobs) == ["COMPLETED"] * 3
    assert [(job["Name"], job["Account"]) for job in jobs[::2]] == [
        (f"first-{AWKWARD}-{stage}", "a b") for stage in ("prepare", "export")
    ]
    assert jobs[1].log.count(note) == 3
    assert "2 tasks share the work" in jobs[1].log
