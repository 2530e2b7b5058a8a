"""What `kubetron run --slurm` writes and refuses. tests/slurm has the script under Slurm."""

import json
import os
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from kubetron.cli.app import app
from kubetron.cli.options import UsageError
from kubetron.cli.runners.slurm import LoginNode
from kubetron.recipe.launch import Launch
from kubetron.slurm.job import seconds_in
from kubetron.slurm.quoting import words_for_bash
from kubetron.stages import EXPORT_VARIABLE
from tests.support.recipes import example_spec, resource, tiny

GPUS = tiny(resources={"nodes": 2, "devicesPerNode": 4, "device": "H100"})
TEXT = {"format": "text", "sources": [{"path": "/web"}], "tokenizer": {"type": "bytes"}}
STAGED = GPUS | {"model": example_spec()["model"], "data": TEXT, "export": {"format": "huggingface"}}


def run(*flags, spec=GPUS, beside=(), folder="/runs/first"):
    documents = "\n---\n".join(map(json.dumps, [*beside, resource(spec)]))
    words = ["run", "-", f"--output={folder}", *flags]
    return CliRunner().invoke(app, words, input=documents, catch_exceptions=False)


def script(*flags, **options):
    return run("--slurm", "--dry-run", *flags, **options).stdout


def directives(*flags, **options):
    lines = script(*flags, **options).splitlines()
    return {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}


def test_a_job_takes_whole_nodes_with_one_task_and_the_recipes_gpus_on_each():
    assert directives("--account=lab", "--partition=batch", "--tag=-v2") >= {
        *("job-name=first-v2", "account=lab", "partition=batch", "time=01:00:00", "requeue"),
        *("nodes=2", "ntasks-per-node=1", "gpus-per-node=4", "exclusive", "mem=0"),
    }
    assert not any("gpus" in option for option in directives(spec=tiny()))


def jobs(*flags):
    """The options of each job of a run that has all three stages."""
    _, *scripts = script(*flags, spec=STAGED).split("#!/bin/bash\n")[1:]
    return [set(re.findall("^#SBATCH --(.*)", each, re.MULTILINE)) for each in scripts]


def test_a_stage_has_none_of_the_options_that_may_describe_gpus_and_the_first_job_has_the_dependency():
    theirs = {"gres=gpu:h100:4", "constraint=h100", "mem-per-gpu=8G", "qos=high", "comment=a"}
    flags = [f"--sbatch={option}" for option in (*theirs, "dependency=afterany:7")]
    prepare, train, export = jobs(*flags, "--partition=gpu", "--account=lab")
    assert theirs | {"kill-on-invalid-dep=yes"} <= train
    assert [stage & theirs for stage in (prepare, export)] == 2 * [{"qos=high", "comment=a"}]
    assert prepare & export >= {"partition=gpu", "account=lab", "time=01:00:00", "nodes=1"}
    assert not any(option.startswith(("gpu", "exclusive")) for option in prepare | export)
    assert ["dependency=afterany:7" in each for each in (prepare, train, export)] == [True, False, False]


def test_the_stages_have_flags_of_their_own_and_the_recipes_sizes():
    flags = ["--stage-partition=cpu", "--stage-account=free", "--stage-sbatch=gpus=1", "--sbatch=qos=gpu"]
    sizes = "--set=stages={prepare: {cpu: 16, memory: 32Gi}, export: {memory: 1Gi}}"
    prepare, train, export = jobs(*flags, sizes)
    assert train == jobs("--sbatch=qos=gpu")[1]
    assert prepare & export >= {"partition=cpu", "account=free", "gpus=1"}
    assert not any(option.startswith(("time=", "qos=")) for option in prepare | export)
    assert ({"cpus-per-task=16", "mem-per-cpu=2048M"} <= prepare, "mem=1024M" in export) == (True, True)


def test_a_singleton_waits_for_every_job_of_an_earlier_run():
    assert "job-name=first" in set.intersection(*jobs("--sbatch=dependency=singleton"))


def test_without_stages_the_training_job_exports():
    assert EXPORT_VARIABLE in script(spec=STAGED)
    assert directives("--no-stages", spec=STAGED) == directives()
    assert EXPORT_VARIABLE not in script("--no-stages", spec=STAGED)
    with pytest.raises(UsageError, match="--stage-time: with --no-stages"):
        script("--no-stages", "--stage-time=10")


def test_the_name_and_log_that_are_printed_are_those_that_the_job_has(monkeypatch):
    monkeypatch.setattr(LoginNode, "execute", lambda *_: "7\n")
    assert "/runs/first/slurm/7.log" in run("--slurm", "--python=python3").stdout
    printed = run("--slurm", "--python=python3", "--sbatch=job-name=mine", "--sbatch=output=/logs/a").stdout
    assert "Submitted mine as job 7" in printed
    assert "log     /logs/a\n" in printed


@pytest.mark.parametrize(
    ("option", "displaced"),
    [
        ("qos=high", set()),
        ("gres=gpu:h100:4", {"gpus-per-node=4"}),
        ("gres=tmpspace:100G,gpu:4", {"gpus-per-node=4"}),
        ("gres=shard:4", {"gpus-per-node=4"}),
        ("gres=tmpspace:100G", set()),
        ("mem=64G", {"mem=0"}),
        ("cpus-per-task=8", {"exclusive", "mem=0"}),
    ],
)
def test_a_users_option_displaces_the_defaults_that_it_contradicts(option, displaced):
    assert directives(f"--sbatch=--{option}") == directives() - displaced | {option}


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("5", 300), ("5:07", 307), ("1:05:07", 3907), ("2-1", 176400), ("2-1:5", 176700), ("UNLIMITED", 0)],
)
def test_a_time_reads_as_in_sbatch(time, seconds):
    assert seconds_in(time) == seconds


