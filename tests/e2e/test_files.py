"""`kubetron cp`, `tensorboard` and `delete`, with only the role edit in a restricted namespace."""

import json
import os
import re
import signal
import subprocess
from urllib.request import urlopen

import pytest

from kubetron.cli.files.pods import LEASE_SECONDS
from tests.support import api
from tests.support.cluster import TRAINING_SECONDS, command, node_of
from tests.support.recipes import example_spec, parked, tiny
from tests.support.terminal import CTRL_C, on_terminal
from tests.support.viewer import Viewer
from tests.support.waiting import wait_for

FILES = "kubetron.dev/files"


@pytest.fixture
def editor(namespace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Viewer(namespace, tmp_path, role="edit")


def helpers(namespace):
    return namespace.list("jobs", "pods", labels=FILES)


def claims(namespace):
    return {claim["metadata"]["name"] for claim in namespace.list("persistentvolumeclaims")}


def refusal(editor, *words):
    answer = editor.ask(*words, check=False)
    assert answer.returncode == 1, answer.stdout + answer.stderr
    return answer.stderr


@pytest.mark.long
def test_files_go_in_before_a_run_and_out_during_and_after_it_and_its_name_starts_over(
    namespace, editor, tmp_path
):
    from transformers import AutoModelForCausalLM

    source = {"path": f"/runs/{namespace.name}/first/my text.jsonl"}
    data = {"format": "text", "sources": [source], "tokenizer": {"type": "bytes"}}
    spec = tiny(
        model=example_spec()["model"], data=data, training={"steps": 10**6}, checkpoint={"everySteps": 50}
    )
    run = namespace.submit(spec | {"suspend": True, "export": {"format": "huggingface"}})
    (tmp_path / "my text.jsonl").write_text(
        "".join(f'{{"text": "Pod {n} runs on a node."}}\n' for n in range(999))
    )
    (tmp_path / "my text.jsonl").chmod(0o600)
    assert "has no files yet" in refusal(editor, "cp", "first:", ".")
    with on_terminal(*editor.words("cp", "my text.jsonl", "first:")) as terminal:
        assert (terminal.exit_code(), helpers(namespace)) == (0, []), terminal.text
        assert re.search(r"━ [\d.]+/[\d.]+ kB", terminal.text)

    run.edit(suspend=False)
    run.wait(lambda: "checkpoint" in run.status, TRAINING_SECONDS)
    with on_terminal(*editor.words("tensorboard", "first", "--port", "0")) as terminal:
        url = terminal.wait_for(r"(http://127.0.0.1:\d+/) ")[1]

        def last_step():
            with urlopen(f"{url}data/plugin/scalars/tags") as answer:
                tag = next((tag for tag in json.load(answer).get("first", {}) if "loss" in tag), None)
            with urlopen(f"{url}data/plugin/scalars/scalars?run=first&tag={tag}" if tag else url) as answer:
                return json.load(answer)[-1][1] if tag else 0

        seen = wait_for(last_step)
        wait_for(lambda: last_step() > seen)
        assert [node_of(pod) for pod in namespace.list("pods", labels=FILES)] == [node_of(run.live_pods[0])]
        namespace.kubectl("create", "quota", "full", "--hard=pods=1")
        editor.ask("cp", "first:metrics.jsonl", ".")  # by way of the trainer's pod
        assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["step"]
        namespace.kubectl("delete", "quota", "full")
        run.edit(suspend=True)
        run.wait_for_condition("Suspended")
        wait_for(lambda: not (run.live_pods or helpers(namespace)))  # it lets go of the claim
        terminal.press(CTRL_C)
        assert (terminal.exit_code(), helpers(namespace)) == (0, []), terminal.text

    newest = max(int(path.name.split("-")[1]) for path in (run.folder / "checkpoints").glob("step-*"))
    run.edit(suspend=False, training={"steps": newest + 1})
    run.wait_for_condition("Succeeded", seconds=TRAINING_SECONDS)
    location = f"pvc/first-checkpoints:{namespace.name}/first"
    assert run.status["folder"]["location"] == location
    assert run.status["checkpoint"]["location"].startswith(f"{location}/checkpoints/step-")
    assert run.status["export"]["location"] == f"{location}/export"
    assert "kubetron cp first:export" in editor.ask("status", "first").stdout
    assert "--force" in refusal(editor, "cp", "my text.jsonl", run.status["checkpoint"]["location"])

    assert f"Left: {location}, with the checkpoint" in editor.ask("delete", "first").stdout
    assert location in refusal(editor, "cp", "first:export", "model")
    editor.ask("cp", f"{location}/export", "model")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").num_parameters()
    assert command(*editor.words("delete", "first", "--storage"), stdin="n\n", check=False).returncode == 1
    assert claims(namespace) == {"first-checkpoints"}
    command(*editor.words("delete", "first", "--storage"), stdin="y\n")
    assert (claims(namespace), namespace.list("pods")) == (set(), [])


def test_delete_spares_what_others_need(namespace, editor, tmp_path):
    (tmp_path / "file").write_text("text")
    namespace.submit(tiny(suspend=True))
    editor.ask("cp", "file", "first:")
    editor.ask("cp", "file", "pvc/first-checkpoints:corpus/")
    root, on_its_claim = namespace.folder_of("first-checkpoints"), {"claimName": "first-checkpoints"}
    namespace.submit(
        tiny(suspend=True, storage=on_its_claim, initFrom={"checkpoint": f"{namespace.name}/first"}), "child"
    )
    assert "recipe child reads its weights" in refusal(editor, "delete", "first", "--storage", "--yes")
    assert len(namespace.list("trainingrecipes")) == 2

    editor.ask("delete", "child", "--storage", "--yes")
    assert "it also holds corpus" in editor.ask("delete", "first", "--storage", "--yes").stdout
    assert [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()] == ["corpus/file"]
    assert (claims(namespace), namespace.list("trainingrecipes", "pods")) == ({"first-checkpoints"}, [])


def test_a_claim_goes_with_its_recipe_only_if_it_holds_nothing(namespace):
    missing = {"format": "text", "sources": [{"path": "/runs/none.jsonl"}], "tokenizer": {"type": "bytes"}}
    failed = namespace.submit(tiny(data=missing), "failed")
    for name in ("parked", "used"):
        namespace.submit(parked(), name)
    failed.wait_for_condition("Failed", seconds=TRAINING_SECONDS)
    (namespace.folder_of("used-checkpoints") / "notes").write_text("of a user's own pod")
    api.delete("trainingrecipes", namespace=namespace.name)
    wait_for(
        lambda: claims(namespace) == {"used-checkpoints"} and not helpers(namespace),
        describe=lambda: str(claims(namespace)),
    )
    wait_for(lambda: not namespace.list("persistentvolumeclaims", labels="kubetron.dev/may-be-empty"))
    assert claims(namespace) == {"used-checkpoints"}


def test_a_limit_range_is_met_and_a_full_quota_and_ctrl_c_leave_nothing(namespace, editor, tmp_path):
    root = namespace.claim("data")
    bounds = {"type": "Container", "max": {"memory": "256Mi"}, "maxLimitRequestRatio": {"cpu": "1"}}
    namespace.apply(
        {
            "apiVersion": "v1",
            "kind": "LimitRange",
            "metadata": {"name": "small"},
            "spec": {"limits": [bounds]},
        }
    )
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2**30)
    with on_terminal(*editor.words("cp", "large", "pvc/data:")) as terminal:
        wait_for(lambda: any(root.iterdir()), interval=0.02)
        terminal.press(CTRL_C)
        assert (terminal.exit_code(), helpers(namespace), list(root.iterdir())) == (130, [], []), (
            terminal.text
        )
    namespace.kubectl("create", "quota", "full", "--hard=pods=0")
    assert "quota: full" in refusal(editor, "cp", "large", "pvc/data:")
    assert "did you mean" in refusal(editor, "cp", "large", "pvc/dta:")


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_nothing_outlasts_a_command_that_is_killed_or_frozen(namespace, editor, tmp_path, number):
    root = namespace.claim("data")
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2**31)
    stuck = subprocess.Popen(editor.words("cp", "large", "pvc/data:", "--image", "localhost/none:1"))
    copying = subprocess.Popen(editor.words("cp", "large", "pvc/data:"))
    try:
        wait_for(lambda: any(root.iterdir()) and len(helpers(namespace)) == 4, interval=0.02)
        for process in (stuck, copying):
            os.kill(process.pid, number)
        wait_for(lambda: not helpers(namespace), LEASE_SECONDS + 60)
        assert list(root.iterdir()) == []
    finally:
        for process in (stuck, copying):
            process.kill()
            process.wait()


