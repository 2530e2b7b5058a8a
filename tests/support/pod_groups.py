"""Single steps of Volcano and KAI, for a test to take in their place."""

import json

from tests.support import api

RESOURCES = {
    "volcano": "apis/scheduling.volcano.sh/v1beta1/namespaces/{}/podgroups",
    "kai": "apis/scheduling.run.ai/v2alpha2/namespaces/{}/podgroups",
}
MERGE_PATCH = "application/merge-patch+json"


def pod_groups(namespace, placer):
    return json.loads(api.request("GET", RESOURCES[placer].format(namespace.name)))["items"]


def path_of(namespace, placer):
    """Of the namespace's only PodGroup."""
    (group,) = pod_groups(namespace, placer)
    return f"{RESOURCES[placer].format(namespace.name)}/{group['metadata']['name']}"


def hold_back(namespace, placer, message):
    """Writes that reason to the status, which the API server checks against the CRD."""
    condition = {"status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    path = path_of(namespace, placer)
    status = {"phase": "Inqueue", "conditions": [condition | {"type": "Unschedulable", "message": message}]}
    if placer == "kai":
        path, status = (
            f"{path}/status",
            {"schedulingConditions": [condition | {"reasons": [{"message": message}]}]},
        )
    strictly = [("fieldValidation", "Strict")]
    api.request("PATCH", path, {"status": status}, content_type=MERGE_PATCH, query_params=strictly)


def pending_pods(run):
    """Those that a scheduler may bind."""
    return [
        pod
        for pod in run.live_pods
        if not (pod["spec"].get("nodeName") or pod["spec"].get("schedulingGates"))
        if "deletionTimestamp" not in pod["metadata"]
    ]


def bind_all(run, nodes):
    """Waits until there is a pending pod for each node."""
    pods = run.wait(lambda: len(found := pending_pods(run)) == len(nodes) and found)
    for pod, node in zip(pods, nodes, strict=True):
        binding = {"kind": "Binding", "metadata": {"name": pod["metadata"]["name"]}, "target": {"name": node}}
        api.request("POST", f"{_pod_path(pod)}/binding", binding)


def preempt(pod, *, says_so=True):
    """Both delete the pod. Volcano marks it first, and KAI by default does not."""
    if says_so:
        marked = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
        patch, kind = {"status": {"conditions": [marked]}}, "application/strategic-merge-patch+json"
        api.request("PATCH", f"{_pod_path(pod)}/status", patch, content_type=kind)
    api.delete("pods", pod["metadata"]["name"], pod["metadata"]["namespace"])


def _pod_path(pod):
    return f"api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"