@pytest.mark.parametrize(("time", "seconds"), [("2", 30), ("10", 120), ("4:00:00", 600), ("0", 600)])
def test_the_save_gets_a_fifth_of_the_time_within_bounds(time, seconds):
    assert f"signal=B:USR1@{seconds}" in directives(f"--time={time}")


def test_srun_gets_the_container_with_the_runs_folder_mounted(tmp_path):
    for name, body in {"srun": 'printf "%s\\n" "$@"', "scontrol": "echo n1; echo n2"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    flags = ["--container-image=reg#a/b:1", "--container-mount=/my data", "--container-mount=/a:/b:ro"]
    text = script(*flags, "--env=NCCL_DEBUG=INFO", folder=tmp_path)
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "KUBETRON_ENV_NCCL_DEBUG": "INFO"}
    words = subprocess.check_output(["bash", "-c", text], env=job, text=True).splitlines()
    assert words[words.index("--container-image=reg#a/b:1") + 1 :] == [
        f"--container-mounts={tmp_path}:{tmp_path},/my data:/my data,/a:/b:ro",
        "--no-container-entrypoint",
        *("env", "-S", "-u KUBETRON_ENV_NCCL_DEBUG NCCL_DEBUG=${KUBETRON_ENV_NCCL_DEBUG}"),
        f"HF_HOME={tmp_path}/cache/huggingface",
        *("python3", "-P", "-m", "kubetron_trainer.launcher"),
        *(f"{tmp_path}/slurm/7.json", f"--output={tmp_path}", "--slurm-leader=n1"),
    ]
    assert Launch.parse((tmp_path / "slurm" / "7.json").read_text()).recipe.resources.devices == 8


def test_no_value_is_in_the_script_wherever_it_was_given(monkeypatch):
    monkeypatch.setenv("PLAIN", "hush-1")
    profile = resource({"defaults": {"env": [{"name": "PROXY", "value": "hush-2"}]}}, "default")
    sidecar = {"name": "side", "image": "a", "env": [{"name": "SIDE", "value": "hush-3"}]}
    spec = GPUS | {
        "env": [{"name": "DSN", "value": "hush-4"}],
        "podTemplate": {"spec": {"containers": [sidecar]}},
    }
    flags = ["--slurm", "--dry-run", "--env=PLAIN", "--env=GIVEN=hush-5"]
    answer = run(*flags, spec=spec, beside=[profile | {"kind": "TrainingProfile"}])
    assert "hush" not in answer.output
    assert "KUBETRON_ENV_PROXY, KUBETRON_ENV_DSN, PLAIN, KUBETRON_ENV_GIVEN" in answer.stderr


def test_a_script_that_is_submitted_without_a_value_ends_and_names_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIN", "1")
    text = script("--env=PLAIN", "--env=PATH=/mine", folder=tmp_path / "run")
    for exported, missing in [({}, "PLAIN"), ({"PLAIN": ""}, "KUBETRON_ENV_PATH")]:
        job = {"PATH": os.environ["PATH"]} | exported
        answer = subprocess.run(["bash", "-c", text], env=job, capture_output=True, text=True)
        assert answer.returncode
        assert f" {missing}: export it for sbatch" in answer.stderr
    assert not (tmp_path / "run").exists()


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1))
def test_bash_reads_any_words_back_from_one_line(words):
    line = words_for_bash(words)
    assert line.isprintable()
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    assert printed.decode().split("\0")[:-1] == words


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--time=4h", "--time: '4h' is not a time; write minutes"),
        ("--time=1", "--time: 60 s leave none to train"),
        ("--save-seconds=0", "--save-seconds: 0 is out of range; use 20 to 65535"),
        ("--tag=a\nb", "--tag: .* does not fit a line"),
        ("--sbatch=comment=a\nb", "--sbatch: .* does not fit a line"),
        ("--sbatch=-N 3", "--sbatch: '-N 3' is not one long option"),
        ("--sbatch=nodes=3", "--sbatch: nodes is not free to set; set resources.nodes"),
        (
            "--stage-sbatch=partition=cpu",
            "--stage-sbatch: partition is not free to set; use --stage-partition",
        ),
        ("--stage-partition=a\nb", "--stage-partition: .* does not fit a line"),
        ("--stage-time=4h", "--stage-time: '4h' is not a time"),
        ("--stage-time=1", "--stage-time: 60 s leave none to work"),
        ("--prepare-tasks=0", "--prepare-tasks: 0 is out of range"),
        ("--env=A B=1", "--env: 'A ...' is no name"),
        ("--env=NEVER_EXPORTED", "--env: NEVER_EXPORTED takes its value from this shell"),
        (
            "--set=env=[{name: FROM_A_SECRET, valueFrom: {secretKeyRef: {name: a, key: b}}}]",
            "spec.env: FROM_",
        ),
        ("--container-mount=/data", "add --container-image"),
        ("--host=-v", "--host: '-v' is not a host"),
        ("--output=/a\\b", "--output: Slurm drops backslashes"),
    ],
)
def test_bad_input_is_refused_with_its_flag_and_a_fix(flag, message):
    with pytest.raises(UsageError, match=message):
        script(flag)


def test_a_folder_on_a_login_host_needs_its_whole_path():
    with pytest.raises(UsageError, match="give its whole path"):
        script("--host=login", folder="runs/first")


def test_an_option_of_slurm_never_starts_a_local_run():
    with pytest.raises(UsageError, match="--dry-run is for a Slurm job; add --slurm"):
        run("--dry-run")