@pytest.mark.long
def test_a_claim_that_waits_for_a_pod_is_bound_where_the_gpus_are(namespace, editor, tmp_path):
    """Of two volumes, the scheduler would take the smaller, whose node the run cannot use."""
    name, nodes = namespace.name, [node["metadata"]["name"] for node in api.list_all("nodes")][:2]
    objects = [
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}}
        | {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    ]
    folder = namespace.claim("place")
    for node, size in zip(nodes, ("1Ti", "2Ti"), strict=True):
        on_it = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
        spec = {"storageClassName": name, "capacity": {"storage": size}, "accessModes": ["ReadWriteOnce"]}
        spec |= {
            "hostPath": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [on_it]}},
        }
        objects.append(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": f"{name}-{node}"},
                "spec": spec,
            }
        )
    namespace.apply({"apiVersion": "v1", "kind": "List", "items": objects})
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_it]}}
    }
    spec = tiny(suspend=True, resources={"device": "gpu"}, storage={"storageClassName": name})
    namespace.submit(spec | {"podTemplate": {"spec": {"affinity": affinity}}})
    (tmp_path / "file").write_text("text")
    editor.ask("cp", "file", "first:")
    assert (
        namespace.get("persistentvolumeclaims", "first-checkpoints")["spec"]["volumeName"]
        == f"{name}-{nodes[1]}"
    )
    assert ((folder / name / "first" / "file").read_text(), helpers(namespace)) == ("text", [])
