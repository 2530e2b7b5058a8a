"""`kubetron doctor`, run by a user who has only the role edit in a restricted namespace."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import api, doctor_faults
from tests.support.cluster import ROLE_LABEL, TRAINING_SECONDS, WORKLOAD_CRDS
from tests.support.waiting import wait_for

KUBETRON = Path(sys.executable).with_name("kubetron")
NEVER_PULL = "podTemplate.spec.containers=[{name: trainer, imagePullPolicy: Never}]"


class Tenant:
    def __init__(self, namespace, folder):
        self.namespace, self.kubeconfig = namespace, folder / "kubeconfig"
        namespace.kubectl("create", "serviceaccount", "tenant")
        account = f"--serviceaccount={namespace.name}:tenant"
        namespace.kubectl("create", "rolebinding", "tenant", "--clusterrole=edit", account)
        config = yaml.safe_load(namespace.kubectl("config", "view", "--raw", "--minify").stdout)
        config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "tenant").stdout.strip()}
        self.kubeconfig.write_text(json.dumps(config))

    def start(self, *words):
        command = [KUBETRON, "doctor", "-n", self.namespace.name, "-o", "json", *words]
        variables = os.environ | {"KUBECONFIG": str(self.kubeconfig)}
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)

    def examine(self, *words):
        """The checks by name, having made sure of the exit code and that no object is left."""
        doctor = self.start(*words)
        report = json.loads(doctor.communicate(timeout=TRAINING_SECONDS)[0])
        print(json.dumps(report["checks"], indent=1))
        assert doctor.returncode == (0 if report["passed"] else 1)
        self.assert_no_objects()
        return {check["name"]: check for check in report["checks"]}

    def assert_no_objects(self):
        assert self.namespace.list("trainingrecipes", "pods", "networkpolicies") == []
        assert {kind for kind, _ in self.namespace.made_by_kubetron()} == set()

    def breaking(self, *faults):
        """The options that load those faults in the pods."""
        (self.namespace.claim("faults") / "sitecustomize.py").write_text(
            Path(doctor_faults.__file__).read_text()
        )
        variables = {"PYTHONPATH": "/faults", "DOCTOR_FAULTS": " ".join(faults)}
        env = [{"name": name, "value": value} for name, value in variables.items()]
        return "--set", f"env={json.dumps(env)}", "--set", "volumes=[{claimName: faults, mountPath: /faults}]"


@pytest.fixture
def tenant(namespace, tmp_path):
    return Tenant(namespace, tmp_path)


@pytest.fixture
def nodes(chart):
    return sorted(node["metadata"]["name"] for node in api.list_all("nodes", labels=f"{ROLE_LABEL}=stable"))


def with_status(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}


def test_the_test_cluster_passes_and_the_gpus_are_left_out(tenant):
    checks = tenant.examine()
    assert with_status(checks, "failed") == set()
    assert with_status(checks, "skipped") == {"driver and GPUs", "NCCL transport", "Transformer Engine"}
    assert "across 2 nodes" in checks["volume flock"]["measured"]
    volumes = [volume["spec"] for volume in api.list_all("persistentvolumes")]
    (ours,) = [each for each in volumes if each.get("claimRef", {}).get("namespace") == tenant.namespace.name]
    assert list(Path(ours["hostPath"]["path"]).iterdir()) == []


@pytest.mark.long
@pytest.mark.parametrize("backend", WORKLOAD_CRDS, indirect=True)
def test_it_reads_the_pods_of_each_add_on(tenant, backend):
    checks = tenant.examine("--nodes=1", "--set", f"scheduling.backend={backend}")
    assert with_status(checks, "failed") == set()
    assert "volume flock" in checks


@pytest.mark.long
def test_a_broken_volume_node_and_kernel_are_each_named(tenant, nodes):
    faults = tenant.breaking(f"flock@{nodes[0]}", f"network@{nodes[1]}", f"attention@{nodes[2]}")
    checks = tenant.examine("--nodes", "3", *faults)
    assert checks["volume flock"]["status"] == "failed"
    assert checks["between nodes"]["nodes"] == [nodes[1]]
    assert checks["kernels"]["nodes"] == [nodes[2]]
    assert checks["kernels"]["measured"] == f"{nodes[2]}: attention is off by 1.0e-01"
    assert checks["layouts"]["status"] == "failed"


@pytest.mark.long
def test_a_volume_that_the_chosen_nodes_do_not_share_ends_the_checks(tenant, nodes):
    checks = tenant.examine("--node", nodes[2], "--node", nodes[0], *tenant.breaking(f"unshared@{nodes[2]}"))
    assert with_status(checks, "failed") == {"volume"}
    assert f"{nodes[0]}: it does not see the files of {nodes[2]}" in checks["volume"]["measured"]
    assert checks["resume"]["status"] == "skipped"


@pytest.mark.long
def test_a_volume_that_the_trainer_may_not_write_is_named(tenant):
    tenant.namespace.claim("locked").chmod(0o700)
    checks = tenant.examine("--set", "storage.claimName=locked")
    assert with_status(checks, "failed") == {"volume"}
    assert "Permission denied" in checks["volume"]["measured"]


@pytest.mark.long
def test_a_rank_that_hangs_is_named(tenant, nodes):
    impatient = ("--set", "recovery.deadlines.load=20")
    checks = tenant.examine("--node", ",".join(nodes[:2]), *impatient, *tenant.breaking(f"frozen@{nodes[1]}"))
    assert with_status(checks, "failed") == {"completion"}
    assert f" on {nodes[1]}: loading has not ended in 20 s" in checks["completion"]["measured"]
    assert "in <lambda> < kubetron_trainer/doctor/probe.py" in checks["completion"]["measured"]


@pytest.mark.long
def test_ctrl_c_leaves_a_shared_claim_as_it_was(tenant):
    folder = tenant.namespace.claim("shared")
    (folder / "theirs").write_text("kept")
    doctor = tenant.start("--set", "storage.claimName=shared")
    wait_for(lambda: list(folder.glob("*/doctor-*/probe")), TRAINING_SECONDS)
    doctor.send_signal(signal.SIGINT)
    assert (doctor.communicate(timeout=120)[0], doctor.returncode) == ("", 130)
    tenant.assert_no_objects()
    assert list(folder.iterdir()) == [folder / "theirs"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--set", "image=localhost/absent:1", "--set", NEVER_PULL], "ImagePullFailed"),
        (["--profile", "absent"], "ProfileNotFound"),
        (["--nodes", "40"], "CannotFit"),
        (["--set", "storage.storageClassName=absent", "--wait", "10"], "ClaimUnbound"),
    ],
)
def test_pods_that_cannot_start_end_it_with_the_reason(tenant, words, reason):
    checks = tenant.examine(*words)
    assert with_status(checks, "failed") == {"start"}
    assert checks["start"]["measured"].startswith(reason)


@pytest.mark.long
def test_a_cluster_with_no_gpu_to_give_is_checked_on_the_cpu(tenant):
    name = tenant.namespace.name
    defaults = {"resources": {"device": "gpu", "resourceName": "example.com/absent"}}
    defaults["image"] = api.get("trainingprofiles", "default")["spec"]["defaults"]["image"]
    defaults["podTemplate"] = {"spec": {"nodeSelector": {ROLE_LABEL: "stable"}}}
    profile = {"apiVersion": "kubetron.dev/v1alpha1", "kind": "TrainingProfile", "metadata": {"name": name}}
    api.apply("trainingprofiles", profile | {"spec": {"defaults": defaults}})
    try:
        checks = tenant.examine("--profile", name, "--nodes", "1")
    finally:
        api.delete("trainingprofiles", name)
    assert with_status(checks, "failed") == set()
    assert (checks["start"]["status"], checks["resume"]["status"]) == ("warning", "passed")
    assert "example.com/absent" in checks["start"]["measured"]
