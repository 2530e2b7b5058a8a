"""Drives a real cluster as a user would, with kubectl and helm."""

import json
import subprocess
from pathlib import Path

from tests.support.recipes import ROOT, resource
from tests.support.waiting import wait_for

OPERATOR_NAMESPACE = "kubetron"
ROLE_LABEL = "test.kubetron.dev/role"  # `operator` on the first node, and `breakable` on the other real ones
WORKLOAD_RESOURCES = {
    "job": "jobs",
    "jobset": "jobsets.jobset.x-k8s.io",
    "pytorchjob": "pytorchjobs.kubeflow.org",
}
WORKLOAD_KINDS = {"job": "Job", "jobset": "JobSet", "pytorchjob": "PyTorchJob"}


def command(*words, stdin=None, check=True):
    text = stdin if stdin is None or isinstance(stdin, str) else json.dumps(stdin)
    done = subprocess.run(words, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or not check, f"{' '.join(map(str, words))}\n{done.stdout}{done.stderr}"
    return done


def kubectl(*words, **options):
    return command("kubectl", *words, **options)


def install_chart(*flags):
    images = {"image": "localhost/kubetron-operator", "trainerImage": "localhost/kubetron-trainer"}
    values = {name: {"repository": repository, "tag": "dev"} for name, repository in images.items()}
    values["nodeSelector"] = {ROLE_LABEL: "operator"}
    chart = ROOT / "helm" / "kubetron"
    options = ["--namespace", OPERATOR_NAMESPACE, "--create-namespace", "--wait", "--values", "-", *flags]
    command("helm", "upgrade", "--install", "kubetron", chart, *options, stdin=values)


def restart_operator():
    kubectl("--namespace", OPERATOR_NAMESPACE, "rollout", "restart", "deployment/kubetron")
    kubectl("--namespace", OPERATOR_NAMESPACE, "rollout", "status", "deployment/kubetron", "--timeout=120s")


def has_backend(backend):
    return backend == "job" or kubectl("get", "crd", WORKLOAD_RESOURCES[backend], check=False).returncode == 0


class Namespace:
    def __init__(self, name):
        self.name = name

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
        """The run's folder on this machine. The test cluster's volumes are host folders."""
        claim = self.namespace.get("pvc", f"{self.status['workload']['name']}-checkpoints")
        volume = self.namespace.get("pv", claim["spec"]["volumeName"])
        return Path(volume["spec"]["hostPath"]["path"], self.namespace.name, self.name)

    def edit(self, **spec):
        self.namespace.kubectl(
            "patch", "ktr", self.name, "--type=merge", "--patch", json.dumps({"spec": spec})
        )

    def wait(self, look, seconds=90):
        return wait_for(look, seconds, describe=self.describe)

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
            "--namespace", OPERATOR_NAMESPACE, "logs", "deployment/kubetron", "--tail=30", check=False
        )
        return "\n".join([json.dumps(self.status, indent=1), logs.stdout, operator.stdout])
