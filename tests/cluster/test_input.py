"""What users write, through kubectl and a real API server. Nothing here trains."""

import json

from kubetron.manifests.names import LAUNCH_LABEL
from kubetron.manifests.render import render
from kubetron.recipe import yaml_io
from kubetron.recipe.launch import Owner
from tests.support.recipes import launch_of, problems_of, resource, tiny

ASLEEP = {
    "terminationGracePeriodSeconds": 0,
    "containers": [{"name": "trainer", "command": ["sleep", "600"]}],
}


def test_experts_that_do_not_divide_the_devices_are_refused_with_the_factors_and_a_choice(namespace):
    spec = {"preset": "deepseek_v3", "resources": {"nodes": 64}}
    (problem,) = problems_of(spec)
    assert "512 devices is not a multiple of expertTensor x expert x pipeline = 1 x 64 x 16 = 1024" in problem
    assert problem.endswith("set expert to 32, or use 128 nodes")
    assert problem in namespace.kubectl("apply", "-f-", stdin=resource(spec), check=False).stderr
    assert namespace.list("trainingrecipes", "pods") == []


def test_numbers_mean_the_same_to_the_api_server_and_to_the_command(namespace):
    text = yaml_io.dump_all([resource({"preset": "llama3_8b", "suspend": True})])
    text += "  optimizer: {lr: 1e-4}\n  training: {steps: 1_000_000, seed: 1e3, checkNan: no}\n"
    namespace.apply(text)
    stored, (read,) = namespace.get("trainingrecipes", "first")["spec"], yaml_io.load_all(text)
    assert stored["optimizer"] == {"lr": 0.0001}
    assert launch_of(stored).hash == launch_of(read["spec"]).hash

    (saved,) = yaml_io.load_all(namespace.kubectl("get", "ktr", "first", "-o=yaml").stdout)
    assert saved["spec"] == stored


def test_text_that_looks_like_a_number_survives_render_and_apply(namespace):
    spec = tiny(env=[{"name": "RATE", "value": "1e-4"}], scheduling={"backend": "job"})
    launch = launch_of(spec, owner=Owner(name="first", namespace=namespace.name, uid=""))
    text = yaml_io.dump_all(render(launch.model_copy(update={"hash": "25921e05"})))
    applied = namespace.kubectl("apply", "--dry-run=server", "-o=json", "-f-", stdin=text).stdout
    pod = json.loads(applied)["items"][-1]["spec"]["template"]
    assert pod["metadata"]["labels"][LAUNCH_LABEL] == "25921e05"
    assert {"name": "RATE", "value": "1e-4"} in pod["spec"]["containers"][0]["env"]


def test_awkward_names_each_get_a_running_pod_of_their_own(namespace):
    names = ["x" * 62 + "a", "x" * 62 + "b", "llama-3.1", "llama-3-1", "405b"]
    spec = tiny(podTemplate={"spec": ASLEEP}, scheduling={"backend": "job"})
    runs = [namespace.submit(spec, name) for name in names]
    running = "status.phase=Running"
    runs[-1].wait(lambda: len(namespace.list("pods", fields=running)) == len(names))
    owners = [pod["metadata"]["annotations"]["kubetron.dev/recipe-name"] for pod in namespace.list("pods")]
    assert sorted(owners) == sorted(names)
    assert len(namespace.list("persistentvolumeclaims")) == len(names)
