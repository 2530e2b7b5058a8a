"""The prepare and export stages on real kubelets, with GPUs that the scheduler counts."""

import json
import shutil
from pathlib import Path

import pytest

from kubetron.stages import EXPORT_VARIABLE
from tests.support import api
from tests.support.cluster import TRAINING_SECONDS, Run, kubectl, node_of, pod_index, restart_operator, uids
from tests.support.markers import exclusive
from tests.support.recipes import example_spec, resource, tiny
from tests.support.viewer import Viewer

GPU = "nvidia.com/gpu"
HOOKS = Path(__file__).parents[1] / "support" / "stage_faults"


class StagedRun(Run):
    """A run on text whose pods load stage_faults/sitecustomize.py, which lists what `inject` takes."""

    def __init__(self, namespace, name="first", **sections):
        super().__init__(namespace, name)
        self.files = namespace.claim(f"{name}-data")
        shutil.copytree(HOOKS, self.files / "hooks")
        self.write("a.jsonl")
        data = {"format": "text", "sources": [{"path": "/data/a.jsonl"}], "tokenizer": {"type": "bytes"}}
        fixed = {
            "model": example_spec()["model"],
            "volumes": [{"claimName": f"{name}-data", "mountPath": "/data"}],
            "env": [{"name": "PYTHONPATH", "value": "/data/hooks"}],
            "export": {"format": "huggingface"},
        }
        self.spec = tiny(**fixed, data=data, **sections)
        self.spec["resources"] = self.spec["resources"] | {"resourceName": GPU}

    def write(self, name, lines=400):
        records = (json.dumps({"text": f"Line {at} of {name} is on a node. " * 8}) for at in range(lines))
        (self.files / name).write_text("\n".join(records))

    def inject(self, *names):
        for name in names:
            (self.files / "hooks" / name).touch()
        return self

    def clear(self, name):
        (self.files / "hooks" / name).unlink()

    def start(self):
        self.namespace.apply(resource(self.spec, self.name))
        return self

    def stage_pods(self, stage, phase=None):
        labels = f"kubetron.dev/stage={stage},kubetron.dev/recipe={self.name}"
        pods = self.namespace.list("pods", labels=labels)
        return [pod for pod in pods if phase in (None, pod["status"]["phase"])]

    def wait_for_stage(self, stage):
        """Returns its running pods, once the status says that it runs."""
        self.wait(
            lambda: self.status.get("stages", {}).get(stage, {}).get("state") == "Running", TRAINING_SECONDS
        )
        return self.wait(lambda: self.stage_pods("export" if stage == "export" else "prepare", "Running"))

    def wait_for_end(self, phase="Succeeded"):
        def has_ended():
            body = self.body
            status = body.get("status", {})
            is_current = status.get("observedGeneration") == body["metadata"]["generation"]
            return is_current and status["phase"] in ("Succeeded", "Failed")

        self.wait(has_ended, TRAINING_SECONDS)
        assert self.status["phase"] == phase, self.describe()
        return self.status


def gpus_held(namespace):
    pods = [pod for pod in namespace.list("pods") if pod["status"]["phase"] not in ("Succeeded", "Failed")]
    containers = (each for pod in pods for each in pod["spec"]["containers"])
    return sum(int(each["resources"].get("limits", {}).get(GPU, 0)) for each in containers)


def test_no_gpu_is_held_while_data_is_prepared_or_the_model_exported(namespace, tmp_path):
    run = StagedRun(namespace).inject("hold-prepare", "hold-export").start()
    viewer = Viewer(namespace, tmp_path)
    with viewer.following("logs", "first", "--follow") as log:
        run.wait_for_stage("prepare")
        assert (run.status["phase"], run.pods, gpus_held(namespace)) == ("Preparing", [], 0)
        run.clear("hold-prepare")
        run.wait(lambda: gpus_held(namespace) == 1, TRAINING_SECONDS)
        run.wait_for_stage("export")
        assert (run.status["phase"], gpus_held(namespace)) == ("Exporting", 0)
        assert not (run.folder / "export").exists()
        run.clear("hold-export")
        status = run.wait_for_end()
    conditions = {each["type"]: each["status"] for each in status["conditions"]}
    assert [conditions[kind] for kind in ("Prepared", "Trained", "Exported", "Succeeded")] == ["True"] * 4
    assert (run.folder / "export" / "model.safetensors").exists()
    assert status["export"]["path"] == f"/runs/{namespace.name}/first/export"
    text = log.read_text()
    assert text.index("kubetron: prepare:") < text.index("4/4") < text.index("kubetron: export:"), text
    assert "kubetron: prepare:" in viewer.ask("logs", "first", "--stage", "prepare").stdout
    assert status["stages"]["prepare"]["message"] in viewer.ask("status", "first").stdout


@pytest.mark.long
def test_bad_data_takes_no_gpu_and_a_failed_or_later_export_no_training_pod(namespace, tmp_path):
    run = StagedRun(namespace, recovery={"maxRestarts": 0}).inject("crash-export")
    (run.files / "a.jsonl").write_text('{"text": "fine"}\n{"text": broken\n')
    failure = run.start().wait_for_condition("Failed", reason="BadData", seconds=TRAINING_SECONDS)
    assert ("/data/a.jsonl" in failure["message"], run.pods, run.status["tenure"]["seconds"]) == (True, [], 0)
    viewer = Viewer(namespace, tmp_path)
    assert "/data/a.jsonl" in viewer.ask("logs", "first").stdout

    run.write("a.jsonl")
    run.edit(attempt=1)
    assert "crashed 3 times" in run.wait_for_end("Failed")["message"]
    run.wait(lambda: len(run.stage_pods("export")) == 1)
    assert "an injected crash" in viewer.ask("logs", "first").stdout
    trained = uids(run.pods)
    run.clear("crash-export")
    run.edit(attempt=2)
    run.wait_for_end()
    size = (run.folder / "export" / "model.safetensors").stat().st_size
    run.edit(export={"precision": "fp16"})
    assert run.wait_for_end()["restarts"]["count"] == 0
    assert (run.folder / "export" / "model.safetensors").stat().st_size < size
    assert (uids(run.pods), len(run.stage_pods("export"))) == (trained, 1)


