"""Drives a real cluster as a user would, with kubectl and helm."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from tests.support.recipes import ROOT, resource
from tests.support.waiting import wait_for

OPERATOR_NAMESPACE = "kubetron"
ROLE_LABEL = "test.kubetron.dev/role"  # `operator` on the first node, and `breakable` on the other real ones
UNCHECKED_LABEL = "test.kubetron.dev/unchecked"
WORKLOAD_RESOURCES = {
    "job": "jobs",
    "jobset": "jobsets.jobset.x-k8s.io",
    "pytorchjob": "pytorchjobs.kubeflow.org",
}
WORKLOAD_KINDS = {"job": "Job", "jobset": "JobSet", "pytorchjob": "PyTorchJob"}
INDEX_LABELS = ("batch.kubernetes.io/job-completion-index", "training.kubeflow.org/replica-index")


def command(*words, stdin=None, check=True):
    text = stdin if stdin is None or isinstance(stdin, str) else json.dumps(stdin)
    done = subprocess.run(words, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or not check, f"{' '.join(map(str, words))}\n{done.stdout}{done.stderr}"
    return done


def kubectl(*words, **options):
    return command("kubectl", *words, **options)


def install_chart(**settings):
    # What follows deletes and breaks things across the cluster, so it never takes whichever is current.
    assert "KUBETRON_CLUSTER" in os.environ, (
        "run this with `make test-cluster`, or inside `hack/cluster.sh run`"
    )
    images = {"image": "localhost/kubetron-operator", "trainerImage": "localhost/kubetron-trainer"}
    values = {name: {"repository": repository, "tag": "dev"} for name, repository in images.items()}
    values["nodeSelector"] = {ROLE_LABEL: "operator"}
    unchecked = {"key": UNCHECKED_LABEL, "operator": "DoesNotExist"}
    values["webhook"] = {"namespaceSelector": {"matchExpressions": [unchecked]}}
    chart = ROOT / "helm" / "kubetron"
    options = ["--namespace", OPERATOR_NAMESPACE, "--create-namespace", "--wait", "--values", "-"]
    command("helm", "upgrade", "--install", "kubetron", chart, *options, stdin=values | settings)
    # Helm is content while the last of the old replicas, which may lead, is still on its way out.
    wait_for(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in operator_pods().values()))


def operator_pods():
    """By name."""
    pods = Namespace(OPERATOR_NAMESPACE).list("pods", "--selector=app.kubernetes.io/component=operator")
    return {pod["metadata"]["name"]: pod for pod in pods}


def leading_replica():
    """Its pod's name, or nothing."""
    return Namespace(OPERATOR_NAMESPACE).get("lease", "kubetron")["spec"].get("holderIdentity")


def restart_operator():
    """A replica that remembers nothing takes over."""
    before = wait_for(leading_replica)
    kubectl("--namespace", OPERATOR_NAMESPACE, "delete", "pod", before, "--wait=false", "--ignore-not-found")
    wait_for(lambda: leading_replica() not in (before, "", None))


@contextmanager
def operator_down(replicas=2):
    """`replicas` come back."""
    scale = ["--namespace", OPERATOR_NAMESPACE, "scale", "deployment/kubetron", "--replicas"]
    kubectl(*scale, "0")
    try:
        wait_for(lambda: not operator_pods())
        yield
    finally:
        kubectl(*scale, str(replicas))


def has_backend(backend):
    return backend == "job" or kubectl("get", "crd", WORKLOAD_RESOURCES[backend], check=False).returncode == 0


def pod_index(pod):
    labels = pod["metadata"]["labels"]
    return int(next(labels[label] for label in INDEX_LABELS if label in labels))


def node_of(pod):
    return pod["spec"].get("nodeName")


def uids(pods):
    return [pod["metadata"]["uid"] for pod in pods]


