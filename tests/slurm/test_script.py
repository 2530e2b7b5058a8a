"""The batch script under real Slurm, around a launcher that only takes notes."""

import json
import sys
from pathlib import Path

import pytest

from tests.slurm.jobs import Job, kubetron_run, slurm, submit
from tests.support.recipes import tiny

SPEC = tiny(resources={"nodes": 2})
AWKWARD = """it's "x" $HOME `id` #1 %j; é"""
MANY_LINES = f"{AWKWARD} \\\r\n#SBATCH --hold\n#PBS -h\n"
SECRET = "hf_it's $ecret"


@pytest.fixture
def python(tmp_path):
    path = tmp_path / "the-python"
    path.write_text(f"#!{sys.executable} -S\n{Path(__file__).with_name('launcher.py').read_text()}")
    path.chmod(0o755)
    return f"--python={path}"


@pytest.fixture
def start(tmp_path, python):
    def start(*flags, **variables):
        job = submit(SPEC, tmp_path / "run", python, *flags, **variables)
        job.wait(lambda: len(seen(job)) == 2)
        return job

    return start


def seen(job):
    return [json.loads(path.read_text()) for path in job.folder.glob("seen-*")]


def test_over_ssh_text_stays_text_and_secrets_reach_the_nodes_through_no_file(tmp_path, python):
    spec = SPEC | {"env": [{"name": "NOTE", "value": MANY_LINES}, {"name": "NOTE_TOKEN", "value": SECRET}]}
    flags = [python, "--host=root@login", f"--tag={AWKWARD}", "--env=NOTE_PASSED"]
    job = submit(spec, tmp_path / AWKWARD, *flags, NOTE_PASSED=SECRET, NOTE_KEPT_HERE="1")
    assert job.outcome() == ("COMPLETED", 0)
    assert job["Name"] == f"first-{AWKWARD}"
    assert seen(job) == 2 * [{"NOTE": MANY_LINES, "NOTE_TOKEN": SECRET, "NOTE_PASSED": SECRET}]
    files = {path.suffix: path.read_text() for path in (job.folder / "slurm").iterdir()}
    assert files.keys() == {".sbatch", ".json", ".log", ".owner"}
    assert "$ecret" not in "".join(files.values())
    assert "#PBS" not in "".join(files.values())


def test_the_recipes_variables_act_on_the_launcher_alone_and_outlast_a_requeue(start, tmp_path):
    (tmp_path / "profile").write_text(f"touch {tmp_path}/sourced")
    given = {"NOTE": "made-up", "NOTE_EMPTY": "", "PATH": "/nowhere", "SBATCH_PARTITION": "nowhere"}
    given |= {"BASH_ENV": f"{tmp_path}/profile", "ON_TERM": "save", "EXIT_CODE": "143"}
    env = [{"name": name, "value": value} for name, value in given.items()]
    job = start(f"--set=env={json.dumps(env)}", NOTE="the shell's", NOTE_EMPTY="the shell's")
    assert "made-up" not in slurm("ps", "-eww", "-o", "args")
    job.warn_of_time_limit()
    assert job.outcome() == ("PENDING", 1)
    for path in job.folder.glob("seen-*"):
        path.unlink()
    job.update("StartTime=now+3")
    job.wait(lambda: len(seen(job)) == 2)
    assert seen(job) == 2 * [{"NOTE": "made-up", "NOTE_EMPTY": ""}]
    assert not (tmp_path / "sourced").exists()


def test_sbatch_takes_the_script_of_a_dry_run_as_it_is(tmp_path):
    comment = f'{AWKWARD} \\ \\"'
    flags = ["--account=a b", "--partition=main", "--time=1-2", f"--sbatch=comment={comment}"]
    script = kubetron_run(SPEC, tmp_path / "run", "--slurm", "--dry-run", *flags).stdout
    job = Job(slurm("sbatch", "--parsable", "--hold", input=script).strip(), tmp_path / "run")
    fields = ("Account", "Partition", "TimeLimit", "NumNodes", "Comment")
    assert [job[field] for field in fields] == ["a b", "main", "1-02:00:00", "2", comment]
    assert not job.folder.exists()


def test_a_flag_beats_the_variable_of_sbatch(tmp_path):
    job = submit(SPEC, tmp_path, "--account=flag", "--sbatch=hold", SBATCH_ACCOUNT="variable")
    assert job["Account"] == "flag"


def test_a_job_that_slurm_refuses_is_an_error(tmp_path):
    answer = kubetron_run(SPEC, tmp_path, "--slurm", "--partition=nowhere")
    assert answer.returncode == 1
    assert "invalid partition" in answer.stderr
    assert "the job was not submitted" in answer.stderr


def test_scancel_lets_the_run_save_and_does_not_requeue_it(start):
    job = start(ON_TERM="save", SAVE_SECONDS="2", EXIT_CODE="143")
    slurm("scancel", job.id)
    assert job.outcome() == ("CANCELLED", 0)
    assert (job.folder / "checkpoints").exists()


def test_a_save_that_hangs_is_given_up_in_time_to_requeue(start):
    job = start("--save-seconds=20", ON_TERM="save, hang")
    job.warn_of_time_limit()
    assert job.outcome() == ("PENDING", 1)
    assert "raise --save-seconds" in job.log


def test_scancel_during_the_save_does_not_requeue(start):
    job = start(ON_TERM="save, hang", EXIT_CODE="143")
    job.warn_of_time_limit()
    job.wait((job.folder / "checkpoints").exists)
    slurm("scancel", job.id)
    assert job.outcome() == ("CANCELLED", 0)


@pytest.mark.parametrize(
    ("flags", "on_term", "code", "state", "note"),
    [
        pytest.param([], "save, end", "0", "COMPLETED", "", id="finished"),
        pytest.param([], "save, end", "1", "FAILED", "", id="failed"),
        pytest.param([], "nothing", "143", "FAILED", "made no checkpoint", id="got nowhere"),
        pytest.param(["--no-requeue"], "save", "143", "FAILED", "submit the job again", id="told not to"),
    ],
)
def test_at_the_time_limit_such_a_run_is_not_requeued(start, flags, on_term, code, state, note):
    job = start(*flags, ON_TERM=on_term, EXIT_CODE=code)
    job.warn_of_time_limit()
    assert job.outcome() == (state, 0)
    assert note in job.log
    assert "--save-seconds" not in job.log