@pytest.mark.long
def test_several_pods_prepare_through_a_deleted_one_and_a_suspension(namespace):
    run = StagedRun(namespace, resources={"nodes": 2}, stages={"prepare": {"maxPods": 2}})
    run.spec["export"] = {"format": "none"}
    run.spec["data"] = run.spec["data"] | {"sources": [{"path": "/data/*.jsonl"}]}
    for name in "abc":
        run.write(f"{name}.jsonl", lines=70_000)
    run.inject("want-pods", "hold-helpers").start()
    run.wait(lambda: len(run.stage_pods("prepare", "Running")) == 2, seconds=180)
    (first,) = [pod for pod in run.stage_pods("prepare", "Running") if pod_index(pod) == 0]
    api.delete("pods", first["metadata"]["name"], namespace.name)
    run.wait(lambda: len(set(uids(run.stage_pods("prepare", "Running"))) - set(uids([first]))) == 2)
    run.edit(suspend=True)
    run.wait(lambda: run.status["phase"] == "Suspended" and not namespace.list("pods", "jobs"))
    run.clear("hold-helpers")
    run.edit(suspend=False)
    status = run.wait_for_end()
    assert (status["stages"]["prepare"]["pods"], status["restarts"]["count"]) == (2, 0)
    assert 0 in map(pod_index, run.stage_pods("prepare", "Succeeded"))


@pytest.mark.long
def test_an_edit_of_the_data_is_prepared_while_the_run_trains_on(namespace):
    run = StagedRun(namespace, training={"steps": 1_000_000}).start()
    run.wait_for_condition("Running", seconds=TRAINING_SECONDS)
    before = run.live_pods
    run.write("b.jsonl")
    run.inject("hold-prepare")
    run.spec["data"] = run.spec["data"] | {"sources": [{"path": "/data/a.jsonl"}, {"path": "/data/b.jsonl"}]}
    applied = namespace.kubectl("apply", "-f", "-", stdin=resource(run.spec))
    assert "until the data of this edit is prepared" in applied.stderr
    (pod,) = run.wait_for_stage("edit")
    assert (run.status["phase"], uids(run.live_pods)) == ("Running", uids(before))
    assert node_of(pod) == node_of(before[0])  # the claim is ReadWriteOnce
    run.clear("hold-prepare")
    run.wait(lambda: run.live_pods and uids(run.live_pods) != uids(before), TRAINING_SECONDS)
    run.wait_for_condition("Running", seconds=TRAINING_SECONDS)
    assert run.status["stages"]["prepare"]["job"] == pod["metadata"]["ownerReferences"][0]["name"]


@pytest.mark.long
def test_a_quota_and_a_limit_range_hold_for_a_stage_and_its_memory_can_be_raised(namespace):
    defaults = {"limits": [{"type": "Container", "default": {"cpu": "2", "memory": "2Gi"}}]}
    namespace.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "all"}, "spec": defaults})
    namespace.kubectl("create", "quota", "few", "--hard=pods=0")
    run = StagedRun(namespace, stages={"prepare": {"memory": "32Mi"}}).start()
    assert "quota: few" in run.wait_for_condition("Prepared", "False", "OverQuota")["message"]
    namespace.kubectl("delete", "quota", "few")
    assert "raise stages.prepare.memory" in run.wait_for_end("Failed")["message"]
    run.edit(stages={"prepare": {"memory": "1Gi"}})
    run.wait_for_condition("Prepared", seconds=TRAINING_SECONDS)


@pytest.mark.long
def test_an_image_without_stages_does_all_in_its_training_pods(namespace):
    run = StagedRun(namespace).inject("no-stages").start()
    assert run.wait_for_end()["stages"]["prepare"]["state"] == "Skipped"
    assert ((run.folder / "export" / "model.safetensors").exists(), run.stage_pods("export")) == (True, [])
    run.edit(export={"precision": "fp16"})
    assert run.wait_for_end()["stages"]["export"]["state"] == "Skipped"
    assert EXPORT_VARIABLE not in str(run.pods)


@pytest.mark.long
@exclusive
def test_the_next_run_has_the_gpus_during_an_export_which_outlives_the_operator(namespace):
    host = kubectl("get", "nodes", "-l", "test.kubetron.dev/role=stable", "-o", "name").stdout.split()[-1]
    whole_node = {
        "nodeSelector": {"kubernetes.io/hostname": host.removeprefix("node/")},
        "containers": [{"name": "trainer", "resources": {"limits": {GPU: 8}}}],
    }
    run = StagedRun(namespace, podTemplate={"spec": whole_node}).inject("hold-export").start()
    run.wait_for_condition("Scheduled", seconds=TRAINING_SECONDS)
    waiting = namespace.submit(tiny(podTemplate={"spec": whole_node}), "second")
    exporting = run.wait_for_stage("export")
    waiting.wait_for_condition("Succeeded", seconds=TRAINING_SECONDS)
    restart_operator()
    run.clear("hold-export")
    run.wait_for_end()
    assert uids(run.stage_pods("export")) == uids(exporting)