class Namespace:
    def __init__(self, name):
        self.name = name

    @classmethod
    @contextmanager
    def fresh(cls):
        """At the restricted Pod Security level."""
        name = f"test-{uuid4().hex[:8]}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        try:
            yield cls(name)
        finally:
            kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")

    def kubectl(self, *words, **options):
        return kubectl("--namespace", self.name, *words, **options)

    def apply(self, body):
        self.kubectl("apply", "-f", "-", stdin=body)

    def list(self, kinds, *flags):
        return json.loads(self.kubectl("get", kinds, "-o", "json", *flags).stdout)["items"]

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o", "json").stdout)

    def made_by_kubetron(self):
        """The kind and name of each object but the pods."""
        items = self.list(
            "configmaps,services,pvc,jobs", "--selector", "app.kubernetes.io/managed-by=kubetron"
        )
        return {(item["kind"], item["metadata"]["name"]) for item in items}

    def bypass_webhook(self):
        """As if the operator were away at each `kubectl apply`, to reach the controller's checks."""
        kubectl("label", "namespace", self.name, f"{UNCHECKED_LABEL}=true")

    def claim(self, name):
        """Makes a claim, and returns its folder on this machine."""
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        self.apply(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        )
        return self.folder_of(name)

    def folder_of(self, claim):
        """The test cluster's volumes are folders of this machine."""
        volume = wait_for(lambda: self.get("pvc", claim)["spec"].get("volumeName"))
        return Path(self.get("pv", volume)["spec"]["hostPath"]["path"])

    def submit(self, spec, name="first"):
        self.apply(resource(spec, name))
        return Run(self, name)


class Run:
    def __init__(self, namespace, name):
        self.namespace, self.name = namespace, name

    @property
    def body(self):
        return self.namespace.get("ktr", self.name)

    @property
    def status(self):
        return self.body.get("status", {})

    @property
    def pods(self):
        selector = f"kubetron.dev/recipe-uid={self.body['metadata']['uid']}"
        return sorted(
            self.namespace.list("pods", "--selector", selector), key=lambda pod: pod["metadata"]["name"]
        )

    @property
    def live_pods(self):
        return [pod for pod in self.pods if pod["status"]["phase"] not in ("Succeeded", "Failed")]

    @property
    def events(self):
        events = self.namespace.list(
            "events", f"--field-selector=involvedObject.uid={self.body['metadata']['uid']}"
        )
        return [(event["type"], event["reason"]) for event in events]

    @property
    def folder(self):
        """The run's folder on this machine."""
        claim = f"{self.status['workload']['name']}-checkpoints"
        return self.namespace.folder_of(claim) / self.namespace.name / self.name

    def edit(self, **spec):
        self.namespace.kubectl(
            "patch", "ktr", self.name, "--type=merge", "--patch", json.dumps({"spec": spec})
        )

    def wait(self, look, seconds=90, interval=0.25):
        return wait_for(look, seconds, interval, self.describe)

    def wait_for_condition(self, kind, status="True", reason=None, seconds=90):
        """Of the spec as it now is."""

        def look():
            body = self.body
            for condition in body.get("status", {}).get("conditions", []):
                is_current = condition["observedGeneration"] == body["metadata"]["generation"]
                matches = (condition["type"], condition["status"]) == (kind, status)
                if is_current and matches and reason in (None, condition["reason"]):
                    return condition
            return None

        return self.wait(look, seconds)

    def describe(self):
        logs = self.namespace.kubectl(
            "logs", "--selector=kubetron.dev/recipe", "--tail=20", "--prefix", check=False
        )
        operator = kubectl(
            "--namespace",
            OPERATOR_NAMESPACE,
            "logs",
            "--selector=app.kubernetes.io/name",
            "--tail=30",
            check=False,
        )
        pods = self.namespace.kubectl("get", "pods", "--output=wide", check=False)
        return "\n".join([json.dumps(self.status, indent=1), pods.stdout, logs.stdout, operator.stdout])
