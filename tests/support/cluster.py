"""Drives a real cluster as a user would, with kubectl and helm, and watches it through `api`."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from tests.support import api, markers
from tests.support.recipes import ROOT, resource
from tests.support.waiting import wait_for

OPERATOR_NAMESPACE = "kubetron"
ROLE_LABEL = "test.kubetron.dev/role"  # `stable` on the first three nodes, and `breakable` on the others
UNCHECKED_LABEL = "test.kubetron.dev/unchecked"
WORKLOAD_RESOURCES = {
    "job": "jobs",
    "jobset": "jobsets",
    "pytorchjob": "pytorchjobs",
    "trainjob": "trainjobs",
}
WORKLOAD_CRDS = {
    "jobset": "jobsets.jobset.x-k8s.io",
    "pytorchjob": "pytorchjobs.kubeflow.org",
    "trainjob": "trainjobs.trainer.kubeflow.org",
}
WORKLOAD_KINDS = {"job": "Job", "jobset": "JobSet", "pytorchjob": "PyTorchJob", "trainjob": "TrainJob"}
PROGRESS_SECONDS = 3
TRAINING_SECONDS = 1200  # for a whole run, on a slow machine that the other tests share
INDEX_LABELS = ("batch.kubernetes.io/job-completion-index", "training.kubeflow.org/replica-index")


def command(*words, stdin=None, check=True):
    text = stdin if stdin is None or isinstance(stdin, str) else json.dumps(stdin)
    done = subprocess.run(words, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or not check, f"{' '.join(map(str, words))}\n{done.stdout}{done.stderr}"
    return done


def kubectl(*words, **options):
    return command("kubectl", *words, **options)


def install_chart(**settings):
    api.require_test_cluster()
    images = {"image": "localhost/kubetron-operator", "trainerImage": "localhost/kubetron-trainer"}
    values = {name: {"repository": repository, "tag": "dev"} for name, repository in images.items()}
    values["nodeSelector"] = {ROLE_LABEL: "stable"}
    unchecked = {"key": UNCHECKED_LABEL, "operator": "DoesNotExist"}
    values["webhook"] = {"namespaceSelector": {"matchExpressions": [unchecked]}}
    chart = ROOT / "helm" / "kubetron"
    options = ["--namespace", OPERATOR_NAMESPACE, "--create-namespace", "--wait", "--values", "-"]
    command("helm", "upgrade", "--install", "kubetron", chart, *options, stdin=values | settings)
    # Helm is content while the last of the old replicas, which may lead, is still on its way out.
    wait_for(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in operator_pods().values()))


def install_chart_for_tests(**settings):
    """Runs keep off the breakable nodes unless they ask for them, and report their progress soon."""
    on_stable_nodes = {"podTemplate": {"spec": {"nodeSelector": {ROLE_LABEL: "stable"}}}}
    install_chart(profile={"defaults": on_stable_nodes}, progressSeconds=PROGRESS_SECONDS, **settings)


def upgrade_chart(**settings):
    """With no settings, back to those that the tests start with."""
    markers.require(markers.exclusive)
    install_chart_for_tests(**settings)


def operator_pods():
    """By name."""
    pods = api.list_all("pods", OPERATOR_NAMESPACE, labels="app.kubernetes.io/component=operator")
    return {pod["metadata"]["name"]: pod for pod in pods}


def leading_replica():
    """Its pod's name, or nothing."""
    return api.get("leases", "kubetron", OPERATOR_NAMESPACE)["spec"].get("holderIdentity")


def restart_operator():
    """A replica that remembers nothing takes over."""
    markers.require(markers.exclusive)
    before = wait_for(leading_replica)
    api.delete("pods", before, OPERATOR_NAMESPACE)
    wait_for(lambda: leading_replica() not in (before, "", None))


@contextmanager
def operator_down(replicas=2):
    """`replicas` come back."""
    markers.require(markers.exclusive)
    scale = ["--namespace", OPERATOR_NAMESPACE, "scale", "deployment/kubetron", "--replicas"]
    kubectl(*scale, "0")
    try:
        wait_for(lambda: not operator_pods())
        yield
    finally:
        kubectl(*scale, str(replicas))


def has_backend(backend):
    return backend == "job" or api.exists("customresourcedefinitions", WORKLOAD_CRDS[backend])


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
        api.apply("namespaces", {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        try:
            yield cls(name)
        finally:
            api.delete("trainingrecipes", namespace=name)  # they would train on for some seconds
            api.delete("namespaces", name)

    def kubectl(self, *words, **options):
        return kubectl("--namespace", self.name, *words, **options)

    def apply(self, body):
        self.kubectl("apply", "-f", "-", stdin=body)

    def list(self, *resources, **selectors):
        return [item for each in resources for item in api.list_all(each, self.name, **selectors)]

    def get(self, resource, name):
        return api.get(resource, name, self.name)

    def made_by_kubetron(self):
        """The kind and name of each object but the pods."""
        return {
            (kind, item["metadata"]["name"])
            for kind in ("ConfigMap", "Service", "PersistentVolumeClaim", "Job")
            for item in self.list(f"{kind.lower()}s", labels="app.kubernetes.io/managed-by=kubetron")
        }

    def bypass_webhook(self):
        """As if the operator were away at each `kubectl apply`, to reach the controller's checks."""
        kubectl("label", "namespace", self.name, f"{UNCHECKED_LABEL}=true")

    def claim(self, name):
        """Makes a claim, and returns its folder on this machine."""
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        body = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        api.apply("persistentvolumeclaims", body, self.name)
        return self.folder_of(name)

    def folder_of(self, claim):
        """The test cluster's volumes are folders of this machine."""
        volume = wait_for(lambda: self.get("persistentvolumeclaims", claim)["spec"].get("volumeName"))
        return Path(api.get("persistentvolumes", volume)["spec"]["hostPath"]["path"])

    def submit(self, spec, name="first"):
        self.apply(resource(spec, name))
        return Run(self, name)


class Run:
    def __init__(self, namespace, name):
        self.namespace, self.name = namespace, name

    @property
    def body(self):
        return self.namespace.get("trainingrecipes", self.name)

    @property
    def status(self):
        return self.body.get("status", {})

    @property
    def pods(self):
        selector = f"kubetron.dev/recipe-uid={self.body['metadata']['uid']}"
        return sorted(self.namespace.list("pods", labels=selector), key=lambda pod: pod["metadata"]["name"])

    @property
    def live_pods(self):
        return [pod for pod in self.pods if pod["status"]["phase"] not in ("Succeeded", "Failed")]

    @property
    def events(self):
        events = self.namespace.list("events", fields=f"involvedObject.uid={self.body['metadata']['uid']}")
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
